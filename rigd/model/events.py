"""What happened, and why."""

from typing import Literal

from msgspec import Struct

from rigd.model.health import Finding

EventKind = Literal[
    "limit",
    "drift",
    "cap_failed",
    "heat",
    "resume",
    "reboot",
    "outage",
    "job",
    "health",
    "recovered",
    "card",
    "probe",
    "config",
    "stall",
    "nan",
    "intruder",
    "schedule",
    "report",
]
_FAULT_KINDS = ("health", "outage", "cap_failed", "heat", "stall", "nan", "intruder")


class Event(Struct, frozen=True):
    id: int
    kind: EventKind
    message: str
    gpus: tuple[str, ...]
    job_id: int | None
    at_unix_s: float
    last_unix_s: float  # When it last happened. A repeat within a minute raises `count` and adds no event.
    count: int = 1
    finding: Finding | None = None  # Set for events of the kinds "health" and "outage".
    is_failure: bool = False  # True if it tells of a job that has failed, was lost or has timed out.
    is_ending: bool = False  # True if it tells of a job that has ended, in whatever way.
    uuids: tuple[str, ...] = ()  # Those of `gpus`, since a card's address changes when it is moved.
    job_ranges: tuple[tuple[int, int], ...] = ()  # If it tells of several jobs, the spans of their ids.

    @property
    def is_fault(self) -> bool:
        """Returns True for trouble other than the end of a job."""
        return self.kind in _FAULT_KINDS or (self.is_failure and not self.is_ending)


class EventFilter(Struct, frozen=True):
    """An event has to pass each condition that is set."""

    since_unix_s: float | None = None
    kinds: tuple[str, ...] = ()
    job_id: int | None = None
    uuids: tuple[str, ...] = ()
    bus_ids: tuple[str, ...] = ()  # The same cards, for events that have no UUIDs.
    only_faults: bool = False

    def matches_subject(self, event: Event) -> bool:
        """Checks the job and the cards. The database checks the rest."""
        job_id = self.job_id
        if job_id not in (None, event.job_id) and not any(
            a <= (job_id or 0) <= b for a, b in event.job_ranges
        ):
            return False
        wanted, own = (self.uuids, event.uuids) if event.uuids and self.uuids else (self.bus_ids, event.gpus)
        return not wanted or not set(wanted).isdisjoint(own)


class Alert(Struct):
    """An event that waits for a [[notify]] command, or several alike that have been merged."""

    event: Event
    count: int = 1
    job_ids: set[int] = set()
    is_summary: bool = False  # True if it waits for more jobs to end.
    failures: int = 0
    made_at: float = 0  # Both times are on the monotonic clock.
    due_at: float = 0


class Outbox(Struct, frozen=True):
    by_command: dict[str, list[Alert]] = {}  # The key is a digest of the [[notify]] table.
