"""What happened on the rig in a period, as `rigctl report` shows it."""

from collections.abc import Sequence

from msgspec import Struct

from rigd.model.events import Event
from rigd.model.health import Finding
from rigd.model.history import Reboot
from rigd.model.jobs import Job


class CardSummary(Struct, frozen=True):
    index: int | None
    bus_id: str
    uuid: str | None
    name: str | None
    peak_temperature_c: float | None
    peak_power_w: float | None
    mean_power_w: float | None
    mean_utilization_percent: float | None
    throttled_s: int | None
    link_errors: int | None


class BudgetSummary(Struct, frozen=True):
    name: str
    budget_w: float  # The highest that was in force in the period.
    peak_draw_w: float | None
    mean_draw_w: float | None


class Report(Struct, frozen=True):
    since_unix_s: float
    until_unix_s: float
    recorded_s: int  # The part of the period that has readings.
    resolution_s: int  # Up to this much may be left out at the start of the period.
    jobs: Sequence[Job]  # The latest that ended, with failures before all others if there are too many.
    ended_jobs: dict[str, int]  # How many ended, by state.
    open_jobs: dict[str, int]  # How many are running, queued and held now.
    faults: Sequence[Event]  # The latest.
    fault_count: int
    reboots: Sequence[Reboot]
    findings: Sequence[Finding]  # Those that stand now and call for the owner.
    gpus: Sequence[CardSummary]
    circuits: Sequence[BudgetSummary]
    psus: Sequence[BudgetSummary]
    energy_j: float | None  # Measured at the cards.
    cost: float | None
    wall_energy_j: float | None  # Estimated from `energy_j`.
    wall_cost: float | None
    currency: str


class ReportSent(Struct, frozen=True):
    day: str = ""  # The local date of the latest daily report.
