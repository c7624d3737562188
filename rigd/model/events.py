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
]


class Event(Struct, frozen=True):
    id: int
    kind: EventKind
    message: str
    gpus: tuple[str, ...]
    job_id: int | None
    at_unix_s: float
    last_unix_s: float  # When it last happened. A repeat within a minute raises `count` and adds no event.
    count: int = 1
    finding: Finding | None = None  # Set for events of the kind "health".
    is_failure: bool = False  # True if it tells of a job that has failed, was lost or has timed out.
    is_ending: bool = False  # True if it tells of a job that has ended, in whatever way.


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
