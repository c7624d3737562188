"""Cards and the rig as the API reports them."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from rigd.base import text
from rigd.costmodel.steptime import Wire
from rigd.model.config import Curve
from rigd.model.energy import Outage
from rigd.model.health import Exclusion, Verdict
from rigd.model.jobs import Job
from rigd.model.power import Budget, Cap, InForce
from rigd.model.readings import LARGE_BYTES, CardProcess, Hop

CardState = Literal[
    "idle", "busy", "foreign", "drained", "quarantined", "unresponsive", "lost", "missing", "unmanaged"
]
ProbeUse = Literal["reserved", "running"]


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
    job_id: int | None  # The lowest of `job_ids`.
    job_ids: tuple[int, ...]
    reserved_bytes: int | None  # The card memory that jobs have reserved with --share.
    hold: Exclusion | None  # Why the card is drained or quarantined, if it is.
    failure: str | None  # A standing failure, for which only jobs that name the card get it.
    probe: ProbeUse | None
    slot: str | None
    age_s: float | None  # How old the readings are.
    power_w: float | None
    limit_w: float | None
    enforced_limit_w: float | None
    min_limit_w: float | None
    max_limit_w: float | None
    default_limit_w: float | None
    cap: Cap
    persistence: bool | None
    temperature_c: int | None
    memory_temperature_c: int | None
    slowdown_reasons: int | None
    fan_percent: int | None
    fan_curve: Curve | None  # The curve in force, or None if the card controls its fans itself.
    utilization_percent: int | None
    sm_clock_mhz: int | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    pcie_rx_gb_per_s: float | None
    pcie_tx_gb_per_s: float | None
    replays: int | None
    processes: tuple[CardProcess, ...] | None
    numa_node: int | None
    nvlink_peers: tuple[str, ...]
    link: Link
    path: tuple[Hop, ...]
    wires: tuple[Wire, ...]  # The links of `path` as they run under load; empty if any is unknown.

    @property
    def desktop_bytes(self) -> int:
        """Returns the memory that stays taken beside a job, if that is enough to matter."""
        drawing = (each.memory_bytes or 0 for each in self.processes or () if each.graphics)
        held_bytes = (self.memory_used_bytes or 0) if self.state == "idle" else sum(drawing)
        return held_bytes if held_bytes >= LARGE_BYTES else 0

    @property
    def label(self) -> str:
        number = "" if self.index is None else f" {self.index}"
        return f"card{number} ({self.name or self.bus_id})"

    @property
    def where(self) -> str:
        """Describes the card with all that helps to find it on the frame: name, address, slot and port."""
        port = self.path[-2].bus_id if len(self.path) > 1 else None
        parts = (self.name, self.bus_id, self.slot and f"slot {self.slot}", port and f"port {port}")
        return f"card{'' if self.index is None else f' {self.index}'} ({', '.join(filter(None, parts))})"


def name_cards(cards: Sequence[Card]) -> str:
    indices = [card.index for card in cards if card.index is not None]
    if len(cards) > 1 and len(indices) == len(cards):
        return f"cards {text.ranges(indices)}"
    return ", ".join(card.label for card in cards)


class HostLoad(Struct, frozen=True):
    cpu_percent: float
    memory_used_bytes: int
    memory_total_bytes: int


class Status(Struct, frozen=True):
    simulated: bool
    driver_version: str | None
    gpus: Sequence[Card]
    circuits: Sequence[Budget]
    psus: Sequence[Budget]
    running_jobs: Sequence[Job]
    queued_jobs: int
    held_jobs: int
    supervision: str
    config_file: str
    health: Verdict
    last_outage: Outage | None
    warnings: Sequence[str]
    schedule: InForce | None  # None if the configuration has no schedule.
    host: HostLoad | None
