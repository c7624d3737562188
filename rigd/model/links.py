"""PCIe links: as they should be, as they are, and as they measured."""

from typing import Literal

from msgspec import Struct

from rigd.costmodel.steptime import LANE_GB_PER_S

ExpectedFrom = Literal["configuration", "accepted", "capability"]


def rate_gb_per_s(gen: int | None, width: int | None) -> float | None:
    return round(LANE_GB_PER_S[gen] * width, 2) if gen in LANE_GB_PER_S and width else None


class Segment(Struct, frozen=True):
    """One link, from a port down to a switch or a card."""

    bus_id: str  # of its lower end
    port: str | None  # None where no port is in sight, as in a virtual machine
    place: str  # names the slot even after a reboot has renumbered the buses
    gen: int | None
    width: int | None
    loaded_gen: int | None  # None until it has been seen under load in this boot
    working_width: int | None  # `width`, unless that is only this link's way of resting
    expected_gen: int | None
    expected_width: int | None
    expected_from: ExpectedFrom
    best_gen: int | None  # that this slot has ever shown, as far as today's card could
    best_width: int | None
    gb_per_s: float | None  # in theory, under load

    @property
    def ends(self) -> tuple[str, ...]:
        return (self.port, self.bus_id) if self.port else (self.bus_id,)


class SlotMemory(Struct):
    """What is kept of one link across boots."""

    best_gen: int | None = None
    best_width: int | None = None
    accepted: bool = False
    accepted_gen: int | None = None  # None takes the next speed seen under load
    accepted_width: int | None = None
    loaded_gen: int | None = None  # in this boot
    resting_width: int | None = None  # a narrower width that it has been seen to leave under load


class LinkResult(Struct, frozen=True):
    bus_id: str
    uuid: str
    measured_unix_s: float
    h2d_gb_per_s: float
    d2h_gb_per_s: float
    both_gb_per_s: float  # the sum of both directions at once
    together_gb_per_s: float | None  # to the card, while all the cards of that run were copying
    theoretical_gb_per_s: float | None  # of the narrowest link on its path
    gen: int | None  # as read during the transfer
    width: int | None
    aer_errors: int | None
    replays: int | None
    bad_bytes: int
    places: tuple[tuple[str, int | None, int | None], ...]  # each link's place, speed and width at the time
    best_gb_per_s: float  # of this card in this slot, ever

    @property
    def gb_per_s(self) -> float:
        return min(self.h2d_gb_per_s, self.d2h_gb_per_s)


class Sharing(Struct, frozen=True):
    """Cards that were measured together, and what they got in all."""

    gpus: tuple[str, ...]
    uplink: str | None  # None for a bottleneck that sysfs does not show
    gb_per_s: float
    alone_gb_per_s: float  # the sum of what each gets alone


class Allreduce(Struct, frozen=True):
    gpus: tuple[str, ...]
    measured_unix_s: float
    busbw_gb_per_s: float
    algbw_gb_per_s: float
    size_bytes: int
    env: dict[str, str]  # the workarounds that it needed
