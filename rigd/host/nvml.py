"""The calls into NVML. Any of them may hang, so only the worker process imports this."""

import ctypes
import os
import time
from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import pynvml
from msgspec.structs import replace

from rigd.base import text
from rigd.model.readings import (
    MAX_CARDS,
    CardProcess,
    Change,
    Driver,
    EndPersistence,
    Fault,
    Identity,
    Reading,
    Sensors,
    SetFans,
    SetLimit,
)
from rigd.model.values import parse_bus_id

TRAFFIC_EVERY_S = 5
RESTING_TRAFFIC_EVERY_S = 60
RECOVERY_ACTION_EVERY_S = 5
PROCESSES_EVERY_S = MAX_CARDS  # With this, no two cards have their turn in the same second.
_RECOVERY_ACTION_FIELD = 230  # Drivers have it from 565 on, and older bindings lack its name.
_DENIED = "the driver denies permission; run rigd as root"
# The driver wants CAP_SYS_ADMIN in the first user namespace, which a container's root lacks.
_DENIED_TO_ROOT = (
    "the driver denies permission even to root; in a container, change this on the container's host"
)
_FAULTS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: Fault(
        "no_driver", "NVIDIA's driver is not installed (no libnvidia-ml.so.1)"
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: Fault("no_driver", "NVIDIA's driver is not loaded"),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: Fault(
        "mismatch", "NVIDIA's library and the loaded driver differ in version, as after an upgrade; reboot"
    ),
    pynvml.NVML_ERROR_UNINITIALIZED: Fault("driver", "NVML has lost its connection to the driver"),
    pynvml.NVML_ERROR_TIMEOUT: Fault("hung", "NVML's calls for it time out"),
    pynvml.NVML_ERROR_GPU_IS_LOST: Fault("lost", "it has fallen off the bus", "bus"),
    pynvml.NVML_ERROR_RESET_REQUIRED: Fault("lost", "the driver says that it needs a reset", "driver"),
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: Fault("lost", "a power cable is not connected", "power"),
    pynvml.NVML_ERROR_NO_PERMISSION: Fault("denied", _DENIED_TO_ROOT if os.geteuid() == 0 else _DENIED),
    pynvml.NVML_ERROR_NOT_SUPPORTED: Fault("unsupported", "the card does not support that"),
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: Fault("unsupported", "the driver is too old for that"),
}


Traffic = tuple[float | None, float | None]  # GB/s to the card, and from it


class _FanSpeed(ctypes.Structure):
    """nvmlFanSpeedInfo_v1_t, from driver 565 on."""

    _fields_ = (("version", ctypes.c_uint), ("fan", ctypes.c_uint), ("speed", ctypes.c_uint))


def fault_of(error: Any) -> Fault:
    return _FAULTS.get(error.value) or Fault("failed", f"NVML answers with error {error.value} ({error})")


def _optional(call: Callable[..., Any], *args: object) -> Any:
    """Returns a reading, or None if this card or driver lacks it. Trouble with the whole card is raised."""
    try:
        return call(*args)
    except UnicodeDecodeError:  # Some drivers return garbage for a name.
        return None
    except pynvml.NVMLError as error:
        if fault_of(error).kind in ("lost", "driver", "mismatch", "no_driver"):
            raise
        return None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def start() -> Driver:
    pynvml.nvmlInit()
    return Driver(_optional(pynvml.nvmlSystemGetDriverVersion), pynvml.nvmlDeviceGetCount())


