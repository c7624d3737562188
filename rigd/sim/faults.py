"""Puts faults into a simulated rig, where real ones would show: in NVML, sysfs and the kernel log."""

import math
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from rigd.base import text
from rigd.errors import BadInput
from rigd.host import hostfacts
from rigd.model import faultnames
from rigd.model.health import HostFacts
from rigd.model.readings import MAX_CARDS
from rigd.model.values import LinkSpec
from rigd.sim import build, moves, sysfs
from rigd.sim.hardware import REBOOT_ACTION, Board, CardState, Hardware, HostState
from rigd.sim.rigfile import MODELS, Rig

TICK_S = 0.2
LOG_LIMIT_BYTES = 2**26
_BUS_ERROR = "pcieport {}: PCIe Bus Error: severity={}, type=Data Link Layer, (Receiver ID)"
_FIRMWARE = (
    "event severity: corrected",
    " Error 0, type: corrected",
    "  section_type: PCIe error",
    "  device_id: {}",
)
_IOMMU = {
    "amd": "nvidia {}: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x000a address=0xb0139070 flags=0x0020]",
    "intel": "DMAR: [DMA Write NO_PASID] Request device [{}] fault addr 0xb0139000 [fault reason 0x05]",
}
IOMMU_FAULTS = 300
_SETTINGS = ("limit_w", "persistence", "clock_mhz", "fan_percent")


def _number(name: str, value: str) -> float:
    with suppress(ValueError):
        if 0 < float(value) <= 100_000:
            return float(value)
    raise BadInput(f"{name} takes a number above 0, not {value!r}.", "See `rigctl sim --help`.")


