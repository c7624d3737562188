"""Reads a command's words: which program it really runs, and whether that starts ranks of its own."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

# Each program that starts ranks, with the word that has to follow it.
_LAUNCHERS = {
    **dict.fromkeys(("torchrun", "accelerate-launch", "deepspeed", "horovodrun", "mpirun", "mpiexec"), ""),
    **dict.fromkeys(("torch.distributed.run", "torch.distributed.launch", "deepspeed.launcher.runner"), ""),
    "accelerate.commands.launch": "",
    **dict.fromkeys(("accelerate", "accelerate.commands.accelerate_cli"), "launch"),
    **dict.fromkeys(("fabric", "colossalai", "tune"), "run"),
}
ENVIRONMENT_MANAGERS = (
    "uv",
    "uvx",
    "conda",
    "mamba",
    "micromamba",
    "pixi",
    "poetry",
    "pipenv",
    "pdm",
    "hatch",
)
_WRAPPERS = (
    *ENVIRONMENT_MANAGERS,
    *("env", "exec", "eval", "nice", "ionice", "nohup", "setsid", "stdbuf", "time", "timeout"),
    *("numactl", "taskset", "nsys", "ncu", "xvfb-run"),
)
# The value of one of these may bear the name of a program, as in `uv run --with deepspeed`.
_NAMING_OPTIONS = ("-n", "--name", "-p", "--python", "-w", "--with", "--extra", "--group", "-e", "--package")
CONTAINER_ENGINES = ("docker", "podman")
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")
INTERACTIVE_SHELLS = (*SHELLS, "fish", "tcsh", "csh", "busybox")
_PYTHON = re.compile(r"(python|pypy)[0-9.]*t?")


class Program(NamedTuple):
    """What a command runs, behind any wrappers. At most one of `script`, `module` and `code` is set."""

    place: int  # The index of its first word in the command.
    runs_python: bool
    is_launcher: bool = False
    script: str | None = None
    module: str | None = None
    code: str | None = None  # The text after -c.


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def is_shell(word: str) -> bool:
    return os.path.basename(word) in SHELLS


def program(words: Sequence[str]) -> Program | None:
    """Returns None for an empty command, and for a wrapper around nothing that is known."""
    wrapped = bool(words) and os.path.basename(words[0]) in _WRAPPERS
    for place, word in enumerate(words):
        rest = words[place + 1 :]
        if place and (words[place - 1] in _NAMING_OPTIONS or re.match(r"[\w-]+=", word)):
            continue
        if _launches(os.path.basename(word), rest):
            return Program(place, runs_python=True, is_launcher=True)
        if is_python(word):
            return _under_python(place, rest)
        if place and word in ("-m", "--module") and os.path.basename(words[0]) == "uv":
            return _under_python(place, ["-m", *rest])
        if is_shell(word):
            return _under_shell(place, rest)
        if not wrapped or word.endswith((".py", ".sh")) or (word.startswith("./") and os.path.isfile(word)):
            return Program(place, runs_python=word.endswith(".py"), script=word)
    return None


def _launches(name: str, rest: Sequence[str]) -> bool:
    return name in _LAUNCHERS and _LAUNCHERS[name] in ("", *rest[:1])


def _under_python(place: int, words: Sequence[str]) -> Program:
    for position, word in enumerate(words):
        rest = words[position + 1 :]
        if position and words[position - 1] in ("-W", "-X"):
            continue
        if found := re.fullmatch(r"-[bBdEiIOPqsSuvx]*([mc])(.*)", word, re.DOTALL):
            value, *rest = [found[2], *rest] if found[2] else rest or [""]
            if found[1] == "c":
                return Program(place, runs_python=True, code=value)
            return Program(place, runs_python=True, is_launcher=_launches(value, rest), module=value)
        if not word.startswith("-"):
            return Program(place, True, _launches(os.path.basename(word), rest), script=word)
    return Program(place, runs_python=True)


def _under_shell(place: int, words: Sequence[str]) -> Program:
    inline = False
    for position, word in enumerate(words):
        if word.startswith(("-", "+")):
            inline |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word))
        elif not (position and re.fullmatch(r"[-+][a-zA-Z]*[oO]", words[position - 1])):
            return Program(place, False, code=word) if inline else Program(place, False, script=word)
    return Program(place, runs_python=False)
