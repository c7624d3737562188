"""Shows a command line that `run` cannot take, or that has failed, as it was probably meant."""

import os
import shlex
import shutil

from rigd.base import commandline
from rigd.base.options import Parser, split_at_dashes
from rigd.cli.common import long_options
from rigd.errors import BadInput

# torchrun's options, each with the number of values that it takes.
_TORCHRUN_OPTIONS = {
    **dict.fromkeys(("--nproc-per-node", "--nnodes", "--node-rank", "--master-addr", "--master-port"), 1),
    **dict.fromkeys(("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--max-restarts"), 1),
    "--standalone": 0,
}
_NEVER_A_SCRIPTS = ("--nproc-per-node", "--standalone")


def with_launcher(prog: str, arguments: list[str], launcher: str) -> str:
    """Returns the command as it was typed, with this --launcher in place of any other."""
    own = split_at_dashes(arguments)[0]
    kept = [
        word
        for before, word in zip(["", *own], own, strict=False)
        if "--launcher" not in (before, word.partition("=")[0])
    ]
    return f"{prog} {shlex.join([*kept, '--launcher', launcher, *arguments[len(own) :]])}"


def script_among(words: list[str]) -> str | None:
    """Returns a Python file wherever it stands, as an unknown option may come first; else the first word."""
    for word in words:
        if word.endswith(".py") and not word.startswith("-"):
            return word
    return words[0] if words and not words[0].startswith("-") else None


def as_command(parser: Parser, own: list[str], rest: list[str], passed: list[str], *before: str) -> str:
    meant = [*_kept(own, rest), "--", *before, *rest, *passed]
    return f"A command goes after --: {parser.prog} {shlex.join(meant)}"


def misplaced(
    parser: Parser, own: list[str], rest: list[str], passed: list[str], script: str | None
) -> BadInput:
    """Returns the error for `rest`, which the parser has left of `own`, the words before any --."""
    first = rest[0]
    if first == "-m":
        return BadInput("-m is an option of Python.", as_command(parser, own, rest, passed, "python"))
    if _is_program(first):
        return BadInput(f"{first} is a command, not a script.", as_command(parser, own, rest, passed))
    if hint := _torchruns(parser, own, rest, passed, script):
        return hint
    extra = list(rest)
    if script is not None:
        extra.remove(script)
    return _misspelt(parser, own, extra, passed) or _unexpected(parser, own, extra, passed, script)


def _is_program(word: str) -> bool:
    """Returns True for a program on the PATH, and for Python and its launchers wherever they are."""
    known = commandline.is_python(word) or os.path.basename(word) in ("torchrun", "accelerate")
    return known or bool(shutil.which(word) and not os.path.isfile(word))


def _kept(own: list[str], moving: list[str]) -> list[str]:
    kept, moving = [], list(moving)
    for word in own:
        if moving and word == moving[0]:
            moving.pop(0)
        else:
            kept.append(word)
    return kept


def _torchruns(
    parser: Parser, own: list[str], rest: list[str], passed: list[str], script: str | None
) -> BadInput | None:
    """Drops torchrun's options, and turns its count of ranks into --gpus."""
    options, others, words = {}, [], iter(rest)
    for word in words:
        name, _, value = word.replace("_", "-").partition("=")
        if name in _NEVER_A_SCRIPTS or (name in _TORCHRUN_OPTIONS and script not in others):
            options[name] = value or (next(words, "") if _TORCHRUN_OPTIONS[name] else "")
        else:
            others.append(word)
    if not options:
        return None
    kept = _kept(own, rest)
    if (count := options.get("--nproc-per-node")) and not any(word.startswith("--gpus") for word in kept):
        kept += ["--gpus", count if count.isdecimal() else "all"]
    if options.get("--max-restarts", "0") != "0":
        kept += ["--retries", options["--max-restarts"]]
    if script is None or others[0] != script:
        meant = [*kept, "--", *(["python"] if others[:1] == ["-m"] else []), *others, *passed]
    else:
        arguments = [*others[1:], *passed]
        meant = [script, *kept, *(["--", *arguments] if arguments else [])]
    if options.get("--nnodes", "1") != "1":
        meant = ["--hosts", "A,B", *meant]
    return BadInput(
        f"{next(iter(options))} is an option of torchrun, and rigd starts the ranks itself.",
        f"Run: {parser.prog} {shlex.join(meant)}",
    )


def _misspelt(parser: Parser, own: list[str], extra: list[str], passed: list[str]) -> BadInput | None:
    import difflib

    name = extra[0].partition("=")[0]
    if not (close := difflib.get_close_matches(name, long_options(parser), n=1, cutoff=0.85)):
        return None
    meant = [close[0] + word[len(name) :] if word == extra[0] else word for word in own]
    command = shlex.join([*meant, *(["--", *passed] if passed else [])])
    return BadInput(f"unknown option {name}.", f"Did you mean: {parser.prog} {command}")


def _unexpected(
    parser: Parser, own: list[str], extra: list[str], passed: list[str], script: str | None
) -> BadInput:
    name = extra[0].partition("=")[0]
    problem = f"unknown option {name}" if name.startswith("-") else f"unexpected argument {name!r}"
    whose = "The script's own arguments go" if script else "A command goes"
    return BadInput(
        f"{problem}.",
        f"{whose} after --: {parser.prog} {shlex.join([*_kept(own, extra), '--', *extra, *passed])}",
    )
