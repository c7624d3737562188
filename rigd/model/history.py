"""The stored readings of the cards and budgets.

The records that are `array_like` are stored by position, so a new field has to come last, with a default.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from rigd.model.energy import Used
from rigd.model.events import Event
from rigd.model.jobs import Job, Order

ALL_CARDS = "all"  # In place of a UUID, the key of all cards together.

Number = int | float
Shutdown = Literal["clean", "outage"]


class Gauges(Struct, frozen=True, array_like=True, gc=False):
    """The readings that have a mean and a peak."""

    power_w: Number | None = None
    limit_w: Number | None = None
    temperature_c: Number | None = None
    fan_percent: Number | None = None
    sm_clock_mhz: Number | None = None
    utilization_percent: Number | None = None
    memory_used_bytes: Number | None = None
    pcie_rx_gb_per_s: Number | None = None
    pcie_tx_gb_per_s: Number | None = None


class CardRecord(Struct, frozen=True, array_like=True, gc=False):
    """One card during a frame."""

    seconds: int = 0  # How long the card answered.
    mean: Gauges = Gauges()
    own_peak: Gauges | None = None  # None if the peaks equal the means, as in a single sample.
    link_errors: int | None = None
    throttled_s: int = 0
    faults: int = 0
    job_id: int | None = None  # The latest job on the card.

    @property
    def peak(self) -> Gauges:
        return self.own_peak or self.mean


class BudgetRecord(Struct, frozen=True, array_like=True, gc=False):
    """One circuit or supply during a frame."""

    draw_w: Number | None
    peak_draw_w: Number | None
    budget_w: Number


class Frame(Struct, frozen=True):
    """The whole rig during a stretch of time, which is anything from a second to a day."""

    seconds: int = 0  # How much of that time was recorded.
    cards: dict[str, CardRecord] = {}  # By UUID.
    circuits: dict[str, BudgetRecord] = {}  # By name.
    psus: dict[str, BudgetRecord] = {}
    cards_used: Used = Used()
    wall_used: Used = Used()


class Boot(Struct):
    """One boot of the machine. Its frames are placed by the seconds since rigd first started in it."""

    number: int
    boot_id: str
    origin_s: int  # The kernel's time since boot at second 0.
    start_unix_s: float  # The date of second 0, according to the latest reading of the clock in this boot.
    length_s: int = 0
    after: Shutdown | None = None  # How the boot before it ended, if there was one.
    uuids: list[str] = []  # Stored frames name a card by its position in this list.


class Reboot(Struct, frozen=True):
    at_unix_s: float
    down_s: float | None  # The time since the last reading before it.
    was_outage: bool  # True if the machine went down without warning.


class Repricing(Struct, frozen=True):
    since_unix_s: float
    until_unix_s: float
    price_per_kwh: float


class Repricings(Struct, frozen=True):
    """The corrections of `rigctl energy --reprice`, which apply to frames as they are read."""

    periods: tuple[Repricing, ...] = ()  # The oldest correction comes first.


class PastBoot(Struct, frozen=True):
    """A boot that the simulator has made up."""

    start_unix_s: float
    length_s: int
    after: Shutdown | None
    frames: Iterable[tuple[int, int, Frame]]  # Each has its tier's step, and its start in the boot.


class Past(Struct, frozen=True):
    boots: Sequence[PastBoot]  # The oldest comes first.
    jobs: Sequence[tuple[Job, Order]]
    events: Sequence[Event]
