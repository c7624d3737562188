"""Cards and the rig as the API reports them."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from rigd import text
from rigd.costmodel import Wire
from rigd.model.energy import Outage
from rigd.model.jobs import Job
from rigd.model.power import Budget, Cap
from rigd.model.readings import CardProcess, Hop

CardState = Literal["idle", "busy", "foreign", "unresponsive", "lost", "missing", "unmanaged"]


class Link(Struct, frozen=True):
    gen: int | None
    width: int | None
    expected_gen: int | None
    expected_width: int | None


class Card(Struct, frozen=True):
    index: int | None
    uuid: str | None
    bus_id: str
    model: str | None
    name: str | None
    minor: int | None
    state: CardState
    reason: str | None
    schedulable: bool
    job_id: int | None
    age_s: float | None
    power_w: float | None
    limit_w: float | None
    enforced_limit_w: float | None
    min_limit_w: float | None
    max_limit_w: float | None
    default_limit_w: float | None
    cap: Cap
    persistence: bool | None
    temperature_c: int | None
    fan_percent: int | None
    utilization_percent: int | None
    sm_clock_mhz: int | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    processes: tuple[CardProcess, ...] | None
    numa_node: int | None
    link: Link
    path: tuple[Hop, ...]
    wires: tuple[Wire, ...]  # the links on that path as they run under load; empty if any is unknown

    @property
    def label(self) -> str:
        number = "" if self.index is None else f" {self.index}"
        return f"card{number} ({self.name or self.bus_id})"


def name_cards(cards: Sequence[Card]) -> str:
    indices = [card.index for card in cards if card.index is not None]
    if len(cards) > 1 and len(indices) == len(cards):
        return f"cards {text.ranges(indices)}"
    return ", ".join(card.label for card in cards)


class Status(Struct, frozen=True):
    simulated: bool
    driver_version: str | None
    gpus: Sequence[Card]
    circuits: Sequence[Budget]
    psus: Sequence[Budget]
    running_jobs: Sequence[Job]
    queued_jobs: int
    held_jobs: int
    last_outage: Outage | None
    warnings: Sequence[str]
