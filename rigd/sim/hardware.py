"""The simulated cards and their state, as files in one folder that outlives the daemon.

The NVML worker, the ranks of jobs and other tools all read it, some from a Python without rigd's
dependencies, so this uses the standard library only.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from rigd import jobfiles, procfs
from rigd.costmodel import Wire

FOLDER_VARIABLE = "RIGD_SIM_DIR"

# The speed of an RTX 3090 in mixed-precision training, by limit, both as shares of their value at
# the default limit. Figures from qwertyforce/optimal_power_limit_for_dl.
SPEED_BY_LIMIT = (
    (0.0, 0.0),
    (0.429, 0.220),
    (0.514, 0.446),
    (0.571, 0.590),
    (0.629, 0.728),
    (0.686, 0.819),
    (0.743, 0.874),
    (0.800, 0.921),
    (0.886, 0.963),
    (1.0, 1.0),
    (1.371, 1.046),
)


@dataclass(frozen=True)
class Board:
    """What does not change about a card."""

    index: int
    minor: int
    uuid: str
    bus_id: str
    model: str
    device_id: int
    memory_mib: int
    default_w: float
    min_w: float
    max_w: float
    idle_w: float
    tflops: float
    max_gen: int
    max_width: int
    slot_gen: int
    idle_gen: int
    desktop_mib: int
    unsupported: list[str]
    wires: list[Wire]  # as trained under load; the card's own is the last

    def speed(self, limit_w: float) -> float:
        share = limit_w / self.default_w
        for (low, slow), (high, fast) in pairwise(SPEED_BY_LIMIT):
            if share <= high:
                return slow + (fast - slow) * (share - low) / (high - low)
        return SPEED_BY_LIMIT[-1][1]


@dataclass(frozen=True)
class CardState:
    limit_w: float
    persistence: bool = False
    # lost, unknown (every call gives error 999), hung, denied (writes need root) or deaf (writes do nothing)
    fault: str | None = None


@dataclass(frozen=True)
class Client:
    """A process that has a card open."""

    pid: int
    memory_mib: int


class Hardware:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        description = json.loads((self.folder / "rig.json").read_text())
        self.driver_version: str = description["driver_version"]
        self.missing_functions: list[str] = description["missing_functions"]
        self.boards = [
            Board(**{**board, "wires": [Wire(**wire) for wire in board["wires"]]})
            for board in description["boards"]
        ]
        self._states: dict[int, tuple[tuple[int, int], CardState]] = {}

    @classmethod
    def create(
        cls, folder: Path, driver_version: str, missing_functions: Sequence[str], boards: list[Board]
    ) -> "Hardware":
        """Cards that were here before keep their state."""
        for name, mode in (("", 0o755), ("cards", 0o755), ("clients", 0o1777)):
            (folder / name).mkdir(exist_ok=True)
            (folder / name).chmod(mode)
        description = {
            "driver_version": driver_version,
            "missing_functions": missing_functions,
            "boards": [asdict(board) for board in boards],
        }
        jobfiles.write_json(folder / "rig.json", description)
        return cls(folder)

    def state(self, board: Board) -> CardState:
        path = self._state_file(board)
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return CardState(board.default_w)
        version = status.st_ino, status.st_mtime_ns
        if board.index not in self._states or self._states[board.index][0] != version:
            with open(path) as file:
                self._states[board.index] = version, CardState(**json.load(file))
        return self._states[board.index][1]

    def change(self, board: Board, **changes: Any) -> None:
        jobfiles.write_json(self._state_file(board), asdict(replace(self.state(board), **changes)))

    def _state_file(self, board: Board) -> str:
        return f"{self.folder}/cards/{board.uuid}.json"

    @property
    def driver_mismatched(self) -> bool:
        """As after an upgrade without a reboot: processes that have NVML open go on, and new ones fail."""
        return (self.folder / "mismatch").exists()

    def attach(self, board: Board, pid: int, memory_mib: int) -> None:
        """The process counts as working on the card until it exits."""
        if process := procfs.read(pid):
            (self.folder / "clients" / f"{board.index}_{pid}_{process.start_ticks}_{memory_mib}").touch()

    def clients(self, board: Board) -> list[Client]:
        found = []
        folder, prefix = f"{self.folder}/clients", f"{board.index}_"
        for name in os.listdir(folder):
            if not name.startswith(prefix):
                continue
            _, pid, start_ticks, memory_mib = map(int, name.split("_"))
            process = procfs.read(pid)
            if process and process.start_ticks == start_ticks:
                found.append(Client(pid, memory_mib))
            else:
                with suppress(OSError):  # another reader was faster, or it is another user's
                    os.unlink(f"{folder}/{name}")
        return found