class Gpu:
    """One card, by its index in this NVML session. It takes one call at a time."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._handle: Any = None
        self._identity: Identity | None = None
        # GeForce cards have the sensor, but NVML does not show it, and asking each second would cost time.
        self._has_memory_temperature = False
        self._traffic: Traffic = None, None
        self.fans_set_at: float | None = None  # It is None while the card controls its fans itself.
        self._fans_uuid = ""  # It is set by the first request to change the fans.
        self._rests = False
        self._rounds: dict[str, tuple[int, int]] = {}  # The round in which each rare reading was last made.
        self._recovery_action: int | None = None
        self._processes: tuple[CardProcess, ...] | None = None
        self._used_bytes: tuple[int | None, ...] = ()  # The memory in use at the last two readings.

    @property
    def may_have_set_fans(self) -> bool:
        return bool(self._fans_uuid)

    def read(self) -> Reading:
        try:
            if self._identity is None:
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(self._index)
                self._identity = _identity(self._index, self._handle)
                self._has_memory_temperature = _memory_temperature_c(self._handle) is not None
                self._rounds = {}
            sensors = _sensors(self._handle, self._has_memory_temperature, self._traffic)
            if self._has_turn("recovery", RECOVERY_ACTION_EVERY_S):
                self._recovery_action = _field(self._handle, _RECOVERY_ACTION_FIELD)
            self._list_processes_if_due(sensors.memory_used_bytes)
            sensors = replace(sensors, processes=self._processes, recovery_action=self._recovery_action)
            self._rests = sensors.processes == () and not sensors.utilization_percent
            return Reading(self._identity, sensors)
        except pynvml.NVMLError:
            self._identity = None  # a card that comes back may need a new handle
            raise

    def glance(self) -> tuple[float | None, int | None]:
        """Returns the limit and the memory in use. It changes nothing here, so any thread may call it."""
        memory = _memory(self._handle)
        return _limit_w(self._handle), memory.used if memory else None

    def _has_turn(self, reading: str, every_s: int) -> bool:
        """Returns True once in each period, at a moment that differs from card to card."""
        before = self._rounds.get(reading)
        self._rounds[reading] = every_s, int(time.monotonic() + self._index) // every_s
        return self._rounds[reading] != before

    def _list_processes_if_due(self, used_bytes: int | None) -> None:
        """Listing takes the driver's global lock, which holds up every card's work.

        A change of the memory in use counts for two readings, since the list can lag behind it.
        """
        has_changed = any(before != used_bytes for before in self._used_bytes)
        self._used_bytes = (*self._used_bytes[-1:], used_bytes)
        has_turn = self._has_turn("processes", TRAFFIC_EVERY_S if used_bytes is None else PROCESSES_EVERY_S)
        one_has_ended = any(each.name and not psutil.pid_exists(each.pid) for each in self._processes or ())
        if has_changed or has_turn or one_has_ended:
            self._processes = _processes(self._handle)

    def sample_traffic(self) -> None:
        """Samples PCIe traffic for the next reading.

        Each direction takes the driver 20 ms, so the cards take turns.
        """
        every_s = RESTING_TRAFFIC_EVERY_S if self._rests else TRAFFIC_EVERY_S
        if self._identity and self._has_turn("traffic", every_s):
            self._traffic = None, None
            with suppress(pynvml.NVMLError):  # the next reading shows any trouble
                rx_kb_per_s = pynvml.nvmlDeviceGetPcieThroughput(self._handle, pynvml.NVML_PCIE_UTIL_RX_BYTES)
                tx_kb_per_s = pynvml.nvmlDeviceGetPcieThroughput(self._handle, pynvml.NVML_PCIE_UTIL_TX_BYTES)
                self._traffic = rx_kb_per_s / 1e6, tx_kb_per_s / 1e6

    def change(self, uuid: str, change: Change) -> Reading:
        """Makes a change, and returns the card's reading afterwards."""
        before = self.read()
        if before.identity.uuid != uuid:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        if isinstance(change, SetFans):
            self._fans_uuid = uuid
            if change.percent is None:
                self.release_fans()
            else:
                self._set_fans(change.percent)
            return self.read()
        if isinstance(change, EndPersistence):
            pynvml.nvmlDeviceSetPersistenceMode(self._handle, pynvml.NVML_FEATURE_DISABLED)
            return before
        if not before.sensors.persistence:
            # Without it the driver forgets the setting when its last client exits. The change is worth
            # making even where this fails, and the reading shows how it went.
            _optional(pynvml.nvmlDeviceSetPersistenceMode, self._handle, pynvml.NVML_FEATURE_ENABLED)
        if isinstance(change, SetLimit):
            pynvml.nvmlDeviceSetPowerManagementLimit(self._handle, _unsigned(round(change.limit_w * 1000)))
        elif change.clock_mhz is None:
            pynvml.nvmlDeviceResetGpuLockedClocks(self._handle)
        else:
            # The range starts at 0, so that the card may still clock down when it rests or is hot.
            pynvml.nvmlDeviceSetGpuLockedClocks(self._handle, 0, _unsigned(change.clock_mhz))
        return self.read()

    def release_fans(self) -> str:
        """Returns the fans that were set here to automatic control. Returns the card's UUID."""
        _release_fans(self._handle)
        self.fans_set_at = None
        return self._fans_uuid

    def _set_fans(self, percent: int) -> None:
        count, least, most = _fan_count(self._handle), ctypes.c_uint(), ctypes.c_uint()
        _optional(pynvml.nvmlDeviceGetMinMaxFanSpeed, self._handle, ctypes.byref(least), ctypes.byref(most))
        in_range = _unsigned(min(max(percent, least.value), most.value or 100))
        for fan in range(count):
            pynvml.nvmlDeviceSetFanSpeed_v2(self._handle, fan, in_range)
            self.fans_set_at = time.monotonic()


