"""Energy used, and the rig's last known state before it went down."""

from msgspec import Struct

from rigd.model.power import Budget


class Mark(Struct, frozen=True):
    """A card's meter at one moment."""

    at: float  # on the monotonic clock, and so good for one boot
    energy_j: float | None
    power_w: float | None


class Day(Struct, frozen=True):
    day: str  # in local time, as 2026-12-31
    energy_kwh: float  # the cards', measured
    wall_kwh: float  # estimated from that
    cost: float | None
    wall_cost: float | None


class Draw(Struct, frozen=True):
    at_unix_s: float
    cards_w: float | None
    circuits: tuple[Budget, ...]
    psus: tuple[Budget, ...]


class Vitals(Struct, frozen=True):
    """Kept up to date on disk, since a power cut gives no warning."""

    boot_id: str
    stopped: bool  # the daemon was told to stop
    draw: Draw
    marks: dict[str, Mark]  # by UUID
    least_job_w: dict[str, float] = {}  # The limits of the lightest running job, added up for each budget.


class Caution(Struct):
    """The jobs that have waited since before a power cut, and the load that they must stay below."""

    job_ids: set[int] = set()
    loads_w: dict[str, float] = {}


class Outage(Struct, frozen=True):
    noticed_unix_s: float
    job_ids: tuple[int, ...]
    last_draw: Draw
