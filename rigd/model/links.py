"""PCIe links: as they should be, as they are, and as they measured."""

from typing import Literal

from msgspec import Struct

from rigd.costmodel.steptime import LANE_GB_PER_S
from rigd.model.readings import PortKind

ExpectedFrom = Literal["configuration", "accepted", "capability"]


def rate_gb_per_s(gen: int | None, width: int | None) -> float | None:
    return round(LANE_GB_PER_S[gen] * width, 2) if gen in LANE_GB_PER_S and width else None


class Segment(Struct, frozen=True):
    """One link, from a port down to a switch or a card."""

    bus_id: str  # The address of the device at its lower end.
    port: str | None  # None where no port is in sight, as in a virtual machine.
    place: str  # A name for the slot that survives a renumbering of the buses.
    gen: int | None
    width: int | None
    loaded_gen: int | None  # Its speed under load; None until that has been seen in this boot.
    working_width: int | None  # The same as `width`, unless the link is known to narrow only at rest.
    expected_gen: int | None
    expected_width: int | None
    expected_from: ExpectedFrom
    best_gen: int | None  # The fastest that this slot has ever run, up to what today's card can do.
    best_width: int | None
    gb_per_s: float | None  # Its theoretical rate under load.
    port_kind: PortKind = "slot"

    @property
    def ends(self) -> tuple[str, ...]:
        return (self.port, self.bus_id) if self.port and self.port_kind == "slot" else (self.bus_id,)


class SlotMemory(Struct):
    """What is kept of one link across boots."""

    best_gen: int | None = None
    best_width: int | None = None
    accepted: bool = False  # True once `gpu accept` has taken the link as normal.
    accepted_gen: int | None = None  # If None once accepted, it takes the next speed that is seen under load.
    accepted_width: int | None = None
    loaded_gen: int | None = None  # The speed that was seen under load in this boot.
    # A narrower width that the link has at rest, and was seen to leave in use.
    resting_width: int | None = None
    # The best speed and width from before the first `gpu accept`, which `gpu unaccept` restores.
    unaccepted_gen: int | None = None
    unaccepted_width: int | None = None


class LinkResult(Struct, frozen=True):
    """What the copy probe measured on one card."""

    bus_id: str
    uuid: str
    measured_unix_s: float
    h2d_gb_per_s: float
    d2h_gb_per_s: float
    both_gb_per_s: float  # The sum of both directions at once.
    together_gb_per_s: float | None  # The rate to the card while all the cards of that run were copying.
    theoretical_gb_per_s: float | None  # The rate of the narrowest link on its path.
    gen: int | None  # The speed and the width were read during the transfer.
    width: int | None
    aer_errors: int | None
    replays: int | None
    bad_bytes: int  # The bytes that came back changed.
    places: tuple[tuple[str, int | None, int | None], ...]  # Each link's place, speed and width at the time.
    best_gb_per_s: float  # The best that this card has ever measured in this slot.

    @property
    def gb_per_s(self) -> float:
        return min(self.h2d_gb_per_s, self.d2h_gb_per_s)


class Sharing(Struct, frozen=True):
    """Cards that were measured together, and what they got in all."""

    gpus: tuple[str, ...]
    uplink: str | None  # The link that they share; None for a bottleneck that sysfs does not show.
    gb_per_s: float
    alone_gb_per_s: float  # The sum of what each gets alone.


class Allreduce(Struct, frozen=True):
    gpus: tuple[str, ...]
    measured_unix_s: float
    busbw_gb_per_s: float
    algbw_gb_per_s: float
    size_bytes: int
    env: dict[str, str]  # The NCCL variables that it needed as workarounds.
    host_busbw_gb_per_s: float | None = None  # The same through shared host memory, which only --fast uses.
    host_problem: str | None = None  # Why shared host memory could not be used.
