"""Stands in for libnvidia-ml.so.1, and receives the binding's own ctypes calls.

A function that is not here is not found, as with an old driver.
"""

import ctypes
import random
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml

from rigd.model.values import parse_bus_id
from rigd.sim import sysfs
from rigd.sim.hardware import BUSY_CLOCK_MHZ, BUSY_PERCENT, RESTING_CLOCK_MHZ, Board, Client, Hardware

MIB = 2**20
RESERVED_MIB = 354
SAME_READING_S = 0.02
LISTING_S = 0.0045
DESKTOP_PID = 2**22  # No real process has it.
RECOVERY_ACTION_FIELD = 230
HARDWARE_THERMAL_SLOWDOWN = 0x40
RPM_PER_PERCENT = 30
_PRESENT_LIMIT = ("PowerManagementLimit", "EnforcedPowerLimit")
OK = pynvml.NVML_SUCCESS
_FAULT_CODES = {"lost": pynvml.NVML_ERROR_GPU_IS_LOST, "unknown": pynvml.NVML_ERROR_UNKNOWN}


class Card:
    """One card at one moment."""

    def __init__(self, hardware: Hardware, board: Board, index: int) -> None:
        self.index = index
        self.hardware = hardware
        self.board = board
        self.state = hardware.state(board)
        self.clients: list[Client] = hardware.clients(board)
        self.seen_at = time.monotonic()

    @property
    def load_percent(self) -> int:
        return max((client.load_percent for client in self.clients), default=0)

    @property
    def power_w(self) -> float:
        draw_w = self.board.draw_w(self.state, busy=False)
        if load := self.load_percent:
            draw_w += (self.board.draw_w(self.state, busy=True) - draw_w) * min(1, load / BUSY_PERCENT)
        if self.board.noise:  # The noise is new each second, and the same for every reader.
            draw_w *= random.Random(int(time.time()) * 64 + self.board.index).gauss(1, self.board.noise)
        return round(draw_w)

    @property
    def read_w(self) -> float:
        return self.state.sensor_w or self.power_w

    @property
    def desktop_mib(self) -> int:
        return self.state.desktop_mib or self.board.desktop_mib

    @property
    def is_awake(self) -> bool:
        return bool(self.clients) and not self.state.stuck

    @property
    def temperature_c(self) -> int:
        # The card's own control cools as a fan at 70% does. This shape is plausible, and was not measured.
        cooling = (50 + (self.state.fan_percent or 70)) / 120
        by_draw_c = round(26 + self.power_w * 45 / self.board.default_w / cooling)
        return by_draw_c + self.board.index % 4 + self.state.extra_heat_c + self.state.dust_c

    @property
    def fan_percent(self) -> int:
        if self.state.slowdown_reasons & HARDWARE_THERMAL_SLOWDOWN:
            return self.state.fan_percent or 100
        return self.state.fan_percent or (self.temperature_c if self.clients else 0)

    @property
    def link_gen(self) -> int:
        trained = self.hardware.wires(self.board)[-1].gen or 1
        return trained if self.is_awake else min(trained, self.board.idle_gen)

    @property
    def used_bytes(self) -> int:
        return (2 + self.desktop_mib + sum(client.memory_mib for client in self.clients)) * MIB


