"""A job's folder and its supervisor, from the daemon's side.

The folder belongs to the job's user while the daemon may be root, so nothing in it is trusted:
links are not followed, and a file has to be the user's own.
"""

import json
import os
import pwd
import stat
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

import rigd
from rigd import jobfiles
from rigd.model.jobs import Caller

T = TypeVar("T")

_RECORD_LIMIT_BYTES = 2**16


def publish_package(folder: Path) -> str:
    """Makes a folder that holds the rigd package alone, so that rigd's torch never shadows a user's."""
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    draft = folder / "rigd.new"
    draft.unlink(missing_ok=True)
    draft.symlink_to(Path(rigd.__file__).parent)
    draft.replace(folder / "rigd")  # at once, since running jobs import through it
    return str(folder)


class JobFolder:
    def __init__(self, jobs_dir: Path, job_id: int, attempt: int, uid: int) -> None:
        self.path = jobs_dir / (str(job_id) if attempt == 1 else f"{job_id}.{attempt}")
        self._uid = uid

    def start(self, launch: jobfiles.Launch, caller: Caller, package_dir: str) -> "subprocess.Popen[bytes]":
        """Starts the supervisor as the caller, detached, so that it outlives the daemon."""
        self.path.mkdir(mode=0o700)
        (self.path / jobfiles.LAUNCH).write_text(json.dumps(launch))
        os.mkfifo(self.path / jobfiles.CONTROL, 0o600)
        # Opened here and handed over, the FIFO shows the supervisor as alive from its first moment.
        with (
            open(self.path / jobfiles.CONTROL, "r+b", buffering=0) as control,
            open(self.path / jobfiles.SUPERVISOR_LOG, "wb") as log,
        ):
            identity: dict[str, Any] = {}
            if caller.uid != os.geteuid():
                identity = {"user": caller.uid, "group": caller.gid, "extra_groups": _groups(caller)}
                # The folder comes last: from then on its user can change what is in it.
                for path in (*self.path.iterdir(), self.path):
                    os.chown(path, caller.uid, caller.gid)
            return subprocess.Popen(
                [sys.executable, "-S", "-m", "rigd.supervisor", str(self.path), str(control.fileno())],
                env={"PYTHONPATH": package_dir, "PYTHONUTF8": "1", **loader_variables()},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[control.fileno()],
                start_new_session=True,
                **identity,
            )

    def open_control(self) -> int | None:
        """The writing end of the control FIFO, or None if the supervisor has ended."""
        return self._open(jobfiles.CONTROL, os.O_WRONLY, stat.S_ISFIFO)

    def open_file(self, name: str) -> BinaryIO | None:
        descriptor = self._open(name, os.O_RDONLY, stat.S_ISREG)
        return None if descriptor is None else open(descriptor, "rb", buffering=0)

    def read(self, name: str, record: type[T]) -> T | None:
        """None unless the file is there and makes sense."""
        if not (file := self.open_file(name)):
            return None
        with file, suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return msgspec.json.decode(file.read(_RECORD_LIMIT_BYTES), type=record)
        return None

    def last_words(self) -> str | None:
        """The last line from a supervisor that crashed."""
        if not (file := self.open_file(jobfiles.SUPERVISOR_LOG)):
            return None
        with file:
            lines = file.read(_RECORD_LIMIT_BYTES).decode(errors="replace").strip().splitlines()
        return lines[-1][:300] if lines else None

    def _open(self, name: str, access: int, is_kind: Callable[[int], bool]) -> int | None:
        try:
            descriptor = os.open(self.path / name, access | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return None
        status = os.fstat(descriptor)
        if is_kind(status.st_mode) and status.st_uid == self._uid:
            return descriptor
        os.close(descriptor)
        return None


def _groups(caller: Caller) -> list[int]:
    try:
        return os.getgrouplist(pwd.getpwuid(caller.uid).pw_name, caller.gid)
    except KeyError:
        return [caller.gid]


def loader_variables() -> dict[str, str]:
    """What some builds of Python need in order to start at all."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
