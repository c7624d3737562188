"""Finds the program that a command runs, from its words alone, and decides how often to start it."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

DEEPSPEED = ("deepspeed", "ds", "deepspeed.launcher.runner")
# Programs and modules that start their own processes on the cards, each with the word that has to follow it.
_LAUNCHERS = {
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch", *DEEPSPEED), ""),
    **dict.fromkeys(
        ("accelerate-launch", "accelerate.commands.launch", "horovodrun", "mpirun", "mpiexec"), ""
    ),
    **dict.fromkeys(("vllm.entrypoints.openai.api_server", "sglang.launch_server"), ""),
    **dict.fromkeys(("accelerate", "accelerate.commands.accelerate_cli"), "launch"),
    **dict.fromkeys(("fabric", "colossalai", "tune"), "run"),
}


class _Wrapper(NamedTuple):
    """The syntax of a program that runs the rest of its command line.

    An option that is missing here is taken to have no value. At worst its value is then mistaken for the
    program, and the command starts once.
    """

    options_with_value: str = ""
    verb: str | None = None
    operands: int = 0  # Words between its options and the program, such as timeout's duration.


_UV_OPTIONS = (
    "-p --python -w --with --with-editable --with-requirements --from --extra --no-extra --group --no-group "
    "--only-group --package --env-file --project --directory --config-file --cache-dir --color --index "
    "--default-index -i --index-url --extra-index-url -f --find-links --index-strategy --prerelease "
    "--resolution --exclude-newer --link-mode --torch-backend"
)
_CONDA = _Wrapper("-n --name -p --prefix -r --root-prefix -e --env --cwd", "run")
ENVIRONMENT_MANAGERS = {
    "uv": _Wrapper(_UV_OPTIONS, "run"),
    "uvx": _Wrapper(_UV_OPTIONS),
    **dict.fromkeys(("conda", "mamba", "micromamba"), _CONDA),
    **dict.fromkeys(
        ("pixi", "poetry", "pipenv", "pdm", "hatch"),
        _Wrapper("-e --env --environment --manifest-path -C --directory -p -P --project", "run"),
    ),
}
_WRAPPERS = {
    **ENVIRONMENT_MANAGERS,
    **dict.fromkeys(("nohup", "setsid"), _Wrapper()),
    **dict.fromkeys(("nice", "ionice"), _Wrapper("-n -c --adjustment --class --classdata")),
    "env": _Wrapper("-u --unset -C --chdir"),
    "stdbuf": _Wrapper("-i -o -e"),
    "time": _Wrapper("-f --format -o --output"),
    "timeout": _Wrapper("-s --signal -k --kill-after", operands=1),
    "taskset": _Wrapper(operands=1),
    "numactl": _Wrapper("-N --cpunodebind -m --membind -C --physcpubind -i --interleave -p --preferred"),
}
CONTAINER_ENGINES = ("docker", "podman")
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")
INTERACTIVE_SHELLS = (*SHELLS, "fish", "tcsh", "csh", "busybox")
_PYTHON = re.compile(r"(python|pypy)[0-9.]*t?")


class Program(NamedTuple):
    """What a command runs, behind any wrappers. At most one of `script`, `module` and `code` is set."""

    place: int  # The index of its first word in the command.
    runs_python: bool
    script: str | None = None
    module: str | None = None
    code: str | None = None  # The text after -c.
    launcher: str | None = None  # Its name, if it is a known launcher.
    arguments_place: int = 0  # The index of a launcher's first argument.

    @property
    def starts_for_each_card(self) -> bool:
        """The one rule for launching. Every other command starts once."""
        return self.runs_python and not self.launcher and bool(self.script or self.module or self.code)


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def is_shell(word: str) -> bool:
    return os.path.basename(word) in SHELLS


def program(words: Sequence[str]) -> Program | None:
    """Returns None for an empty command, and for a wrapper around nothing."""
    place = 0
    while place < len(words):
        word, name = words[place], os.path.basename(words[place])
        if (inner := _after_wrapper(words, place)) is None:
            if is_python(word):
                return _under_python(words, place)
            if is_shell(word):
                return _under_shell(words, place)
            return _as_launcher(name, words, place, place + 1) or Program(place, word.endswith(".py"), word)
        if name == "uv" and inner < len(words) and {"-m", "--module"} & set(words[place:inner]):
            module = words[inner]
            return _as_launcher(module, words, inner, inner + 1) or Program(inner, True, module=module)
        place = inner
    return None


def _after_wrapper(words: Sequence[str], place: int) -> int | None:
    """Returns the index of the wrapped command, or None if the word at `place` does not wrap one."""
    if not (wrapper := _WRAPPERS.get(os.path.basename(words[place]))):
        return None
    verb, operands = wrapper.verb, wrapper.operands
    place += 1
    while place < len(words):
        word = words[place]
        if word.startswith("-") or re.match(r"\w+=", word):
            place += word in wrapper.options_with_value.split()
        elif verb:
            if word != verb:
                return None
            verb = None
        elif operands:
            operands -= 1
        else:
            break
        place += 1
    return place


def _as_launcher(name: str, words: Sequence[str], place: int, arguments_place: int) -> Program | None:
    if name in _LAUNCHERS and _LAUNCHERS[name] in ("", *words[arguments_place : arguments_place + 1]):
        return Program(place, runs_python=True, launcher=name, arguments_place=arguments_place)
    return None


def _under_python(words: Sequence[str], place: int) -> Program:
    for position, word in enumerate(words[place + 1 :], place + 1):
        if words[position - 1] in ("-W", "-X"):
            continue
        if found := re.fullmatch(r"-[bBdEiIOPqsSuvx]*([mc])(.*)", word, re.DOTALL):
            after = position + (1 if found[2] else 2)
            value = found[2] or "".join(words[position + 1 : after])
            if found[1] == "c":
                return Program(place, runs_python=True, code=value)
            return _as_launcher(value, words, place, after) or Program(place, runs_python=True, module=value)
        if word == "-":
            break
        if not word.startswith("-"):
            launcher = _as_launcher(os.path.basename(word), words, place, position + 1)
            return launcher or Program(place, runs_python=True, script=word)
    return Program(place, runs_python=True)


def _under_shell(words: Sequence[str], place: int) -> Program:
    inline = False
    for position, word in enumerate(words[place + 1 :], place + 1):
        if word.startswith(("-", "+")):
            inline |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word))
        elif not re.fullmatch(r"[-+][a-zA-Z]*[oO]", words[position - 1]):
            return Program(place, False, code=word) if inline else Program(place, False, script=word)
    return Program(place, runs_python=False)
