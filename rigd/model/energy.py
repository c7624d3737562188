"""Energy used, and the rig's last known state before it went down."""

from typing import Literal

from msgspec import Struct

from rigd.model.config import J_PER_KWH
from rigd.model.power import Budget


class Mark(Struct, frozen=True):
    """A card's energy counter and draw at one moment."""

    at: float  # Seconds on the monotonic clock, so it means nothing after a reboot.
    energy_j: float | None
    power_w: float | None


class Used(Struct, frozen=True):
    """Energy with what it cost when it was used. These add up."""

    energy_j: float = 0
    cost: float = 0
    unpriced_j: float = 0  # This part was used while no price was set, and `cost` leaves it out.

    def __add__(self, other: "Used") -> "Used":
        return Used(
            self.energy_j + other.energy_j, self.cost + other.cost, self.unpriced_j + other.unpriced_j
        )

    def priced_at(self, price_per_kwh: float | None) -> "Used":
        """Returns the same, with this price for the part that has none."""
        if price_per_kwh is None:
            return self
        return Used(self.energy_j, self.cost + self.unpriced_j / J_PER_KWH * price_per_kwh)

    @property
    def known_cost(self) -> float | None:
        return None if self.unpriced_j >= self.energy_j * (1 - 1e-9) > 0 else round(self.cost, 6)


class Day(Struct, frozen=True):
    day: str  # The date in local time, like 2026-12-31.
    energy_kwh: float  # The energy that the cards were measured to use.
    wall_kwh: float  # The energy at the wall, estimated from `energy_kwh`.
    cost: float | None
    wall_cost: float | None


Grouping = Literal["day", "month", "user", "job"]


class BillRow(Struct, frozen=True):
    """The energy of one day, month, user or job. The wall's is known only for the whole rig."""

    label: str
    energy_kwh: float
    cost: float | None
    wall_kwh: float | None = None
    wall_cost: float | None = None
    job_id: int | None = None
    user: str | None = None
    unpriced_kwh: float = 0  # `cost` leaves out this part of `energy_kwh`.


class Bill(Struct, frozen=True):
    price_per_kwh: float | None
    currency: str
    days: list[Day]
    by: Grouping
    rows: list[BillRow]
    total: BillRow
    notes: list[str]


class Draw(Struct, frozen=True):
    """What the cards and each budget drew at one moment."""

    at_unix_s: float
    cards_w: float | None
    circuits: tuple[Budget, ...]
    psus: tuple[Budget, ...]


class Vitals(Struct, frozen=True):
    """The rig's last known state. It is kept up to date on disk, since a power cut gives no warning."""

    boot_id: str
    stopped: bool  # True if the daemon was told to stop.
    draw: Draw
    marks: dict[str, Mark]  # Each card's latest meter reading, by UUID.
    least_job_w: dict[str, float] = {}  # The limits of the lightest running job, added up for each budget.


class Caution(Struct):
    """The jobs that have waited since before a power cut, and the load that they must stay below."""

    job_ids: set[int] = set()
    loads_w: dict[str, float] = {}  # Watts at the cards, by the label of a budget and for the whole rig.


class Outage(Struct, frozen=True):
    """A time when the machine went down without warning."""

    noticed_unix_s: float
    job_ids: tuple[int, ...]  # The jobs that were running.
    last_draw: Draw
    readings: tuple[str, ...] = ()  # The readings that led up to it, in words.
