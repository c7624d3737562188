"""Makes a job's command from the script or the words that were typed, under the right interpreter."""

import os
import shutil
from collections.abc import Sequence

from rigd.base import commandline
from rigd.errors import BadInput

_MODULES = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}


def find_python(given: str | None) -> str:
    found = shutil.which(given) if given else shutil.which("python") or shutil.which("python3")
    if found is None:
        cause = f"{given} is no program that can be run." if given else "there is no python on your PATH."
        raise BadInput(cause, "Activate your environment, or give its interpreter with --python.")
    return os.path.abspath(found)  # not resolved: a venv's python is a link out of the venv


def read(script: str) -> bytes:
    try:
        with open(script, "rb") as file:
            return file.read(2**22)
    except OSError as error:
        raise BadInput(f"cannot read {script}: {error.strerror}.", "Check its permissions.") from None


def for_script(script: str, arguments: Sequence[str], python: str | None, as_command: str) -> list[str]:
    """Returns the command that runs a script. `as_command` is the advice if it is a program on the PATH."""
    if os.path.isdir(script):
        raise BadInput(f"{script} is a folder.", "Give the script inside it.")
    if not os.path.isfile(script):
        advice = as_command if shutil.which(script) else "Check the path; it counts from the current folder."
        raise BadInput(f"there is no script {script}.", advice)
    if script.endswith(".py"):
        return [find_python(python), script, *arguments]
    return [*_starter(script, python), *arguments]


def _shebang(content: bytes) -> list[str]:
    """Returns the interpreter that a script's first line names, with its arguments."""
    first_line = os.fsdecode(content.removeprefix(b"\xef\xbb\xbf").partition(b"\n")[0])
    return first_line[2:].split() if first_line.startswith("#!") else []


def program_of(command: Sequence[str], script: str | None, python: str | None) -> commandline.Program | None:
    """Returns what a command runs. `python` is the path of --python, which may bear any name."""
    words = ["python" if word == python else word for word in command]
    if (
        script
        and words[0] == os.path.abspath(script)
        and any(map(commandline.is_python, _shebang(read(script))))
    ):
        words.insert(0, "python")
    return commandline.program(words)


def source_file(command: Sequence[str], program: commandline.Program | None) -> str | None:
    """Returns the script or module that a command names, if that is a text file."""
    if program is None:
        return None
    names = [program.script or ""]
    if program.launcher:
        names = [word for word in command[program.place :] if word.endswith(".py")][:1]
    elif program.module:
        path = program.module.replace(".", os.sep)
        names = [f"{path}.py", os.path.join(path, "__main__.py")]
    files = (name for name in names if os.path.isfile(name) and os.access(name, os.R_OK))
    return next((name for name in files if b"\0" not in read(name)), None)


def _starter(script: str, python: str | None) -> list[str]:
    """Returns the words that start a file which does not end in .py."""
    content, runnable = read(script), os.access(script, os.X_OK)
    named = _shebang(content)
    if any(map(commandline.is_python, named)):
        return [os.path.abspath(script)] if runnable and not python else [find_python(python), script]
    if b"\0" in content[:4096]:
        if not (runnable or script.endswith((".pyc", ".pyz", ".zip"))):
            raise BadInput(f"{script} may not be run.", f"Give it the run bit with `chmod +x {script}`.")
        return [os.path.abspath(script)] if runnable else [find_python(python), script]
    if not (named or runnable or script.endswith((".sh", ".bash"))):
        return [find_python(python), script]
    if content.partition(b"\n")[0].endswith(b"\r") or content.startswith(b"\xef\xbb\xbf"):
        raise BadInput(
            f"{script} was saved for Windows, and a shell cannot read it.",
            f"Convert it with `dos2unix {script}`.",
        )
    if named:
        return [os.path.abspath(script)] if runnable else [*named, script]
    return ["bash" if shutil.which("bash") else "sh", script]


def for_words(words: Sequence[str], python: str | None) -> list[str]:
    """Returns a command as it was typed, but under --python, and with a shell for a script that needs one."""
    program, words = commandline.program(words), list(words)
    if program is None:
        return words
    first = words[program.place]
    if program.place == 0 and program.script == first and not commandline.is_python(first):
        is_local = os.path.isfile(first) and (os.sep in first or not shutil.which(first))
        is_typed_right = os.sep in first and os.access(first, os.X_OK) and not first.endswith(".sh")
        return [*_starter(first, python), *words[1:]] if is_local and not is_typed_right else words
    if python and not _manager(words) and (commandline.is_python(first) or first in _MODULES):
        module = ["-m", _MODULES[first]] if first in _MODULES else []
        words[program.place : program.place + 1] = [find_python(python), *module]
    return words


def _manager(command: Sequence[str]) -> str | None:
    """Returns the program in the command, such as uv or conda, that picks an environment of its own."""
    program = commandline.program(command)
    before = map(os.path.basename, command[: program.place] if program else command[:1])
    return next((name for name in before if name in commandline.ENVIRONMENT_MANAGERS), None)


def unheeded_python(command: Sequence[str], python: str) -> str | None:
    """Returns a warning where --python cannot decide which Python the command runs."""
    if manager := _manager(command):
        return (
            f"{manager} chooses the job's Python itself. Give the interpreter to {manager}, not to --python."
        )
    path = find_python(python)
    by_name = shutil.which("python", path=os.path.dirname(path))
    if path in command or (by_name and os.path.samefile(by_name, path)):
        return None
    return f"the folder of --python is first on the job's PATH, but the `python` there is not {path}."


def interpreter(command: Sequence[str]) -> str | None:
    """Returns the Python that will run the command, or None where only the command itself can tell."""
    program = commandline.program(command)
    if not program or _manager(command) or any(word.startswith("PATH=") for word in command[: program.place]):
        return None
    if not (path := shutil.which(command[program.place])):
        return None
    if commandline.is_python(path):
        return os.path.abspath(path)
    return shutil.which("python", path=os.path.dirname(path)) if program.launcher else None