class Injector:
    def __init__(self, rig: Rig, folder: Path) -> None:
        self._rig = rig
        self._hardware = Hardware(folder)
        self._root = folder / "sys"
        self._changed = threading.Event()
        self._closed = False
        for board in self._hardware.boards:
            self._show(board)
        self._thread = threading.Thread(target=self._emit_errors, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        self._thread.join()

    def host_facts(self) -> HostFacts:
        shm_bytes = self._hardware.host.shm_mib * 2**20
        return replace(
            hostfacts.read(self._hardware.folder), shm_total_bytes=shm_bytes, shm_free_bytes=shm_bytes
        )

    def inject_rig_files_faults(self) -> None:
        rig = self._rig
        for bus_ids, faults in (([], rig.faults), *(([card.bus_id], card.faults) for card in rig.cards)):
            for name, _, value in (fault.partition(" ") for fault in faults):
                self.inject(name, bus_ids, value or None)

    def inject(self, name: str, bus_ids: Sequence[str], value: str | None) -> list[str]:
        boards = [board for board in self._hardware.boards if board.bus_id in bus_ids]
        if bus_ids and not boards:
            raise BadInput(f"{bus_ids[0]} is not one of the simulated driver's cards.", "Choose another.")
        if name in faultnames.MOVES:
            return [self._move(name, boards, value)]
        if name == "clear":
            self._clear(boards)
        else:
            value = faultnames.check(name, bool(bus_ids), value)
            for board in boards:
                self._card_fault(board, name, value)
            if not boards:
                self._host_fault(name, value)
        for board in boards or self._hardware.boards:
            self._show(board)
        self._changed.set()
        what = "cleared" if name == "clear" else f"{name} {value}".strip()
        return [f"{board.bus_id}: {what}" for board in boards] or [f"this rig: {what}"]

    def _move(self, name: str, boards: Sequence[Board], model: str | None) -> str:
        folder, count = self._hardware.folder, faultnames.MOVES[name][1]
        if len(boards) != count or (model and name != "add"):
            raise BadInput(f"{name} takes {text.counted(count, 'card')}.", "See `rigctl sim --help`.")
        if name != "add":
            moves.append(folder, moves.Move(name, tuple(board.uuid for board in boards)))
            return f"{name} takes a reboot, which the next start of rigd will be"
        model = model or self._rig.cards[0].model
        if model not in MODELS:
            raise BadInput(f"no model is called {model!r}.", f"Choose from {', '.join(MODELS)}.")
        if len(moves.apply(self._rig, moves.read(folder)).cards) == MAX_CARDS:
            raise BadInput(f"the rig has {MAX_CARDS} cards, which is the most.", "Start a smaller one.")
        build.plug_in(self._rig, folder, moves.Move(name, (f"GPU-{uuid.uuid4()}",), model))
        self._hardware = Hardware(folder)
        return f"{self._hardware.boards[-1].bus_id}: a new {model}"

    def _card_fault(self, board: Board, name: str, value: str) -> None:
        hardware, change = self._hardware, self._hardware.change
        match name:
            case "lost" | "unknown" | "hung" | "denied" | "deaf":
                change(board, fault=name)
            case "missing" | "bar" | "hidden" | "open-module" | "legacy":
                change(board, absent=name)
                hardware.log_start_failure(board)
            case "vfio":
                change(board, unbinding=True)
                self._finish_unbinding(board)
            case "emulated" | "tunnel":
                change(board, port_kind=name)
            case "bad-slot":
                hardware.change_host(bad_ports=[*hardware.host.bad_ports, board.port])
            case "sensor":
                change(board, sensor_w=_number(name, value), slowdown_reasons=0x20)
            case "desktop":
                change(board, desktop_mib=round(_number(name, value)))
            case "reset":
                hardware.ask_for_recovery(board, 1)
            case "iommu":
                if value not in _IOMMU:
                    raise BadInput(f"iommu takes amd or intel, not {value!r}.", "No fault was injected.")
                hardware.log(*[_IOMMU[value].format(board.bus_id)] * IOMMU_FAULTS)
            case "dpc":
                hardware.log(f"pcieport {board.port}: DPC: containment event, status:0x1f01 source:0x0000")
            case "link":
                try:
                    link = LinkSpec.parse(value)
                except ValueError as error:
                    raise BadInput(f"{error}.", "No fault was injected.") from None
                change(board, link=[link.gen, link.width])
            case "slow":
                change(board, copy_gb_per_s=_number(name, value))
            case "corrupt" | "fragile" | "garbled" | "stuck" | "counter" | "mobile":
                change(board, **{name: True})
            case "aer" | "aer-log":
                change(board, **{f"{name.replace('-', '_')}_per_s": _number(name, value)})
            case "aer-fatal" | "given-up":
                sysfs.add_errors(self._root, board.port, "fatal", 1)
                hardware.log(_BUS_ERROR.format(board.port, "Uncorrectable (Fatal)"))
                if name == "given-up":
                    hardware.log(f"pcieport {board.port}: AER: device recovery failed")
            case "replays":
                change(board, replays_per_s=_number(name, value), replays_since_unix_s=time.time())
            case "xid":
                hardware.raise_xid(board, math.ceil(_number(name, value)))
            case "thermal" | "brake":
                change(board, slowdown_reasons=0x48 if name == "thermal" else 0x88)
            case "hot":
                change(board, extra_heat_c=round(_number(name, value)), slowdown_reasons=0x20)
            case "dust":
                change(board, dust_c=round(_number(name, value)))
            case "restless":
                change(board, restless_w=_number(name, value))
            case "fan":
                change(board, fan_stalls_below_percent=_number(name, value))
            case "drift":
                change(board, limit_w=min(max(_number(name, value), board.min_w), board.max_w))

    def _host_fault(self, name: str, value: str) -> None:
        hardware = self._hardware
        match name:
            case "mismatch":
                (hardware.folder / "mismatch").touch()
                hardware.log(
                    f"NVRM: API mismatch: the client has another version than {hardware.driver_version}"
                )
            case "reboot":
                hardware.raise_xid(hardware.boards[0], 31)
                hardware.log(
                    "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, "
                    "requiring os reboot to recover."
                )
                for board in hardware.boards:
                    hardware.ask_for_recovery(board, REBOOT_ACTION)
            case "cuda-dead":
                hardware.change_host(is_cuda_dead=True)
            case "stall":
                (hardware.folder / "stall").touch()
            case "shm":
                hardware.change_host(shm_mib=round(_number(name, value)))
            case "remove-ipc":
                (hardware.folder / "run/systemd/seats").mkdir(parents=True, exist_ok=True)
            case "container":
                (hardware.folder / "run").mkdir(exist_ok=True)
                (hardware.folder / "run/.containerenv").touch()
            case "flood":
                hardware.change_host(flood_per_s=_number(name, value))
            case _:
                hardware.change_host(nccl=name.removeprefix("nccl-"))

    def _clear(self, boards: Sequence[Board]) -> None:
        hardware = self._hardware
        for board in boards or hardware.boards:
            state = hardware.state(board)
            hardware.change(board, **vars(CardState(**{key: getattr(state, key) for key in _SETTINGS})))
        hardware.change_host(bad_ports=sorted({*hardware.host.bad_ports} - {board.port for board in boards}))
        if not boards:
            hardware.change_host(**vars(HostState()))
            for name in ("mismatch", "stall"):
                (hardware.folder / name).unlink(missing_ok=True)
            shutil.rmtree(hardware.folder / "run", ignore_errors=True)

    def _finish_unbinding(self, board: Board) -> None:
        if not self._hardware.is_open(board):
            self._hardware.change(board, unbinding=False, absent="vfio")
            self._hardware.reset(board)
            self._show(board)

    def _show(self, board: Board) -> None:
        state = self._hardware.state(board)
        if state.in_bad_slot != (board.port in self._hardware.host.bad_ports):
            self._hardware.change(board, in_bad_slot=not state.in_bad_slot)
        drivers = {
            None: None if state.unbinding else "nvidia",
            "open-module": "nvidia",
            "hidden": "nvidia",
            "vfio": "vfio-pci",
        }
        driver = drivers.get(state.absent)
        sysfs.set_port(Path(board.folder), state.port_kind, (board.slot_gen, board.slot_width))
        sysfs.set_presence(self._root, Path(board.folder), state.absent != "missing", driver)
        sysfs.set_link(Path(board.folder), width=self._hardware.wires(board)[-1].width)

    def _emit_errors(self) -> None:
        """Produces the errors and log lines of the faults that are rates, until it is closed."""
        owed: dict[tuple[str, str], float] = {}
        while not self._closed:
            self._changed.clear()
            hardware = Hardware(self._hardware.folder)
            sources = self._sources(hardware)
            for key, (per_s, emit) in sources.items():
                owed[key] = owed.get(key, 0) + per_s * TICK_S
                if count := int(owed[key]):
                    owed[key] -= count
                    emit(count)
            if (hardware.folder / "kmsg").stat().st_size > LOG_LIMIT_BYTES:
                hardware.start_log()
            self._changed.wait(TICK_S if sources else None)

    def _sources(self, hardware: Hardware) -> dict[tuple[str, str], tuple[float, Callable[[int], None]]]:
        def counted(port: str) -> Callable[[int], None]:
            def emit(count: int) -> None:
                sysfs.add_errors(self._root, port, "correctable", count)
                hardware.log(*[_BUS_ERROR.format(port, "Correctable")] * count)

            return emit

        def unbound(board: Board) -> Callable[[int], None]:
            return lambda _: self._finish_unbinding(board)

        def logged(*lines: str) -> Callable[[int], None]:
            return lambda count: hardware.log(*lines * count)

        sources = {
            ("", "flood"): (hardware.host.flood_per_s, logged("NVRM: the driver has nothing to say, again"))
        }
        for board in hardware.boards:
            state = hardware.state(board)
            report = (f"{{1}}[Hardware Error]: {line.format(board.port)}" for line in _FIRMWARE)
            if state.unbinding:
                sources[board.bus_id, "vfio"] = 1 / TICK_S, unbound(board)
            sources[board.bus_id, "aer"] = state.aer_per_s, counted(board.port)
            sources[board.bus_id, "aer-log"] = state.aer_log_per_s, logged(*report)
        return {key: source for key, source in sources.items() if source[0]}
