"""A job's folder, from the daemon's side.

The folder belongs to the job's user while the daemon may be root, so nothing in it is trusted:
links are not followed, a file has to be the user's own, and folders inside it are never entered.
"""

import errno
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from rigd.errors import RigError
from rigd.model.jobs import Caller
from rigd.runtime import jobfiles
from rigd.runtime.reports import Observation

T = TypeVar("T")

_RECORD_LIMIT_BYTES = 2**16
_MOST_FILES = 1000  # A job of 32 ranks makes about 170.
_MOST_RANKS = 64
_OBSERVATION = re.compile(r"observed([0-9]{1,6})\.json")
READER_COMES_WITHIN_S = 30
SPARE_OUTCOMES = "outcomes"  # This folder lies beside that of the jobs.


def _reader_line(offset: int, patience_s: float) -> bytes:
    return b"%20d %20.1f\n" % (offset, time.monotonic() + patience_s)  # Each one covers the last.


class JobFolder:
    def __init__(self, jobs_dir: Path, job_id: int, attempt: int, uid: int) -> None:
        self.path = jobs_dir / (str(job_id) if attempt == 1 else f"{job_id}.{attempt}")
        self._spare_outcome = jobs_dir.with_name(SPARE_OUTCOMES).absolute() / self.path.name
        self._uid = uid

    def prepare(self, launch: jobfiles.Launch, ticket: str, caller: Caller, is_attached: bool) -> None:
        """Lays out all that a supervisor needs, in place of a launch that came to nothing."""
        if self.was_started():
            raise RigError(f"{self.path} shows that it has run, which the database does not know.")
        self.remove()
        self.path.mkdir(mode=0o700)
        (self.path / jobfiles.ticket_file(ticket)).write_text(json.dumps(launch))
        (self.path / jobfiles.OUTCOME_DRAFT).write_text(" " * jobfiles.OUTCOME_BYTES)
        with suppress(OSError):  # The jobs' folder may be on a disk of its own.
            self._spare_outcome.parent.mkdir(mode=0o700, exist_ok=True)
            os.link(self.path / jobfiles.OUTCOME_DRAFT, self._spare_outcome)
        (self.path / jobfiles.SUPERVISOR_LOG).touch()
        if is_attached:
            (self.path / jobfiles.READER).write_bytes(_reader_line(0, READER_COMES_WITHIN_S))
        os.mkfifo(self.path / jobfiles.CONTROL, 0o600)
        if caller.uid != os.geteuid():
            # The folder comes last: from then on its user can change what is in it.
            for path in (*self.path.iterdir(), self.path):
                os.chown(path, caller.uid, caller.gid)

    @contextmanager
    def for_supervisor(self) -> Iterator[tuple[int, int]]:
        """Opens the reading end of the control FIFO and the supervisor's log, for a new supervisor."""
        control = self._open(jobfiles.CONTROL, os.O_RDWR, stat.S_ISFIFO)
        log = self._open(jobfiles.SUPERVISOR_LOG, os.O_WRONLY | os.O_APPEND, stat.S_ISREG)
        try:
            if control is None or log is None:
                raise RigError(f"the files in {self.path} cannot be opened")
            yield control, log
        finally:
            for descriptor in filter(None, (control, log)):
                os.close(descriptor)

    def note_reader(self, offset: int, patience_s: float) -> None:
        """Has the job's log keep what follows this offset, for so long."""
        with suppress(OSError):
            if (descriptor := self._open(jobfiles.READER, os.O_WRONLY, stat.S_ISREG)) is not None:
                with open(descriptor, "wb", 0) as file:
                    file.write(_reader_line(offset, patience_s))

    def withdraw(self) -> None:
        """Deletes the ticket, so that a supervisor which has not started the job never will."""
        for name in self.names():
            if name.startswith("ticket-"):
                with suppress(OSError):
                    (self.path / name).unlink()

    def was_started(self) -> bool:
        return os.path.lexists(self.path / jobfiles.LAUNCH)

    def is_unused(self) -> bool:
        """Returns True if the folder was prepared and no supervisor has taken the job."""
        if self.was_started():
            return False
        if os.path.lexists(self.path / jobfiles.OUTCOME_DRAFT):
            return True
        if not (spare := self.open_file(self._spare_outcome)):
            return False
        with spare:
            return spare.read(len(jobfiles.TAKEN)).isspace()

    def outcome(self) -> jobfiles.Outcome | None:
        in_folder = self.read(jobfiles.OUTCOME, jobfiles.Outcome)
        return in_folder or self.read(self._spare_outcome, jobfiles.Outcome)

    def is_gone(self) -> bool:
        return not os.path.lexists(self.path / jobfiles.CONTROL)

    def make_again(self) -> None:
        """Makes an empty folder, which a supervisor that still lives fills again."""
        with suppress(OSError):
            self.path.mkdir(mode=0o700, exist_ok=True)
            os.chown(self.path, self._uid, -1, follow_symlinks=False)

    def remove(self) -> None:
        for path in (*(self.path / name for name in self.names()), self._spare_outcome):
            with suppress(OSError):
                path.unlink()
        with suppress(OSError):
            self.path.rmdir()

    def names(self) -> list[str]:
        with suppress(OSError), os.scandir(self.path) as entries:
            return [entry.name for entry in islice(entries, _MOST_FILES)]
        return []

    def open_control(self) -> int | None:
        """Returns the writing end of the control FIFO, or None if the supervisor has ended."""
        return self._open(jobfiles.CONTROL, os.O_WRONLY, stat.S_ISFIFO)

    def is_supervised(self) -> bool:
        if (control := self.open_control()) is not None:
            os.close(control)
        return control is not None

    def open_file(self, name: str | Path) -> BinaryIO | None:
        descriptor = self._open(name, os.O_RDONLY, stat.S_ISREG)
        return None if descriptor is None else open(descriptor, "rb", buffering=0)

    def read(self, name: str | Path, record: type[T]) -> T | None:
        """Returns the record in a JSON file, or None if the file is absent or makes no sense."""
        if not (file := self.open_file(name)):
            return None
        with file, suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return msgspec.json.decode(file.read(_RECORD_LIMIT_BYTES), type=record)
        return None

    def observations(self) -> dict[int, Observation]:
        """Returns what the ranks have observed, however many a launcher inside the job has started."""
        numbers = (found[1] for name in self.names() if (found := _OBSERVATION.fullmatch(name)))
        wanted = sorted(map(int, numbers))[:_MOST_RANKS]
        read = {
            number: each
            for number in wanted
            if (each := self.read(jobfiles.observation(number), Observation))
        }
        # A job may have run an earlier command on more ranks.
        return {number: each for number, each in read.items() if each.ranks == read[min(read)].ranks}

    def stack_dumps(self, ranks: Iterable[int]) -> dict[int, str]:
        """Returns what faulthandler has written for the ranks that are frozen."""
        dumps = {}
        for rank in ranks:
            if file := self.open_file(jobfiles.heartbeat(rank)):
                with file:
                    dumps[rank] = file.read(_RECORD_LIMIT_BYTES).decode(errors="replace").partition("\n")[2]
        return {rank: dump for rank, dump in dumps.items() if dump}

    def last_words(self) -> str | None:
        """Returns the last line from a supervisor that crashed."""
        if not (file := self.open_file(jobfiles.SUPERVISOR_LOG)):
            return None
        with file:
            lines = file.read(_RECORD_LIMIT_BYTES).decode(errors="replace").strip().splitlines()
        return lines[-1][:300] if lines else None

    def _open(self, name: str | Path, access: int, is_kind: Callable[[int], bool]) -> int | None:
        try:
            descriptor = os.open(self.path / name, access | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # these say nothing of the file
                raise
            return None
        status = os.fstat(descriptor)
        if is_kind(status.st_mode) and status.st_uid == self._uid:
            return descriptor
        os.close(descriptor)
        return None
