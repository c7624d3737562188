"""What befalls the daemon's host just before a kill, or between a kill and the next start."""

import resource
import shutil
import socket
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

WAITERS = 520
_ANY_SIZE = resource.RLIM_INFINITY, resource.RLIM_INFINITY


class Faults:
    def __init__(self, folder: Path) -> None:
        self.logs_deleted: set[int] = set()
        self.undo = ExitStack()
        self._folder = folder
        self._state = folder / "state"

    def delete_the_database(self, _daemon: psutil.Process) -> None:
        """Waits until it is back, since a kill before rigd has noticed would leave no copy at all."""
        (self._state / "rigd.db").unlink()
        deadline = time.monotonic() + 120
        while not (self._state / "rigd.db").exists():
            assert time.monotonic() < deadline, "the database was not written again"
            time.sleep(0.02)

    def delete_the_package(self, _daemon: psutil.Process) -> None:
        shutil.rmtree(self._state / "lib", ignore_errors=True)

    def delete_the_job_folders(self, _daemon: psutil.Process) -> None:
        doomed = (self._state / "jobs").rename(self._folder / "doomed")
        self.logs_deleted.update(int(folder.name.partition(".")[0]) for folder in doomed.iterdir())
        while doomed.exists():
            shutil.rmtree(doomed, ignore_errors=True)

    def fill_the_disk(self, daemon: psutil.Process) -> None:
        """Lets the daemon write nothing until it is killed. Its children must not inherit that."""
        daemon.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        for _ in range(15):
            for child in daemon.children(recursive=True):
                with suppress(psutil.Error):
                    child.rlimit(resource.RLIMIT_FSIZE, _ANY_SIZE)
            time.sleep(0.01)

    def freeze_the_daemon(self, daemon: psutil.Process) -> None:
        daemon.suspend()

    def crowd_with_waiters(self, _daemon: psutil.Process) -> None:
        for _ in range(WAITERS):
            waiter = self.undo.enter_context(socket.socket(socket.AF_UNIX))
            waiter.connect(str(self._folder / "sock"))
            waiter.sendall(b"GET /v1/jobs/1/wait HTTP/1.0\r\n\r\n")

    def restore_a_backup(self, _daemon: psutil.Process) -> None:
        """After the kill, puts a backup of that moment beside the old write-ahead log."""

        def restore() -> None:
            backup = self._folder / "backup.db"
            with closing(_reading(self._folder)) as source, closing(sqlite3.connect(backup)) as target:
                source.backup(target)
            backup.replace(self._state / "rigd.db")

        self.undo.callback(restore)

    def all(self) -> tuple[Callable[[psutil.Process], None], ...]:
        return (
            self.delete_the_database,
            self.delete_the_package,
            self.delete_the_job_folders,
            self.fill_the_disk,
            self.freeze_the_daemon,
            self.crowd_with_waiters,
            self.restore_a_backup,
        )


def _reading(folder: Path) -> sqlite3.Connection:
    """It only reads, so that recovering the database is left to the next daemon."""
    return sqlite3.connect(f"file:{folder}/state/rigd.db?mode=ro", uri=True)


def running(folder: Path) -> set[int]:
    query = "SELECT id FROM jobs WHERE NOT ended AND json_extract(job, '$.state') = 'running'"
    with suppress(sqlite3.Error), closing(_reading(folder)) as database:
        return {job_id for (job_id,) in database.execute(query)}
    return set()
