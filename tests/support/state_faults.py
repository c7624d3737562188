"""What can be wrong with a daemon's files when it starts. Each is the real thing, in a real folder."""

import resource
import sqlite3
from pathlib import Path


class StateFault:
    name: str
    stores_nothing = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.met_at_start = False

    def begin(self) -> None:
        """Brings the fault about. Call it while no daemon runs."""
        self.met_at_start = True

    def end(self) -> None:
        raise NotImplementedError


class _SpoiltFile(StateFault):
    file_name: str

    def begin(self) -> None:
        super().begin()
        self._sound = (self.folder / self.file_name).read_bytes()
        (self.folder / self.file_name).write_bytes(b"[powr]\n" + self._sound)

    def end(self) -> None:
        (self.folder / self.file_name).write_bytes(self._sound)


class BadConfig(_SpoiltFile):
    name, file_name = "a bad configuration", "rigd.toml"


class DamagedDatabase(_SpoiltFile):
    name, file_name = "a damaged database", "rigd.db"


class LockedDatabase(StateFault):
    name = "a locked database"

    def begin(self) -> None:
        super().begin()
        self._other = sqlite3.connect(self.folder / "rigd.db")
        self._other.execute("BEGIN IMMEDIATE")

    def end(self) -> None:
        self._other.close()


class FullDisk(StateFault):
    """No file that this process writes can take a byte."""

    name, stores_nothing = "a full disk", True

    def begin(self) -> None:
        super().begin()
        self._limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, self._limits[1]))

    def end(self) -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, self._limits)


STATE_FAULTS = (BadConfig, DamagedDatabase, LockedDatabase, FullDisk)
