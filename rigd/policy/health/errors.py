"""Counts a link's errors over time, in bounded memory."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Literal

from rigd.model.health import Severity
from rigd.model.links import Segment

# A sound rig may have a dozen in half an hour. The kernel logs 24 a minute of those that firmware reports.
WARN_PER_MINUTE = 20
FAIL_IN_10_S = 100
# This is for errors that were counted before rigd started, over a time that it does not know.
WARN_FOUND = 1000
REMEMBER_S = 3600  # errors stop with the load, and the owner looks later

Source = Literal["correctable", "nonfatal", "fatal", "replays"]


class Tally:
    def __init__(self) -> None:
        self.found = 0
        self.new = 0
        self.ever = 0  # As `new`, but forgiving does not reset it.
        self.peak_per_minute = 0
        self._counter: int | None = None
        self._seconds: deque[list[int]] = deque()  # Each entry is a second and the errors in it.
        self._alarming_at: float | None = None

    @property
    def total(self) -> int:
        return self.found + self.new

    def read(self, counter: int, now: float) -> None:
        before, self._counter = self._counter, counter
        if before is None:
            self.found = counter
        elif counter > before:  # Otherwise the counter was reset, or has wrapped.
            self.add(counter - before, now)

    def add(self, count: int, now: float) -> None:
        self.new += count
        self.ever += count
        if self._seconds and self._seconds[-1][0] == int(now):
            self._seconds[-1][1] += count
        else:
            self._seconds.append([int(now), count])
        while self._seconds[0][0] < now - 60:
            self._seconds.popleft()

    def forgive(self) -> None:
        self.found = self.new = self.peak_per_minute = 0
        self._seconds.clear()
        self._alarming_at = None

    def within(self, seconds: float, now: float) -> int:
        return sum(count for second, count in self._seconds if second >= now - seconds)

    def grade(self, source: Source, now: float) -> Severity | None:
        if not self.total:
            return None
        if source == "fatal":
            return "fail" if self.new else "warn"
        if source == "nonfatal":  # firmware provokes a few while it looks for devices
            return "warn" if self.new else "info"
        per_minute = self.within(60, now)
        if per_minute >= WARN_PER_MINUTE:
            self._alarming_at, self.peak_per_minute = now, max(per_minute, self.peak_per_minute)
        if self.within(10, now) >= FAIL_IN_10_S or per_minute >= 6 * FAIL_IN_10_S:
            return "fail"
        recently = self._alarming_at is not None and now - self._alarming_at < REMEMBER_S
        return "warn" if recently or self.found >= WARN_FOUND else "info"


# The key is a device, a kind of error, and whether the count is from the kernel log.
Tallies = dict[tuple[str, Source, bool], Tally]


class NewErrors:
    """Counts the errors on each card's path from one call to the next."""

    def __init__(self) -> None:
        self._before: dict[str, int] = {}

    def take(self, tallies: Tallies, paths: Mapping[str, Sequence[Segment]]) -> dict[str, int]:
        """Leaves out the cards whose path has no counter."""
        totals = dict.fromkeys([device for device, _, _ in tallies], 0)
        for device, source in {key[:2] for key, tally in tallies.items() if tally.ever}:
            # The kernel log repeats what the counters say.
            both = (tallies.get((device, source, is_logged)) for is_logged in (False, True))
            totals[device] += max(tally.ever for tally in both if tally)
        new = {device: total - self._before.get(device, 0) for device, total in totals.items()}
        self._before = totals
        counts = {
            bus_id: [new[end] for segment in path for end in segment.ends if end in new]
            for bus_id, path in paths.items()
        }
        return {bus_id: sum(own) for bus_id, own in counts.items() if own}
