"""Counts a rank's collectives as they happen: their bytes, and the time that they take."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from rigd.costmodel.traffic import Traffic
from rigd.runtime.sync import internals, torchutil
from rigd.runtime.sync.torchutil import Mark, World

Kind = Literal["gathered", "reduced", "other"]
MOST_SPANS = 100_000  # in one iteration, for a script that never steps


@dataclass
class Reading:
    counts: Counter[str] = field(default_factory=Counter)  # by the fields of Traffic
    asked_bytes: int = 0  # what the script would have sent without rigd
    spans: list[tuple[Mark, Mark]] = field(default_factory=list)

    @property
    def traffic(self) -> Traffic:
        counts: dict[str, Any] = dict(self.counts)
        return Traffic(**counts)

    def busy_s(self, world: World, start: Mark) -> float:
        """Returns how long any collective was in progress. On a card, those of several streams overlap."""
        total_s = reached_s = 0.0
        for first_s, last_s in sorted([world.seconds(start, mark) for mark in span] for span in self.spans):
            total_s += max(0, last_s - max(first_s, reached_s))
            reached_s = max(reached_s, last_s)
        return total_s


class TrafficMeter:
    def __init__(self, world: World) -> None:
        self.is_inside = False  # True during a collective, so that those within it do not count again
        self._world = world
        self._reading = Reading()
        self._reduced_in_pass_bytes = 0

    def take(self) -> Reading:
        reading, self._reading = self._reading, Reading()
        return reading

    def count(self, kind: Kind, sent_bytes: int, value_bytes: int, asked_bytes: int | None = None) -> None:
        counts = self._reading.counts
        self._reading.asked_bytes += sent_bytes if asked_bytes is None else asked_bytes
        counts["collectives"] += bool(sent_bytes)
        counts[f"{kind}_bytes"] += sent_bytes
        if kind != "other" and value_bytes > 2:
            counts[f"wide_{kind}_bytes"] += sent_bytes
        if kind == "gathered" and internals.is_in_backward():
            counts["regathered_bytes"] += sent_bytes
        if kind == "reduced":
            self._reduced_in_pass_bytes += sent_bytes

    def begin_backward(self, is_first_in_step: bool) -> None:
        if not is_first_in_step:
            self._reading.counts["repeated_bytes"] += self._reduced_in_pass_bytes
        self._reduced_in_pass_bytes = 0

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Times a collective, or a wait for one, on the stream that it is called on."""
        is_timed = not torchutil.is_capturing() and len(self._reading.spans) < MOST_SPANS
        start, self.is_inside = is_timed and self._world.mark(), True
        try:
            yield
        finally:
            self.is_inside = False
        if is_timed:
            self._reading.spans.append((start, self._world.mark()))
