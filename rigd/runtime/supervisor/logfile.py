"""A log of bounded size that keeps its start and its end.

It is written in parts that end with a line. The first and the latest three are kept. What follows the last
newline is the line still being drawn, and is replaced in place.
"""

import os
from contextlib import suppress

from rigd.base import text
from rigd.runtime import jobfiles

PARTS_KEPT = 4


class LogFile:
    def __init__(self, name: str, limit_bytes: int) -> None:
        self._name = name
        self._part_bytes = limit_bytes // PARTS_KEPT
        self._starts = [0]
        self._descriptor = self._create(0)
        self._size = 0  # The bytes of this part's finished lines.
        self._open_line = b""
        self._lost_bytes = 0

    def write(self, lines: bytes, open_line: bytes) -> None:
        if not lines and open_line == self._open_line:
            return
        try:
            if self._size + len(lines) > self._part_bytes and self._size:
                self._begin_part()
            self._replace_open_line(self._loss_notice() + lines, open_line)
            self._lost_bytes = 0
        except OSError:  # a full disk costs lines of log, not a week of training
            self._lost_bytes += len(lines)
            with suppress(OSError):
                self._erase_open_line()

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
        if len(self._starts) == PARTS_KEPT:
            with suppress(FileNotFoundError):
                os.unlink(jobfiles.log_part(self._name, self._starts.pop(1)))
        start = self._starts[-1] + self._size
        finished, self._descriptor = self._descriptor, self._create(start)
        os.close(finished)
        self._starts.append(start)
        self._size = 0

    def _create(self, start: int) -> int:
        return os.open(jobfiles.log_part(self._name, start), os.O_WRONLY | os.O_CREAT, 0o600)