def release_fans_if_among(index: int, uuids: Container[str]) -> str | None:
    """Releases fans that another process has set. Returns the card's UUID if it is one of `uuids`."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    if (uuid := str(pynvml.nvmlDeviceGetUUID(handle))) not in uuids:
        return None
    _release_fans(handle)
    return uuid


def _fan_count(handle: Any) -> int:
    if not (count := pynvml.nvmlDeviceGetNumFans(handle)):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return int(count)


def _release_fans(handle: Any) -> None:
    with ExitStack() as calls:  # Each fan gets its call, even if that of another fails.
        for fan in range(_fan_count(handle)):
            calls.callback(pynvml.nvmlDeviceSetDefaultFanSpeed_v2, handle, fan)


def _unsigned(value: int) -> int:
    if not 0 < value < 2**32:  # the binding would wrap it silently
        raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
    return value


def _identity(index: int, handle: Any) -> Identity:
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    model, address = _optional(pynvml.nvmlDeviceGetName, handle), _optional(getattr, pci, "busId")
    low_mw, high_mw = _optional(pynvml.nvmlDeviceGetPowerManagementLimitConstraints, handle) or (None, None)
    return Identity(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        bus_id=parse_bus_id(address or "") or f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
        model=model if model and model.isprintable() else None,
        minor=_optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        min_limit_w=_watts(low_mw),
        max_limit_w=_watts(high_mw),
        default_limit_w=_watts(_optional(pynvml.nvmlDeviceGetPowerManagementDefaultLimit, handle)),
        max_clock_mhz=_optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
        card_max_gen=_optional(pynvml.nvmlDeviceGetGpuMaxPcieLinkGeneration, handle),
        slot_max_gen=_optional(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        nvlink_peers=_nvlink_peers(handle),
    )


def _nvlink_peers(handle: Any) -> tuple[str, ...]:
    peers = []
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if (active := _optional(pynvml.nvmlDeviceGetNvLinkState, handle, link)) is None:
            break
        if active and (remote := _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)):
            peers.append(parse_bus_id(_optional(getattr, remote, "busId") or ""))
    return tuple(filter(None, peers))


def _field(handle: Any, field_id: int) -> int | None:
    fields = _optional(pynvml.nvmlDeviceGetFieldValues, handle, [field_id])
    # The call succeeds even where its one field fails.
    return int(fields[0].value.uiVal) if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS else None


def _memory_temperature_c(handle: Any) -> int | None:
    return _field(handle, pynvml.NVML_FI_DEV_MEMORY_TEMP) or None


def _slowdown_reasons(handle: Any) -> int | None:
    reasons: int | None = _optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:  # Before driver 535 the call had another name.
        reasons = _optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    return reasons


def _sensors(handle: Any, with_memory_temperature: bool, traffic: Traffic) -> Sensors:
    memory = _memory(handle)
    utilization = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    persistence = _optional(pynvml.nvmlDeviceGetPersistenceMode, handle)
    pstate = _optional(pynvml.nvmlDeviceGetPerformanceState, handle)
    energy_mj = _optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
    fan_percent = _optional(pynvml.nvmlDeviceGetFanSpeed, handle)
    return Sensors(
        power_w=_watts(_optional(pynvml.nvmlDeviceGetPowerUsage, handle)),
        energy_j=energy_mj / 1000 if energy_mj else None,
        limit_w=_limit_w(handle),
        enforced_limit_w=_watts(_optional(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)),
        persistence=None if persistence is None else bool(persistence),
        temperature_c=_temperature_c(handle),
        memory_temperature_c=_memory_temperature_c(handle) if with_memory_temperature else None,
        pstate=None if pstate == pynvml.NVML_PSTATE_UNKNOWN else pstate,
        slowdown_reasons=_slowdown_reasons(handle),
        replays=_optional(pynvml.nvmlDeviceGetPcieReplayCounter, handle),
        fan_percent=fan_percent,
        slowest_fan_rpm=_optional(_slowest_fan_rpm, handle) if fan_percent else None,
        utilization_percent=utilization.gpu if utilization else None,
        sm_clock_mhz=_optional(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        memory_used_bytes=memory.used if memory else None,
        memory_total_bytes=memory.total if memory else None,
        link_gen=_optional(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle) or None,
        link_width=_optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle) or None,
        pcie_rx_gb_per_s=traffic[0],
        pcie_tx_gb_per_s=traffic[1],
    )


def _slowest_fan_rpm(handle: Any) -> int | None:
    # The binding's own wrapper reads only the first fan, and older bindings have none.
    read, speeds_rpm = pynvml._nvmlGetFunctionPointer("nvmlDeviceGetFanSpeedRPM"), []
    for fan in range(pynvml.nvmlDeviceGetNumFans(handle)):
        speed = _FanSpeed(version=1 << 24 | ctypes.sizeof(_FanSpeed), fan=fan)
        if code := read(handle, ctypes.byref(speed)):
            raise pynvml.NVMLError(code)
        speeds_rpm.append(speed.speed)
    return min(speeds_rpm, default=None)


def _limit_w(handle: Any) -> float | None:
    return _watts(_optional(pynvml.nvmlDeviceGetPowerManagementLimit, handle))


def _memory(handle: Any) -> Any:
    # The second version leaves the driver's own reserve out of `used`, as nvidia-smi does.
    # nvml.h says the opposite, but reports from real cards agree with nvidia-smi.
    if memory := _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        return memory
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        # A dead card may answer "unknown error" instead of "lost". From a fan that is one blank
        # reading, but a card that cannot tell its memory is gone.
        if fault_of(error).kind in ("unsupported", "denied"):
            return None
        raise


def _temperature_c(handle: Any) -> int | None:
    # NVML 13 deprecates the second call, and older bindings and drivers lack the first.
    for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
        call = getattr(pynvml, name, None)
        if call and (degrees := _optional(call, handle, pynvml.NVML_TEMPERATURE_GPU)) is not None:
            return int(degrees)
    return None


def _processes(handle: Any) -> tuple[CardProcess, ...] | None:
    # These are the versioned names, since on an older driver the plain ones raise no NVMLError but others.
    compute = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    graphics = _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle)
    if compute is None and graphics is None:
        return None
    drawing, computing = ({entry.pid for entry in each or ()} for each in (graphics, compute))
    found = []
    for pid, entry in {entry.pid: entry for entry in (*(graphics or ()), *(compute or ()))}.items():
        name = user = None
        with suppress(psutil.Error):  # gone already, or outside this container
            process = psutil.Process(pid)
            name, user = text.unicode(process.name()), text.unicode(process.username())
        found.append(CardProcess(pid, name, user, entry.usedGpuMemory, pid in drawing, pid in computing))
    return tuple(found)
