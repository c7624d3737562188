"""Notices that files have changed, and that whoever changed them has finished."""

from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    inode: int
    size_bytes: int
    changed_ns: int


def stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_ctime_ns)


class FileWatch:
    def __init__(self, *paths: Path) -> None:
        self._paths = paths
        self.mark_read()

    def mark_read(self) -> None:
        self._read = self._latest = list(map(stamp, self._paths))

    @property
    def has_changed(self) -> bool:
        """Returns True if the last poll found other files than were read."""
        return self._latest != self._read

    def poll(self) -> bool:
        """Returns True if nothing has changed since the last poll. A half-saved file must not be read."""
        before, self._latest = self._latest, list(map(stamp, self._paths))
        return before == self._latest
