"""All that the rules look at."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from rigd.model.cards import Card, name_cards
from rigd.model.health import FanReport, HostFacts, LogEntry, XidCount
from rigd.model.links import Segment
from rigd.model.probes import Results
from rigd.model.readings import Fault, Sensors, Sighting
from rigd.policy.health.errors import Tallies
from rigd.policy.health.slowdown import SlowdownWatch

WHOLE_HOST = ""  # This stands in for the address of a log entry that names no card.


@dataclass(frozen=True)
class Facts:
    """One moment's view of the rig. The mappings are by bus address."""

    now: float
    cards: Sequence[Card]
    sightings: Mapping[str, Sighting]
    paths: Mapping[str, Sequence[Segment]]  # Only the cards that answer have one.
    tallies: Tallies
    xids: Mapping[str, Sequence[XidCount]]
    start_up_errors: Mapping[str, Sequence[LogEntry]]
    slowdowns: SlowdownWatch
    drifts: Mapping[str, int]  # How often another tool has changed each card's limit in the last minutes.
    results: Results
    host: HostFacts
    driver_fault: Fault | None
    log_problem: str | None
    without_xid_events: Sequence[str]
    probe_note: str | None
    reboot_signs: Sequence[str] = ()
    stalled: Collection[str] = ()  # These cards have all fallen silent at once.
    blocked: Mapping[str, tuple[int, str]] = field(default_factory=dict)  # IOMMU faults, and the first line.
    stuck: Mapping[str, Sensors] = field(default_factory=dict)  # The readings under load of each such card.
    dismissed: Collection[str] = ()
    fans: Mapping[str, FanReport] = field(default_factory=dict)

    def named(self, bus_ids: Sequence[str]) -> str:
        cards = [card for card in self.cards if card.bus_id in bus_ids]
        return cards[0].where if len(cards) == 1 else name_cards(cards) or ", ".join(bus_ids)