# Functions that fill in numbers: the sensor that a rig file can take away, and the values.
_NUMBERS: dict[str, tuple[str, Callable[[Card], float | tuple[float, ...]]]] = {
    "GetIndex": ("", lambda card: card.index),
    "GetMinorNumber": ("", lambda card: card.board.minor),
    "GetPersistenceMode": ("", lambda card: card.state.persistence),
    "GetPowerUsage": ("power", lambda card: card.read_w * 1000),
    "GetTotalEnergyConsumption": (
        "energy",
        lambda card: (
            card.hardware.energy_j(card.board, card.read_w / (2 if card.state.counter else 1)) * 1000
        ),
    ),
    "GetPowerManagementLimit": ("limit", lambda card: card.state.limit_w * 1000),
    "GetEnforcedPowerLimit": ("limit", lambda card: card.state.limit_w * 1000),
    "GetPowerManagementDefaultLimit": ("limit", lambda card: card.board.default_w * 1000),
    "GetPowerManagementLimitConstraints": (
        "limit",
        lambda card: (card.board.min_w * 1000, card.board.max_w * 1000),
    ),
    "GetTemperature": ("temperature", lambda card: card.temperature_c),
    "GetFanSpeed": ("fan", lambda card: card.fan_percent),
    "GetPerformanceState": ("", lambda card: 2 if card.is_awake else 0 if card.state.restless_w else 8),
    "GetClockInfo": (
        "",
        lambda card: BUSY_CLOCK_MHZ * card.board.speed(card.state) if card.clients else RESTING_CLOCK_MHZ,
    ),
    "GetMaxClockInfo": ("", lambda card: card.board.max_clock_mhz),
    "GetEncoderUtilization": ("utilization", lambda card: (0, 200_000)),
    "GetDecoderUtilization": ("utilization", lambda card: (0, 200_000)),
    "GetCurrPcieLinkGeneration": ("", lambda card: card.link_gen),
    "GetCurrPcieLinkWidth": ("", lambda card: card.hardware.wires(card.board)[-1].width or 0),
    "GetPcieReplayCounter": (
        "",
        lambda card: card.state.replays_per_s * (time.time() - card.state.replays_since_unix_s),
    ),
    # A capped card reports its cap as a reason, even at rest.
    "GetCurrentClocksEventReasons": ("", lambda card: card.state.slowdown_reasons | 0x4 | (not card.clients)),
    "GetMinMaxFanSpeed": ("fan", lambda card: (30, 100)),
    "GetNumFans": ("fan", lambda card: 2),
    "GetGpuMaxPcieLinkGeneration": ("", lambda card: card.board.max_gen),
    "GetMaxPcieLinkGeneration": (
        "",
        lambda card: min(
            card.board.max_gen, 4 if card.state.port_kind == "emulated" else card.board.slot_gen
        ),
    ),
    # Real cards also report their own maximum, whatever the slot.
    "GetMaxPcieLinkWidth": ("", lambda card: card.board.max_width),
}


def _fill(pointer: Any, **fields: object) -> None:
    for name, value in fields.items():
        setattr(pointer._obj, name, value)


def _get_uuid(card: Card, buffer: Any, _size: Any) -> None:
    buffer.value = card.board.uuid.encode()


def _get_name(card: Card, buffer: Any, _size: Any) -> None:
    buffer.value = b"\xf8\x95\xa0\x81" if card.state.garbled else card.board.model.encode()


def _get_nvlink_state(card: Card, link: int, active: Any) -> int | None:
    if card.board.nvlink is None or link >= 4:
        return int(pynvml.NVML_ERROR_NOT_SUPPORTED)
    _fill(active, value=1)
    return None


def _get_p2p(card: Card, other: Any, _way: int, status: Any) -> None:
    works = card.hardware.p2p or card.board.nvlink == card.hardware.boards[_board_index(other)].bus_id
    _fill(status, value=pynvml.NVML_P2P_STATUS_OK if works else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED)


def _board_index(handle: Any) -> int:
    """Returns the index in a handle. A handle is a pointer, so it holds the index plus one, never null."""
    return int.from_bytes(handle, sys.byteorder) - 1


def _get_pci(card: Card, info: Any, bus_id: str | None = None) -> None:
    domain, bus, device, function = (
        int(part, 16) for part in (bus_id or card.board.bus_id).replace(".", ":").split(":")
    )
    _fill(info, domain=domain, bus=bus, device=device, pciDeviceId=card.board.device_id << 16 | 0x10DE)
    _fill(info, busId=f"{domain:08X}:{bus:02X}:{device:02X}.{function}")


def _get_memory(card: Card, memory: Any) -> None:
    total, used = card.board.memory_mib * MIB, card.used_bytes + RESERVED_MIB * MIB
    _fill(memory, total=total, used=used, free=max(0, total - used))


def _get_memory_v2(card: Card, memory: Any) -> None:
    _get_memory(card, memory)
    _fill(memory, reserved=RESERVED_MIB * MIB, used=memory._obj.used - RESERVED_MIB * MIB)


def _get_fields(card: Card, _count: Any, fields: Any) -> None:
    for field in fields._obj:
        is_known = field.fieldId == RECOVERY_ACTION_FIELD
        field.nvmlReturn = OK if is_known else pynvml.NVML_ERROR_NOT_SUPPORTED
        field.value.uiVal = card.state.recovery_action if is_known else 0


def _get_graphics_processes(card: Card, count: Any, entries: Any) -> int | None:
    desktop = [Client(DESKTOP_PID, card.desktop_mib, 0)] if card.desktop_mib else []
    return _get_processes(card, count, entries, desktop)


def _get_processes(card: Card, count: Any, entries: Any, clients: list[Client] | None = None) -> int | None:
    with card.hardware.driver_lock(exclusive=True):
        card.hardware.record("listings", card.board, time.monotonic())
        time.sleep(LISTING_S)
    clients, room = card.clients if clients is None else clients, count._obj.value
    _fill(count, value=len(clients))
    if len(clients) > room:
        return int(pynvml.NVML_ERROR_INSUFFICIENT_SIZE)
    for entry, client in zip(entries or (), clients, strict=False):
        entry.pid, entry.usedGpuMemory = client.pid, client.memory_mib * MIB
    return None


