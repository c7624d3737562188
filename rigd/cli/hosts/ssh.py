"""Runs rigctl on another rig."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence

from rigd.base.options import split_at_dashes
from rigd.cli.common import current_folder
from rigd.errors import BadInput, NoDaemon

EXIT_SSH_FAILED = 255
EXIT_NO_RIGCTL = 127
_CARRIED = ("RIGD_ACCUM", "RIGD_FAST", "RIGD_ALLOW_CPU", "NO_COLOR")
# ssh takes the first value of an option, so those in RIGD_SSH win.
_OPTIONS = ("-o", "ConnectTimeout=10", "-o", "ServerAliveInterval=5", "-o", "ServerAliveCountMax=3")


def check_name(host: str) -> str:
    if not re.fullmatch(r"[\w.][\w.@:%+\[\]/-]{0,254}", host, re.ASCII):
        raise BadInput(f"{host!r} is no host.", "Write it as you would for ssh, such as user@rig2.")
    return host


def _there(path: str) -> str:
    """Returns a path for the other rig's shell, at the same place under its own home folder."""
    inside = os.path.relpath(path, os.path.expanduser("~"))
    at_home = os.path.expanduser("~") != "/" and inside.split(os.sep)[0] != ".."
    return f'"$HOME"/{shlex.quote(inside)}' if at_home else shlex.quote(path)


def script(arguments: Sequence[str], in_same_folder: bool) -> str:
    """Returns the shell commands that run rigctl there, with a PATH like the one here.

    ssh gives no login shell, so nothing there activates the environment that is active here.
    """
    python = shutil.which("python") or shutil.which("python3") or sys.executable
    first, last = (_there(os.path.dirname(os.path.abspath(path))) for path in (python, sys.argv[0]))
    first = "" if first in ("/usr/bin", "/bin") else f"{first}:"
    absent = shlex.quote(f"rigctl: the folder {current_folder()} is not on that host. Copy it there first.")
    change_folder = f"cd {_there(current_folder())} 2>/dev/null"
    if in_same_folder:
        change_folder += f" || {{ echo {absent} >&2; exit 2; }}"
    steps = [
        change_folder,
        f'export PATH={first}"$PATH":{last}:/usr/local/bin',
        *(f"export {name}={shlex.quote(os.environ[name])}" for name in _CARRIED if name in os.environ),
        f"exec rigctl {shlex.join(arguments)}",
    ]
    return "; ".join(steps)


def command(host: str, remote_script: str, terminal: bool = False) -> list[str]:
    try:
        own = shlex.split(os.environ.get("RIGD_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise BadInput(f"RIGD_SSH cannot be read: {error}.", "Write it like 'ssh -p 2222'.") from None
    if not shutil.which(own[0]):
        raise BadInput(f"there is no command {own[0]}.", "Install OpenSSH's client, or name one in RIGD_SSH.")
    mode = ("-t", "-o", "LogLevel=ERROR") if terminal else ("-T",)
    return [*own, *_OPTIONS, *mode, "--", check_name(host), _for_any_shell(remote_script)]


def _for_any_shell(remote_script: str) -> str:
    """Returns a command that has sh run the script, whatever the login shell is that reads it first.

    fish and csh each take some characters in single quotes for their own, so all but plain ones go in octal.
    """
    plain = re.sub(rb"[^\w ./:=,;-]", lambda found: b"\\%03o" % found[0][0], os.fsencode(remote_script))
    return f"""sh -c 'eval "$(printf "{plain.decode()}")"'"""


def failure(host: str, code: int | None, said: str = "") -> NoDaemon:
    if code == EXIT_NO_RIGCTL:
        return NoDaemon(f"{host} has no rigctl on its PATH.", "Install rigd there; see docs/setup.md.")
    detail = f": {said.removesuffix('.')}" if said else ""
    return NoDaemon(f"{host} cannot be reached{detail}.", f"Check that `ssh {host} true` works.")


def forward(host: str, verb: str, arguments: Sequence[str]) -> int:
    """Runs a verb on that rig. Without a terminal, Ctrl-C ends only the watching."""
    terminal = all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))
    runs_script = verb in ("run", "exec") or any(word.endswith(".py") for word in arguments)
    words = command(host, script(arguments, in_same_folder=runs_script), terminal)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is meant for ssh.
    own, _ = split_at_dashes(list(arguments))
    reads = terminal or verb == "shell" or (verb == "run" and not {"-i", "--interactive"}.isdisjoint(own))
    code = subprocess.run(words, stdin=None if reads else subprocess.DEVNULL, check=False).returncode
    # A job may end with these codes too.
    gives_jobs_code = verb in ("run", "shell", "wait", "exec")
    if code in (EXIT_SSH_FAILED, EXIT_NO_RIGCTL) and not (gives_jobs_code and _answers(host)):
        raise failure(host, code)
    return code if code >= 0 else 128 - code


def _answers(host: str) -> bool:
    words = command(host, script(["--version"], in_same_folder=False))
    return not subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode
