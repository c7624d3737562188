"""The simulated cards and their state, as files in one folder that outlives the daemon.

The NVML worker, the ranks of jobs and other tools all read it, some from a Python without rigd's
dependencies, so this uses the standard library only.
"""

import fcntl
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rigd.base import procfs
from rigd.costmodel.steptime import Wire
from rigd.runtime import jobfiles
from rigd.sim import curves

FOLDER_VARIABLE = "RIGD_SIM_DIR"

BUSY_CLOCK_MHZ = 1900  # The clock of a busy card at its default limit.
BUSY_PERCENT = 97
RESTING_CLOCK_MHZ = 210
TUNNEL_GB_PER_S = 3
REBOOT_ACTION = 2
_ACTIONS = {1: "GPU Reset Required", REBOOT_ACTION: "Node Reboot Required"}


def replace_file(path: Path, content: str) -> None:
    """Replaces a file in one step, or in place if the disk is full, since real cards work then too."""
    draft = path.with_name(f".draft.{threading.get_native_id()}")
    try:
        draft.write_text(content)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        with open(path, "r+") as file:
            file.write(content.ljust(path.stat().st_size))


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
    max_clock_mhz: int
    curve: str
    noise: float
    slot_gen: int
    idle_gen: int
    desktop_mib: int
    unsupported: list[str]
    wires: list[Wire]  # The links as trained under load. The card's own is the last.
    folder: str  # The card's folder in sysfs.
    port: str
    nvlink: str | None
    slot_width: int = 16

    def speed(self, state: "CardState") -> float:
        """Returns the card's speed as a share of its speed at the default limit."""
        if state.is_stuck:
            return RESTING_CLOCK_MHZ / BUSY_CLOCK_MHZ
        by_limit = curves.speed(self.curve, state.limit_w / self.default_w) / (
            2 if state.slowdown_reasons else 1
        )
        return min(by_limit, state.clock_mhz / BUSY_CLOCK_MHZ) if state.clock_mhz else by_limit

    def draw_w(self, state: "CardState", busy: bool) -> float:
        if not busy:
            return state.restless_w or self.idle_w * (2 if state.clock_mhz else 1)
        draw_w = self.idle_w * 2 if state.is_stuck else state.limit_w * 0.985
        if state.clock_mhz:  # This shape is plausible, and was not measured.
            draw_w = min(draw_w, self.default_w * (0.2 + 0.8 * (state.clock_mhz / BUSY_CLOCK_MHZ) ** 3))
        return draw_w


@dataclass(frozen=True)
class CardState:
    limit_w: float
    persistence: bool = False
    clock_mhz: int | None = None  # The locked clock, if there is one.
    fan_percent: int | None = None  # The fans' speed, if it was set by hand.
    # The rest are faults, which rigd/model/faultnames.py describes.
    extra_heat_c: int = 0
    dust_c: int = 0
    restless_w: float | None = None
    fan_stalls_below_percent: float = 0
    # lost, unknown (every call gives error 999), hung, denied (writes need root) or deaf (writes do nothing)
    fault: str | None = None
    absent: str | None = None  # missing, bar, hidden, open-module, legacy or vfio
    link: list[int] | None = None
    copy_gb_per_s: float | None = None
    corrupt: bool = False
    fragile: bool = False
    aer_per_s: float = 0
    aer_log_per_s: float = 0
    replays_per_s: float = 0
    replays_since_unix_s: float = 0
    slowdown_reasons: int = 0
    in_bad_slot: bool = False
    unbinding: bool = False  # The driver is giving it up, and waits until no process has it open.
    port_kind: str | None = None  # emulated or tunnel
    garbled: bool = False
    stuck: bool = False
    sensor_w: float | None = None
    counter: bool = False
    mobile: bool = False
    desktop_mib: int = 0
    recovery_action: int = 0

    @property
    def is_stuck(self) -> bool:
        return self.stuck or self.sensor_w is not None

    @property
    def falls_under_load(self) -> bool:
        return self.fragile or self.in_bad_slot


@dataclass(frozen=True)
class HostState:
    shm_mib: int = 32768
    nccl: str | None = None  # hang, cumem or broken
    is_cuda_dead: bool = False
    flood_per_s: float = 0
    bad_ports: Sequence[str] = ()


@dataclass(frozen=True)
class Client:
    """A process that has a card open."""

    pid: int
    memory_mib: int
    load_percent: int


class Hardware:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        description = json.loads((self.folder / "rig.json").read_text())
        self.driver_version: str = description["driver_version"]
        self.missing_functions: list[str] = description["missing_functions"]
        self.p2p: bool = description["p2p"]
        self.boards = [
            Board(**{**board, "wires": [Wire(**wire) for wire in board["wires"]]})
            for board in description["boards"]
        ]
        self._files: dict[str, tuple[tuple[int, int], object]] = {}

    @classmethod
    def create(
        cls,
        folder: Path,
        driver_version: str,
        missing_functions: Sequence[str],
        p2p: bool,
        boards: list[Board],
    ) -> "Hardware":
        """Writes a rig's files. Cards that were here before keep their state."""
        for name, mode in (("", 0o755), ("cards", 0o755), ("clients", 0o1777)):
            (folder / name).mkdir(exist_ok=True)
            (folder / name).chmod(mode)
        description = {
            "driver_version": driver_version,
            "missing_functions": missing_functions,
            "p2p": p2p,
            "boards": [asdict(board) for board in boards],
        }
        replace_file(folder / "rig.json", json.dumps(description))
        hardware = cls(folder)
        for board in boards:
            hardware.change(board)
        for name in ("lock", "opened"):
            with suppress(FileExistsError):
                (folder / name).touch(exist_ok=False)
        if not (folder / "boot").exists():
            hardware.power_cycle()
        return hardware

    @property
    def boot_id(self) -> str:
        return (self.folder / "boot").read_text()

    @property
    def moves_booted(self) -> int:
        """Returns how many of the rig's moves had been made when its daemon last started."""
        path = self.folder / "moves-booted"
        return int(path.read_text()) if path.exists() else 0

    @moves_booted.setter
    def moves_booted(self, count: int) -> None:
        replace_file(self.folder / "moves-booted", str(count))

    def power_cycle(self) -> None:
        """Reboots the rig. Lost and hung cards come back, and faults of cables stay."""
        self.reload_driver()
        replace_file(self.folder / "boot", str(uuid.uuid4()))
        for name in ("mismatch", "stall"):
            (self.folder / name).unlink(missing_ok=True)
        self.start_log()
        if self.host.nccl == "broken":
            self.change_host(nccl=None)
        if self.host.is_cuda_dead:
            self.change_host(is_cuda_dead=False)
        for board in self.boards:
            if self.state(board).fault in ("lost", "unknown", "hung"):
                self.change(board, fault=None)
            self.change(board, recovery_action=0)
            self.log_start_failure(board)

    def reload_driver(self) -> None:
        """Resets the cards' settings and energy counters, as a reload of the driver does."""
        for board in self.boards:
            Path(f"{self.folder}/cards/{board.uuid}.energy.json").unlink(missing_ok=True)
            self.reset(board)

    def reset(self, board: Board) -> None:
        self.change(board, limit_w=board.default_w, persistence=False, clock_mhz=None, fan_percent=None)

    def start_log(self) -> None:
        (self.folder / "kmsg").write_text(f"[    0.000000] Linux, simulated, log {uuid.uuid4()}\n")
        (self.folder / "xids").write_text("")

    def log(self, *messages: str) -> None:
        with open(self.folder / "kmsg", "a") as file:
            file.write("".join(f"[{time.monotonic():12.6f}] {message}\n" for message in messages))

    def log_start_failure(self, board: Board) -> None:
        absent = self.state(board).absent
        if absent == "open-module":
            self.log(
                f"NVRM: The NVIDIA GPU {board.bus_id} (PCI ID: 10de:{board.device_id:04x})\n"
                "NVRM: installed in this system is not supported by open\n"
                "NVRM: nvidia.ko because it does not include the required GPU\n"
                "NVRM: System Processor (GSP).",
                f"NVRM: GPU {board.bus_id}: RmInitAdapter failed! (0x62:0x56:1993)",
            )
        elif absent == "legacy":
            self.log(
                f"NVRM: The {board.model} GPU installed in this system is\n"
                "NVRM:  supported through the NVIDIA 470.xx Legacy drivers."
            )
        elif absent == "bar":
            self.log(
                f"pci {board.bus_id}: BAR 1 [mem size 0x800000000 64bit pref]: can't assign; no space",
                f"NVRM: BAR1 is 0M @ 0x0 (PCI:{board.bus_id})",
            )

    def ask_for_recovery(self, board: Board, action: int) -> None:
        self.change(board, recovery_action=action)
        self.raise_xid(
            board, 154, f"GPU recovery action changed from 0x0 (None) to {action:#x} ({_ACTIONS[action]})"
        )

    def raise_xid(self, board: Board, code: int, words: str = "a simulated error") -> None:
        words = "GPU has fallen off the bus." if code == 79 else words
        self.log(f"NVRM: Xid (PCI:{board.bus_id[:-2]}): {code}, pid='<unknown>', name=<unknown>, {words}")
        with open(self.folder / "xids", "a") as file:
            file.write(f"{board.index} {code}\n")
        if code == 79:
            self.change(board, fault="lost")

    @contextmanager
    def driver_lock(self, exclusive: bool) -> Iterator[None]:
        """Holds the driver's one lock, which readings share and a listing of processes takes alone."""
        with open(self.folder / "lock", "rb", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            while (self.folder / "stall").exists():
                time.sleep(0.1)
            yield

    def open_cards(self) -> None:
        """Keeps every card open until this process ends, as NVML does."""
        fcntl.flock(os.open(self.folder / "opened", os.O_RDONLY), fcntl.LOCK_SH)

    def is_open(self, board: Board) -> bool:
        with open(self.folder / "opened", "rb", 0) as file, suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return bool(self.clients(board))
        return True

    @property
    def host(self) -> HostState:
        try:
            return HostState(**json.loads((self.folder / "host.json").read_text()))
        except FileNotFoundError:
            return HostState()

    def change_host(self, **changes: Any) -> None:
        jobfiles.write_json(self.folder / "host.json", asdict(replace(self.host, **changes)))

    def wires(self, board: Board) -> list[Wire]:
        """Returns a card's links with its faults applied."""
        state, (*above, own) = self.state(board), board.wires
        if state.link and own.gen and own.width:
            own = Wire(own.bus_id, min(own.gen, state.link[0]), min(own.width, state.link[1]))
        tunnel_gb_per_s = TUNNEL_GB_PER_S if state.port_kind == "tunnel" else None
        return [
            *above,
            replace(own, measured_gb_per_s=state.copy_gb_per_s or tunnel_gb_per_s or own.measured_gb_per_s),
        ]

    def state(self, board: Board) -> CardState:
        try:
            state: CardState = self._read(self._state_file(board), lambda fields: CardState(**fields))
        except FileNotFoundError:
            return CardState(board.default_w)
        return state

    def _read(self, path: str, build: Callable[[Any], object]) -> Any:
        """Returns what `build` makes of a JSON file, and reads that again only once it has changed."""
        status = os.stat(path)
        version = status.st_ino, status.st_mtime_ns
        if path not in self._files or self._files[path][0] != version:
            with open(path) as file:
                self._files[path] = version, build(json.load(file))
        return self._files[path][1]

    def change(self, board: Board, **changes: Any) -> None:
        state, sound = asdict(replace(self.state(board), **changes)), asdict(CardState(0))
        # A job that has outlasted an upgrade reads this too, and does not know the newer faults.
        own = {key: value for key, value in state.items() if value != sound[key]}
        replace_file(Path(self._state_file(board)), json.dumps(own))

    def record(self, name: str, board: Board, value: float) -> None:
        """Appends to the file `writes` or `listings`, if a test has created that to see those calls."""
        with (
            suppress(FileNotFoundError),
            open(os.open(self.folder / name, os.O_WRONLY | os.O_APPEND), "w") as file,
        ):
            file.write(f"{board.index} {value}\n")

    def energy_j(self, board: Board, draw_w: float) -> float:
        """Returns the card's energy counter.

        Nothing runs between readings, so each draw counts until a reading finds another.
        """
        path, now = f"{self.folder}/cards/{board.uuid}.energy.json", time.time()
        try:
            energy_j, since_unix_s, earlier_w = self._read(path, tuple)
        except FileNotFoundError:
            energy_j, since_unix_s, earlier_w = 1.0, now, 0.0
        energy_j += earlier_w * (now - since_unix_s)
        if draw_w != earlier_w:
            with suppress(OSError):  # another user's tool may only read
                jobfiles.write_json(path, [energy_j, now, draw_w])
        return float(energy_j)

    def _state_file(self, board: Board) -> str:
        return f"{self.folder}/cards/{board.uuid}.json"

    @property
    def driver_mismatched(self) -> bool:
        """Returns True as after an upgrade without a reboot: NVML fails in new processes only."""
        return (self.folder / "mismatch").exists()

    def attach(self, board: Board, pid: int, memory_mib: int, load_percent: int = BUSY_PERCENT) -> None:
        """Counts a process as working on the card until it exits."""
        if process := procfs.read(pid):
            stem = f"{board.index}_{pid}_{process.start_ticks}_{memory_mib}"
            path = self.folder / "clients" / f"{stem}_{load_percent}"
            if earlier := next(path.parent.glob(f"{stem}_*"), None):
                earlier.rename(path)
            else:
                path.touch()

    def clients(self, board: Board) -> list[Client]:
        found = []
        folder, prefix = f"{self.folder}/clients", f"{board.index}_"
        for name in os.listdir(folder):
            if not name.startswith(prefix):
                continue
            _, pid, start_ticks, memory_mib, load_percent = map(int, name.split("_"))
            process = procfs.read(pid)
            if process and process.start_ticks == start_ticks:
                found.append(Client(pid, memory_mib, load_percent))
            else:
                with suppress(OSError):  # another reader was faster, or it is another user's
                    os.unlink(f"{folder}/{name}")
        return found
