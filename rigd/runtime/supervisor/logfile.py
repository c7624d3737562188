"""A log of bounded size that keeps its start and its end.

It is written in parts that end with a line. The first and the latest three are kept. What follows the last
newline is the line still being drawn, and is replaced in place.
"""

import os
import time
from contextlib import suppress

from rigd.base import text
from rigd.runtime import jobfiles

PARTS_KEPT = 4


class LogFile:
    def __init__(self, name: str, limit_bytes: int, may_have_reader: bool = False) -> None:
        self.unwritten_bytes = 0
        self._may_have_reader = may_have_reader
        self._name = name
        self._part_bytes = limit_bytes // PARTS_KEPT
        self._starts = [0]
        self._descriptor = self._create(0)
        self._size = 0  # The bytes of this part's finished lines.
        self._open_line = b""
        self._lost_bytes = 0

    def stop_waiting(self) -> None:
        self._may_have_reader = False

    def is_backed_up(self, coming_bytes: int) -> bool:
        """Returns True if so much more would push out a part that an attached rigctl has yet to read."""
        is_full = len(self._starts) == PARTS_KEPT and self._size + coming_bytes > self._part_bytes
        if is_full and self._may_have_reader:
            with suppress(OSError, ValueError), open(jobfiles.READER, "rb") as file:
                offset, until = file.read(64).split()
                return int(offset) < self._starts[2] and time.monotonic() < float(until)
        return False

    def write(self, lines: bytes, open_line: bytes) -> None:
        start = 0
        while len(lines) - start > self._part_bytes:  # A line that is longer than a part is broken.
            end = lines.rfind(b"\n", start, start + self._part_bytes) + 1
            self._write(lines[start:end] if end else lines[start : start + self._part_bytes - 1] + b"\n", b"")
            start = end or start + self._part_bytes - 1
        if len(lines) - start + len(open_line) > self._part_bytes:
            self._write(lines[start:], b"")
            start = len(lines)
        self._write(lines[start:], open_line[-self._part_bytes :])

    def _write(self, lines: bytes, open_line: bytes) -> None:
        if not lines and open_line == self._open_line:
            return
        try:
            coming_bytes = len(lines) + len(open_line)
            is_full = self._size and self._size + coming_bytes > self._part_bytes
            if (is_full and not self.is_backed_up(coming_bytes)) or self._is_deleted():
                self._begin_part()
            self._replace_open_line(self._loss_notice() + lines, open_line)
            self._lost_bytes = 0
        except OSError:  # a full disk costs lines of log, not a week of training
            self._lost_bytes += len(lines)
            self.unwritten_bytes += len(lines)
            with suppress(OSError):
                self._erase_open_line()

    def _is_deleted(self) -> bool:
        return not os.fstat(self._descriptor).st_nlink

    def _loss_notice(self) -> bytes:
        lost = f"[rigd: {text.size(self._lost_bytes)} of output could not be written here]\n"
        return lost.encode() if self._lost_bytes else b""

    def _replace_open_line(self, lines: bytes, open_line: bytes) -> None:
        content = lines + open_line
        if not content.startswith(self._open_line):
            # This comes first, so that a reader never finds the old frame after a newline.
            self._erase_open_line()
        done = len(self._open_line)
        while done < len(content):
            done += os.pwrite(self._descriptor, content[done:], self._size + done)
        self._size, self._open_line = self._size + len(lines), open_line

    def _erase_open_line(self) -> None:
        os.ftruncate(self._descriptor, self._size)
        self._open_line = b""

    def _begin_part(self) -> None:
        self._erase_open_line()
        if len(self._starts) == PARTS_KEPT and self._size:
            with suppress(FileNotFoundError):
                os.unlink(jobfiles.log_part(self._name, self._starts.pop(1)))
        start = self._starts[-1] + self._size
        finished, self._descriptor = self._descriptor, self._create(start)
        os.close(finished)
        if self._size:  # Otherwise an empty part had been deleted, and is made again.
            self._starts.append(start)
        self._size = 0

    def _create(self, start: int) -> int:
        return os.open(jobfiles.log_part(self._name, start), os.O_WRONLY | os.O_CREAT, 0o600)
