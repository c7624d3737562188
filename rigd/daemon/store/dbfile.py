"""Keeps the database's file and its write-ahead log together.

A crash leaves the log behind, and SQLite would play it into whatever file then bears the database's name,
such as a restored backup. So the database counts its checkpoints in its application id: one up before each,
and one up after. The file then shows whether the log continues it.
"""

import logging
import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from rigd.daemon.store import schema

log = logging.getLogger("rigd")

CHECKPOINT_AT_BYTES = 2**22


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _count(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA application_id").fetchone()[0])


def _look(path: Path, mode: str) -> int | None:
    """Returns the count of checkpoints, or None if the database is damaged when it is opened so."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, timeout=0)) as database:
            return None if schema.find_damage(database) else _count(database)
    except sqlite3.OperationalError:  # This is the disk's fault, and not the file's.
        raise
    except sqlite3.DatabaseError:
        return None


def _set_foreign_log_aside(path: Path) -> None:
    journal = _beside(path, "-wal")
    if not (path.exists() and path.stat().st_size and journal.exists() and journal.stat().st_size):
        return
    if (alone := _look(path, "immutable=1")) is None:
        return
    if (together := _look(path, "mode=ro")) is None or not 0 <= together - alone <= 1 + alone % 2:
        log.warning("%s does not continue %s, as after a restore, and is set aside", journal, path.name)
        journal.replace(_beside(path, "-wal.unused"))
        _beside(path, "-shm").unlink(missing_ok=True)


class DatabaseFile:
    def __init__(self, path: Path, has_had_jobs: bool) -> None:
        self._path = path
        _set_foreign_log_aside(path)
        self._open(has_had_jobs)

    def _open(self, has_had_jobs: bool) -> None:
        self.connection = schema.connect(self._path, has_had_jobs)
        self.connection.execute("PRAGMA wal_autocheckpoint = 0")
        _count(self.connection)  # This makes the log's file, if nothing has been written yet.
        self._inodes = self._find_inodes()
        self._has_checkpointed = False

    def _find_inodes(self) -> list[int | None]:
        inodes: list[int | None] = [None, None]
        for number, path in enumerate((self._path, _beside(self._path, "-wal"))):
            with suppress(FileNotFoundError):
                inodes[number] = path.stat().st_ino
        return inodes

    @property
    def is_gone(self) -> bool:
        """Returns True if what is written now would not be there at the next start."""
        return self._find_inodes() != self._inodes

    def write_again(self) -> None:
        """Copies the open database to a new file. Another file that has taken its name is kept beside it."""
        path, draft = self._path, _beside(self._path, ".new")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
        with closing(sqlite3.connect(draft)) as copy:
            self.connection.backup(copy)
        if self._find_inodes()[0] not in (None, self._inodes[0]):
            path.replace(_beside(path, ".found"))
        self.connection.close()
        for suffix in ("-wal", "-shm"):
            _beside(path, suffix).unlink(missing_ok=True)
        draft.replace(path)
        self._open(has_had_jobs=True)

    def checkpoint_if_due(self) -> None:
        if self._has_checkpointed and _beside(self._path, "-wal").stat().st_size < CHECKPOINT_AT_BYTES:
            return
        database = self.connection
        if not (count := _count(database)) % 2:
            database.execute(f"PRAGMA application_id = {count + 1}")
        is_busy, _, _ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if not is_busy:
            database.execute(f"PRAGMA application_id = {(count | 1) + 1}")
            self._has_checkpointed = True