def _get_traffic(card: Card, way: Any, kb_per_s: Any) -> None:
    """Fills in a plausible figure, which no job's real traffic stands behind."""
    time.sleep(0.02)
    share = random.Random(f"{int(time.time())} {card.index} {way.value}").uniform(0.1, 0.5)
    link_gb_per_s = card.hardware.wires(card.board)[-1].gb_per_s
    _fill(kb_per_s, value=round(link_gb_per_s * 1e6 * share * card.load_percent / 100))


def _get_fan_rpm(card: Card, info: Any) -> None:
    is_still = info._obj.fan == 1 and card.fan_percent < card.state.fan_stalls_below_percent
    _fill(info, speed=0 if is_still else card.fan_percent * RPM_PER_PERCENT)


def _write(card: Card, **changes: object) -> int | None:
    if card.state.fault == "denied":
        return int(pynvml.NVML_ERROR_NO_PERMISSION)
    if card.state.fault != "deaf":
        card.hardware.change(card.board, **changes)
    return None


def _set_limit(card: Card, limit_mw: Any) -> int | None:
    if not card.board.min_w <= limit_mw.value / 1000 <= card.board.max_w:
        return int(pynvml.NVML_ERROR_INVALID_ARGUMENT)
    error = _write(card, limit_w=limit_mw.value / 1000)
    card.hardware.record("writes", card.board, card.hardware.state(card.board).limit_w)
    return error


def _lock_clocks(card: Card, low_mhz: Any, high_mhz: Any) -> int | None:
    if low_mhz.value > high_mhz.value:
        return int(pynvml.NVML_ERROR_INVALID_ARGUMENT)
    return _write(card, clock_mhz=high_mhz.value)


# The other functions of a card. They return an error code, or None for success.
_CALLS: dict[str, tuple[str, Callable[..., int | None]]] = {
    "GetUUID": ("", _get_uuid),
    "GetName": ("", _get_name),
    "GetPciInfo_v3": ("", _get_pci),
    "GetMemoryInfo": ("", _get_memory),
    "GetMemoryInfo_v2": ("", _get_memory_v2),
    "GetTemperatureV": ("temperature", lambda card, out: _fill(out, temperature=card.temperature_c)),
    "GetUtilizationRates": ("utilization", lambda card, out: _fill(out, gpu=card.load_percent)),
    "GetPcieThroughput": ("traffic", _get_traffic),
    "GetComputeRunningProcesses_v3": ("processes", _get_processes),
    "GetGraphicsRunningProcesses_v3": ("processes", _get_graphics_processes),
    "GetFieldValues": ("", _get_fields),
    "SetPersistenceMode": ("", lambda card, mode: _write(card, persistence=bool(mode.value))),
    "SetPowerManagementLimit": ("limit", _set_limit),
    "GetNvLinkState": ("", _get_nvlink_state),
    "GetNvLinkRemotePciInfo_v2": ("", lambda card, _link, info: _get_pci(card, info, card.board.nvlink)),
    "GetP2PStatus": ("", _get_p2p),
    "RegisterEvents": ("events", lambda card, _types, _events: None),
    "GetFanSpeedRPM": ("fan", _get_fan_rpm),
    "SetFanSpeed_v2": ("fan", lambda card, _fan, percent: _write(card, fan_percent=percent)),
    "SetDefaultFanSpeed_v2": ("fan", lambda card, _fan: _write(card, fan_percent=None)),
    "SetGpuLockedClocks": ("clocks", _lock_clocks),
    "ResetGpuLockedClocks": ("clocks", lambda card: _write(card, clock_mhz=None)),
}


def _number_call(values_of: Callable[[Card], float | tuple[float, ...]]) -> Callable[..., None]:
    def call(card: Card, *arguments: Any) -> None:
        found = values_of(card)
        values = found if isinstance(found, tuple) else (found,)
        for pointer, value in zip(arguments[-len(values) :], values, strict=True):
            pointer._obj.value = round(value)

    return call


_CALLS.update((name, (sensor, _number_call(values_of))) for name, (sensor, values_of) in _NUMBERS.items())


