"""The API's answers that a handler puts together from several records."""

from collections.abc import Sequence
from typing import TypedDict

from rigd.model.cards import Card
from rigd.model.events import Event
from rigd.model.health import Finding, Verdict
from rigd.model.jobs import Job
from rigd.model.links import Allreduce, LinkResult, Sharing
from rigd.model.logbook import CardPast
from rigd.model.power import Budget, InForce
from rigd.model.probes import Probe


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


class CardHistory(TypedDict):
    bus_id: str
    power_w: Sequence[float | None]
    temperature_c: Sequence[float | None]
    utilization_percent: Sequence[float | None]
    pcie_rx_gb_per_s: Sequence[float | None]
    pcie_tx_gb_per_s: Sequence[float | None]


class CircuitHistory(TypedDict):
    name: str
    draw_w: Sequence[float | None]


class History(Answer):
    interval_s: int
    gpus: Sequence[CardHistory]
    circuits: Sequence[CircuitHistory]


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
