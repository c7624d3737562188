"""What the queue decides for a job."""

from dataclasses import dataclass

from rigd.model.cards import Card


@dataclass(frozen=True)
class Start:
    cards: tuple[Card, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Wait:
    reason: str
    in_line: bool = False  # it waits for nothing but rigd's own jobs and probes
    preempts: tuple[int, ...] = ()  # It can start once these services have stepped aside.
