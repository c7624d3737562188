import io
import re
from contextlib import redirect_stdout, suppress

from rigd.base.options import Parser
from rigd.cli.main import VERBS, dispatch
from rigd.errors import RigError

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


def main(arguments: list[str]) -> int:
    parser = Parser("rigctl completion", "Prints a script with which your shell completes rigctl.", EXAMPLES)
    parser.add_argument("shell", choices=list(SCRIPTS))
    print(SCRIPTS[parser.parse_args(arguments).shell])
    return 0


def _help_of(words: list[str]) -> str:
    with redirect_stdout(io.StringIO()) as said, suppress(SystemExit, RigError):
        dispatch([*words, "--help"])
    return said.getvalue().partition("\nexamples:")[0]


def candidates(words: list[str]) -> list[str]:
    """For the last of the words, from the verb's own help."""
    *before, begun = words or [""]
    while before and before[0] in ("-H", "--host", "--socket"):
        if len(before) == 1:
            return []
        before = before[2:]
    if not before:
        found = ["--help", "--host", "--socket", "--version"] if begun.startswith("-") else list(VERBS)
    elif "--" in before or before[0] not in VERBS:
        found = []
    else:
        said = _help_of(
            before[:2] if before[0] == "power" and before[1:2] in (["set"], ["tune"]) else before[:1]
        )
        if begun.startswith("-"):
            found = re.findall(r"^  (?:-\w[^,\n]{0,12}, )?(--[a-z-]+)", said, re.MULTILINE)
        else:
            lead = (
                re.escape(before[-1]) + " "
                if before[-1].startswith("-")
                else "  "
                if len(before) == 1
                else "(?!)"
            )
            choices = re.search(rf"^ *{lead}\{{([\w,-]+)\}}", said, re.MULTILINE)
            found = choices[1].split(",") if choices else []
    return [word for word in found if word.startswith(begun)]
