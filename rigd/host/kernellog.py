"""Follows /dev/kmsg, or a plain file in its place, in pieces of bounded size."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from rigd.host.logparse import WORTH_PARSING, LogParser
from rigd.model.health import LogCursor, LogEntry

PIECE_BYTES = 2**17
RECORD_BYTES = 8192  # the kernel refuses a buffer that is smaller than its next record
LONGEST_LINE_BYTES = 2048


@dataclass(frozen=True)
class Logged:
    entry: LogEntry
    cursor: LogCursor  # The position just after the entry.
    live: bool  # False if it was logged before rigd began to follow.


class KernelLog:
    def __init__(self, path: str, boot_id: str) -> None:
        self.problem: str | None = None
        self.caught_up = False  # True if the last read reached the end of the log.
        self._path = path
        self._boot_id = boot_id
        self._parser = LogParser()
        self._file: int | None = None
        self.origin = ""
        self._plain = True
        self._live = False
        self._offset = 0
        self._partial = b""

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file, self._offset, self._partial = None, 0, b""

    def read(self) -> list[Logged]:
        try:
            file = self._open()
            lines = list(self._lines(file) if self._plain else self._records(file))
            self.problem = None
        except OSError as error:
            self.close()
            self.problem, self.caught_up, lines = f"{self._path}: {error.strerror}", True, []
        found = [
            Logged(entry, LogCursor(self.origin, position), self._live)
            for position, line in lines
            if (entry := self._parser.parse(line[:LONGEST_LINE_BYTES].decode(errors="replace")))
        ]
        self._live |= self.caught_up
        return found

    def _open(self) -> int:
        if self._file is not None and self._plain and self.caught_up:
            now = os.stat(self._path)
            # The file was rotated or emptied.
            if now.st_ino != os.fstat(self._file).st_ino or now.st_size < self._offset:
                self.close()
        if self._file is None:
            self._file = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            status = os.fstat(self._file)
            self._plain = not stat.S_ISCHR(status.st_mode)
            self.origin = "" if self._plain else self._boot_id
        return self._file

    def _lines(self, file: int) -> Iterator[tuple[int, bytes]]:
        try:
            piece = os.read(file, PIECE_BYTES)
        except BlockingIOError:  # The file is a pipe, and is empty for now.
            piece = b""
        self.caught_up = len(piece) < PIECE_BYTES
        position = self._offset - len(self._partial)
        self._offset += len(piece)
        *lines, rest = (self._partial + piece).split(b"\n")
        self._partial = rest[:LONGEST_LINE_BYTES]
        if lines and not self.origin:  # a file is known by its first line, which outlasts a copy
            self.origin = lines[0][:200].decode(errors="replace")
        for line in lines:
            position += len(line) + 1
            if WORTH_PARSING.search(line):
                yield position, line

    def _records(self, file: int) -> Iterator[tuple[int, bytes]]:
        self.caught_up, read_bytes = False, 0
        while read_bytes < PIECE_BYTES:
            try:
                record = os.read(file, RECORD_BYTES)
            except BrokenPipeError:
                # The ring buffer has overtaken this reader, which goes on from the oldest record.
                record = b"\n"
            except BlockingIOError:
                record = b""
            if not record:
                self.caught_up = True
                return
            read_bytes += max(len(record), 64)
            fields = record.split(b",", 2)
            if len(fields) == 3 and fields[1].isdigit() and WORTH_PARSING.search(record):
                yield int(fields[1]) + 1, record.partition(b"\n")[0]
