"""Places the boots on one time axis, even where the clock was or is wrong.

The axis is that of the present boot: 0 is its first second, and earlier boots lie before that.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rigd.model.history import Boot, Reboot

WITNESSES = 8  # A boot's date is checked against this many boots before it.


class Placed(NamedTuple):
    boot: Boot
    start_s: int

    @property
    def end_s(self) -> int:
        return self.start_s + self.boot.length_s


def place(boots: Sequence[Boot]) -> Iterator[Placed]:
    """Yields the boots from the present one backwards, each at its date unless that is out of order."""
    zero_unix_s, next_start_s = boots[-1].start_unix_s, 0
    yield Placed(boots[-1], 0)
    for position in reversed(range(len(boots) - 1)):
        boot = boots[position]
        latest_s = next_start_s - boot.length_s
        earlier = boots[max(0, position - WITNESSES) : position]
        ends_s = (round(each.start_unix_s - zero_unix_s) + each.length_s for each in earlier)
        by_date_s = round(boot.start_unix_s - zero_unix_s)
        if by_date_s > latest_s:  # The present date may be too early, and then the downtime is still right.
            by_date_s = next_start_s - round(boots[position + 1].start_unix_s - boot.start_unix_s)
        next_start_s = min(latest_s, max([by_date_s, *(end_s for end_s in ends_s if end_s <= latest_s)]))
        yield Placed(boot, next_start_s)


def overlapping(boots: Sequence[Boot], start_s: int, end_s: int) -> list[Placed]:
    """Returns the boots that reach into this period, the oldest first."""
    found = []
    for placed in place(boots):
        if placed.end_s <= start_s and placed.boot is not boots[-1]:
            break
        if placed.start_s < end_s:
            found.append(placed)
    return found[::-1]


def reboots(boots: Sequence[Boot], start_s: int, end_s: int) -> list[Reboot]:
    found, latest_first = [], place(boots)
    placed: Placed | None = next(latest_first)
    while placed and placed.start_s >= start_s:
        before = next(latest_first, None)
        if placed.boot.after and placed.start_s <= end_s:
            down_s = placed.start_s - before.end_s if before else None
            at_unix_s = boots[-1].start_unix_s + placed.start_s
            found.append(Reboot(at_unix_s, down_s, placed.boot.after == "outage"))
        placed = before
    return found[::-1]


def cutoff(boots: Sequence[Boot], kept_s: int) -> tuple[int, int]:
    """Returns the boot's number and the second in it that have this much uptime after them."""
    for boot in reversed(boots):
        if boot.length_s >= kept_s:
            return boot.number, boot.length_s - kept_s
        kept_s -= boot.length_s
    return boots[0].number, 0
