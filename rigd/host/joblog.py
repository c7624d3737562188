"""Reads a log in the form that rigd/runtime/supervisor/logfile.py writes."""

import os
import re

from rigd.base import text
from rigd.host.jobfolder import JobFolder
from rigd.runtime import jobfiles

READ_BYTES = 2**16


class LogReader:
    def __init__(self, folder: JobFolder, name: str, offset: int) -> None:
        self.offset = offset  # Where the first unread line starts in the whole log.
        self.skipped_bytes = 0  # This much was gone from the log before it could be read.
        self._folder = folder
        self._name = name
        self._part = re.compile(re.escape(name) + r"\.([0-9]{1,18})")

    def read(self) -> tuple[bytes, bytes]:
        """Returns some more finished lines, and if there are none, the line that is still being drawn."""
        starts = self._starts()
        start = max(start for start in starts if start <= self.offset)
        following = min((start for start in starts if start > self.offset), default=None)
        data = self._read_part(start)
        if following and not data:
            left_out, self.offset = following - self.offset, following
            self.skipped_bytes += left_out
            is_bounded = self._name in self._folder.names()  # The limit never takes a log's first part.
            why = "left out here, to bound the log" if is_bounded else "missing here, as its file was deleted"
            return f"[rigd: {text.size(left_out)} of output {why}]\n".encode(), b""
        # Only a file that its user has changed has so long a line.
        endless = following or len(data) > 2 * jobfiles.LONGEST_LINE_BYTES
        lines = data[: data.rfind(b"\n") + 1] or (data if endless else b"")
        self.offset += len(lines)
        return lines, b"" if lines else data

    def skip_to_tail(self, tail_bytes: int) -> None:
        """Goes on to the first line that begins within so many bytes of the end, if it is not there yet."""
        start = max(self._starts())
        if file := self._folder.open_file(jobfiles.log_part(self._name, start)):
            with file:
                wanted = start + file.seek(0, os.SEEK_END) - tail_bytes
            if wanted > self.offset:
                self.offset = wanted - 1
                before = self._read_part(max(each for each in self._starts() if each <= self.offset))
                self.offset += before.find(b"\n") + 1

    def _starts(self) -> list[int]:
        return [0, *(int(found[1]) for found in map(self._part.fullmatch, self._folder.names()) if found)]

    def _read_part(self, start: int) -> bytes:
        if not (file := self._folder.open_file(jobfiles.log_part(self._name, start))):
            return b""
        with file:
            try:
                file.seek(self.offset - start)
                data = file.read(READ_BYTES)
            except OSError:  # The offset is beyond what the file system allows.
                return b""
            if len(data) == READ_BYTES and b"\n" not in data:
                data += file.read(2 * jobfiles.LONGEST_LINE_BYTES)
            return data
