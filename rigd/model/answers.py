"""The API's answers that a handler puts together from several records."""

from collections.abc import Sequence
from typing import TypedDict

from rigd.model.cards import Card
from rigd.model.events import Event
from rigd.model.health import Finding, Verdict
from rigd.model.history import Reboot
from rigd.model.jobs import Job
from rigd.model.links import Allreduce, LinkResult, Sharing
from rigd.model.logbook import CardPast
from rigd.model.power import Budget, InForce
from rigd.model.probes import Probe
from rigd.model.processes import GpuProcess


class Answer(TypedDict):
    """The key that every whole answer has."""

    simulated: bool


class JobList(Answer):
    jobs: Sequence[Job]


class Refusal(TypedDict):
    id: int
    status: int
    error: str
    advice: str


class Changed(JobList):
    refused: Sequence[Refusal]


class LogFrame(TypedDict):
    offset: int
    skipped_bytes: int
    lines: str
    open_line: str
    last: bool


class Power(Answer):
    gpus: Sequence[Card]
    circuits: Sequence[Budget]
    psus: Sequence[Budget]
    warnings: Sequence[str]
    schedule: InForce | None


class Delivery(TypedDict):
    program: str
    trouble: str | None


class Deliveries(Answer):
    deliveries: Sequence[Delivery]


Series = Sequence[float | None]  # A value for each interval, the oldest first. None is a gap.


class Readings(TypedDict):
    """The mean of each reading in each interval, its peak, and what was counted."""

    power_w: Series
    limit_w: Series
    temperature_c: Series
    fan_percent: Series
    sm_clock_mhz: Series
    utilization_percent: Series
    memory_used_bytes: Series
    pcie_rx_gb_per_s: Series
    pcie_tx_gb_per_s: Series
    peak_power_w: Series
    peak_limit_w: Series
    peak_temperature_c: Series
    peak_fan_percent: Series
    peak_sm_clock_mhz: Series
    peak_utilization_percent: Series
    peak_memory_used_bytes: Series
    peak_pcie_rx_gb_per_s: Series
    peak_pcie_tx_gb_per_s: Series
    link_errors: Series
    throttled_s: Series
    faults: Series
    job_id: Sequence[int | None]


class CardHistory(Readings):
    bus_id: str


class BudgetHistory(TypedDict):
    name: str
    draw_w: Series
    peak_draw_w: Series
    budget_w: Series


class History(Answer):
    start_unix_s: float
    interval_s: int
    gpus: Sequence[CardHistory]
    total: Readings
    circuits: Sequence[BudgetHistory]
    psus: Sequence[BudgetHistory]
    reboots: Sequence[Reboot]


class Processes(Answer):
    processes: Sequence[GpuProcess]
    notes: Sequence[str]  # What the list cannot show.


class LossCurve(Answer):
    points: Sequence[tuple[int, float | None]]  # Each step has the mean loss since the one before it.


class Events(Answer):
    events: Sequence[Event]


class Health(Answer):
    status: Verdict
    findings: Sequence[Finding]


class Bench(Answer):
    links: Sequence[LinkResult]
    shared: Sequence[Sharing]
    allreduce: Allreduce | None


class Messages(Answer):
    messages: Sequence[str]


class AcceptPreview(Messages):
    has_failure: bool


class Identified(Messages):
    probe: Probe | None


class CardPasts(Answer):
    gpus: Sequence[CardPast]


class Capture(Answer):
    rig_file: str


class Reloaded(Answer):
    config_file: str
    overridden: Sequence[str]
    warnings: Sequence[str]
