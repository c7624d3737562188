import importlib
from collections.abc import Collection

from rigd.base.options import Parser
from rigd.cli.common import actions_of, long_options
from rigd.cli.verbs import power

EXAMPLES = """examples:
  rigctl completion bash > ~/.local/share/bash-completion/completions/rigctl
  rigctl completion zsh > ~/.zfunc/_rigctl
  rigctl completion fish > ~/.config/fish/completions/rigctl.fish"""
# Each asks rigctl itself, so it stays right after an upgrade. Where that has no answer, files are offered.
SCRIPTS = {
    "bash": """_rigctl() { mapfile -t COMPREPLY < <(rigctl --complete "${COMP_WORDS[@]:1:COMP_CWORD}"); }
complete -o default -F _rigctl rigctl""",
    "zsh": """#compdef rigctl
local -a found=(${(f)"$(rigctl --complete "${(@)words[2,CURRENT]}")"})
if (( $#found )); then compadd -a found; else _files; fi""",
    "fish": "complete -c rigctl -a '(rigctl --complete (commandline -opc)[2..] (commandline -ct)\"\")'",
}


def build_parser() -> Parser:
    parser = Parser("rigctl completion", "Prints a script with which your shell completes rigctl.", EXAMPLES)
    parser.add_argument("shell", choices=list(SCRIPTS))
    return parser


def main(arguments: list[str]) -> int:
    print(SCRIPTS[build_parser().parse_args(arguments).shell])
    return 0


def candidates(words: list[str], verbs: Collection[str]) -> list[str]:
    """Returns the verbs, options or choices that the last of the words could become."""
    *before, begun = words or [""]
    while before and before[0] in ("-H", "--host", "--socket"):
        if len(before) == 1:
            return []
        before = before[2:]
    if not before:
        found = ["--help", "--host", "--socket", "--version"] if begun.startswith("-") else list(verbs)
    elif "--" in before or before[0] not in verbs:
        found = []
    else:
        parser = _parser_of(before)
        found = long_options(parser) if begun.startswith("-") else _choices(parser, before[1:])
    return [word for word in found if word.startswith(begun)]


def _parser_of(words: list[str]) -> Parser:
    verb = words[0]
    if verb == "power" and (place := power.subverb_place(words[1:])) is not None:
        verb = words[1:][place]
    parser: Parser = importlib.import_module(f"rigd.cli.verbs.{verb}").build_parser()
    return parser


def _choices(parser: Parser, typed: list[str]) -> list[str]:
    """Returns the choices of the option that was typed last, or with nothing typed, of the first argument."""
    for action in actions_of(parser):
        if (typed[-1] in action.option_strings) if typed else not action.option_strings:
            return list(action.choices or ())
    return []
