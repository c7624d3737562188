"""What NVML and sysfs say, before rigd draws any conclusion. None is unknown."""

from typing import Literal

from msgspec import Struct

MAX_CARDS = 32  # This is the limit of NVIDIA's driver and of NCCL.
LARGE_BYTES = 2**30  # Less of a card's memory than this is no loss to a job.

FaultKind = Literal["no_driver", "mismatch", "driver", "lost", "hung", "denied", "unsupported", "failed"]
# What a fault points to: the card's link to the bus, its power cables, or its driver and firmware.
Suspect = Literal["bus", "power", "driver"]
# Only the first tells what a card's slot can do. The others are a hypervisor's, a Thunderbolt or USB4
# tunnel's, and a bridge with several cards on it.
PortKind = Literal["slot", "emulated", "tunnelled", "shared"]


class Fault(Struct, frozen=True):
    kind: FaultKind
    message: str
    suspect: Suspect | None = None

    @property
    def lasting(self) -> bool:
        """Returns True if trying again would not help."""
        return self.kind in ("denied", "unsupported")


class Driver(Struct, frozen=True):
    version: str | None
    card_count: int


class Identity(Struct, frozen=True):
    """What does not change about a card. It is read once and kept, since a lost card reports none of it."""

    index: int
    uuid: str
    bus_id: str
    model: str | None = None
    minor: int | None = None
    min_limit_w: float | None = None
    max_limit_w: float | None = None
    default_limit_w: float | None = None
    max_clock_mhz: int | None = None
    card_max_gen: int | None = None
    slot_max_gen: int | None = None  # The highest speed that the card and its slot both support.
    nvlink_peers: tuple[str, ...] = ()  # The peer's bus address for each active link.


class CardProcess(Struct, frozen=True):
    pid: int
    name: str | None
    user: str | None
    memory_bytes: int | None
    graphics: bool
    compute: bool = True  # It has a CUDA context, as browsers and screen recorders have too.

    @property
    def computes(self) -> bool:
        """Returns True unless the process is part of a desktop, or is the MPS server.

        That server stays on every card that it has served. The kernel cuts its name short.
        """
        if self.graphics:
            return self.compute and (self.memory_bytes or 0) >= LARGE_BYTES
        return not (self.name or "").startswith("nvidia-cuda-mps")


class Sensors(Struct, frozen=True):
    power_w: float | None = None
    energy_j: float | None = None  # The energy used since the driver was loaded.
    limit_w: float | None = None
    enforced_limit_w: float | None = None
    persistence: bool | None = None
    temperature_c: int | None = None
    memory_temperature_c: int | None = None
    fan_percent: int | None = None  # The commanded speed, which a blocked fan does not reach.
    slowest_fan_rpm: int | None = None  # None while the fans are meant to stand still.
    pstate: int | None = None
    slowdown_reasons: int | None = None  # NVML's bit mask of clock event reasons.
    replays: int | None = None
    utilization_percent: int | None = None
    sm_clock_mhz: int | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    link_gen: int | None = None
    link_width: int | None = None
    pcie_rx_gb_per_s: float | None = None  # rx is the traffic to the card, and tx the traffic from it.
    pcie_tx_gb_per_s: float | None = None
    processes: tuple[CardProcess, ...] | None = None
    recovery_action: int | None = None
    # The daemon adds these two, since they take several samples.
    is_power_doubted: bool = False
    is_drawing_hard: bool = False


class Reading(Struct, frozen=True):
    identity: Identity
    sensors: Sensors


class SetLimit(Struct, frozen=True, tag=True):
    limit_w: float


class LockClocks(Struct, frozen=True, tag=True):
    clock_mhz: int | None  # None unlocks the clocks.


class SetFans(Struct, frozen=True, tag=True):
    percent: int | None  # None returns the fans to the card's own control.


class EndPersistence(Struct, frozen=True, tag=True):
    pass


Change = SetLimit | LockClocks | SetFans | EndPersistence


class Hop(Struct, frozen=True):
    """A device on the way from a root port to a card, with its link as trained and its own maximum."""

    bus_id: str
    gen: int | None
    width: int | None
    max_gen: int | None
    max_width: int | None


class Slot(Struct, frozen=True):
    """An NVIDIA card as the PCI bus shows it."""

    bus_id: str
    driver: str | None
    numa_node: int | None
    cpus: tuple[int, ...]
    path: tuple[Hop, ...]  # The devices from the root port down to the card itself.
    name: str | None = None  # The firmware's name for the physical slot.
    bar1_bytes: int | None = None  # 0 if the card was given no address space.
    acs_ports: tuple[str, ...] | None = None  # The ports on its path that send peer traffic up to the root.
    port_kind: PortKind = "slot"
    device_id: str = ""


class Sighting(Struct, frozen=True):
    """Everything known of one card after a sample."""

    bus_id: str
    index: int | None = None
    identity: Identity | None = None
    sensors: Sensors = Sensors()
    age_s: float | None = None  # How old `sensors` is.
    asked_at: float | None = None  # When `sensors` was asked for, on the monotonic clock.
    fault: Fault | None = None
    slot: Slot | None = None
    doubts: tuple[str, ...] = ()  # These readings cannot be true, and have been taken out of `sensors`.

    @property
    def uuid(self) -> str | None:
        return self.identity.uuid if self.identity else None

    @property
    def is_present(self) -> bool:
        return self.index is not None or self.slot is not None or self.fault is not None

    @property
    def is_unlisted(self) -> bool:
        """Returns True for a card that NVIDIA's driver has, and that a working NVML does not list."""
        return (
            self.index is None and not self.fault and self.slot is not None and self.slot.driver == "nvidia"
        )

    @property
    def is_uncappable(self) -> bool:
        """Returns True for a card that NVIDIA's driver does not have, or that has no adjustable limit."""
        unmanaged = self.index is None and self.slot is not None and self.slot.driver != "nvidia"
        return unmanaged or (self.identity is not None and self.identity.min_limit_w is None)

    @property
    def answers(self) -> bool:
        return self.index is not None and self.fault is None