class Library:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._latest: dict[int, Card] = {}
        self._shown_gen: dict[int, int] = {}
        # The list is fixed, so a card that comes later shows only to a new process.
        self._listed = [board for board in hardware.boards if not hardware.state(board).absent]
        self._indices = {board.index: index for index, board in enumerate(self._listed)}
        self._xids_read = (hardware.folder / "xids").stat().st_size

    def nvmlEventSetCreate(self, _events: Any) -> int:
        return int(OK)

    def nvmlEventSetWait_v2(self, _events: Any, event: Any, _timeout_ms: Any) -> int:
        time.sleep(0.5)
        with open(self._hardware.folder / "xids", "rb") as file:
            file.seek(self._xids_read)
            if not (line := file.readline()).endswith(b"\n"):
                return int(pynvml.NVML_ERROR_TIMEOUT)
        self._xids_read += len(line)
        index, code = map(int, line.split())
        _fill(event, device=ctypes.cast(index + 1, pynvml.c_nvmlDevice_t), eventData=code)
        return int(OK)

    def nvmlInitWithFlags(self, _flags: int) -> int:
        if self._hardware.driver_mismatched:
            return int(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
        self._hardware.open_cards()
        return int(OK)

    def nvmlShutdown(self) -> int:
        return int(OK)

    def nvmlSystemGetDriverVersion(self, buffer: Any, _size: Any) -> int:
        buffer.value = self._hardware.driver_version.encode()
        return int(OK)

    def nvmlDeviceGetCount_v2(self, count: Any) -> int:
        _fill(count, value=len(self._listed))
        return int(OK)

    def nvmlDeviceGetHandleByIndex_v2(self, index: Any, handle: Any) -> int:
        return self._open(
            handle, lambda board: self._listed.index(board) == index.value, pynvml.NVML_ERROR_INVALID_ARGUMENT
        )

    def nvmlDeviceGetHandleByUUID(self, uuid: Any, handle: Any) -> int:
        return self._open(
            handle, lambda board: board.uuid == uuid.value.decode(), pynvml.NVML_ERROR_NOT_FOUND
        )

    def nvmlDeviceGetHandleByPciBusId_v2(self, address: Any, handle: Any) -> int:
        bus_id = parse_bus_id(address.value.decode())
        return self._open(handle, lambda board: board.bus_id == bus_id, pynvml.NVML_ERROR_NOT_FOUND)

    def __getattr__(self, name: str) -> Callable[..., int]:
        found = _CALLS.get(name.removeprefix("nvmlDevice"))
        if found is None or name in self._hardware.missing_functions:
            raise AttributeError(name)
        (sensor, call), writes = found, name.startswith(("nvmlDeviceSet", "nvmlDeviceReset"))

        def device_function(handle: Any, *arguments: Any) -> int:
            # The files are read once for all the calls of one reading, which starts with the memory.
            card = self._latest.get(index := _board_index(handle))
            if (
                card is None
                or name == "nvmlDeviceGetMemoryInfo_v2"
                or time.monotonic() - card.seen_at > SAME_READING_S
            ):
                card = self._latest[index] = self._reach(self._hardware.boards[index])
            if writes:
                card = self._reach(card.board)
                self._latest.pop(index, None)
            if card.state.absent == "vfio":
                return int(pynvml.NVML_ERROR_GPU_IS_LOST)
            if card.state.absent:  # It goes with a new start of the driver.
                return int(pynvml.NVML_ERROR_UNINITIALIZED)
            if card.state.falls_under_load and not card.state.fault and card.clients:
                card.hardware.raise_xid(card.board, 79)
                self._latest.pop(index, None)
            if card.state.fault in _FAULT_CODES:
                return int(_FAULT_CODES[card.state.fault])
            if sensor in card.board.unsupported or (card.state.mobile and name.endswith(_PRESENT_LIMIT)):
                return int(pynvml.NVML_ERROR_NOT_SUPPORTED)
            if name == "nvmlDeviceGetCurrPcieLinkGeneration":
                self._show_link(card)
            return call(card, *arguments) or int(OK)

        return device_function

    def _open(self, handle: Any, matches: Callable[[Board], bool], not_found: int) -> int:
        if (board := next(filter(matches, self._listed), None)) is None:
            return not_found
        ctypes.c_void_p.from_buffer(handle._obj).value = board.index + 1
        return int(_FAULT_CODES.get(self._reach(board).state.fault or "", OK))

    def _reach(self, board: Board) -> Card:
        with self._hardware.driver_lock(exclusive=False):
            pass  # A reading is quick, once it has the lock.
        while (card := Card(self._hardware, board, self._indices[board.index])).state.fault == "hung":
            time.sleep(0.1)
        return card

    def _show_link(self, card: Card) -> None:
        """Keeps sysfs in step with the load, as no other process of the simulator is always there."""
        if self._shown_gen.get(card.board.index) != (gen := card.link_gen):
            self._shown_gen[card.board.index] = gen
            with suppress(OSError):  # another user's tool may only read
                sysfs.set_link(Path(card.board.folder), gen)


def install(folder: str) -> None:
    """Puts the simulated rig in place of NVML's library. Call it before nvmlInit()."""
    pynvml.nvmlLib = Library(Hardware(folder))
