"""Joules from readings, and what to say after the machine went down."""

import datetime
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rigd.base import text
from rigd.model.config import J_PER_KWH, Config
from rigd.model.energy import Draw, Mark, Outage, Used
from rigd.model.health import Finding
from rigd.policy import schedule

LONGEST_GAP_S = 60  # Across a gap up to this long, the draw at both ends stands for the time between.
MOST_CARD_W = 2000
COUNTER_PERIOD_S = 0.5  # a working counter moves well within this


@dataclass(frozen=True)
class Span:
    """What a card used between two readings."""

    start: float
    end: float
    energy_j: float | None
    start_w: float | None
    end_w: float | None

    def within_j(self, start: float, end: float) -> float | None:
        """Returns the energy that falls between `start` and `end`.

        Before and after that time, the card is taken to have drawn what was read at the span's ends.
        """
        if end <= self.start or start >= self.end:
            return 0
        if self.energy_j is None:
            return None
        mean_w = self.energy_j / (self.end - self.start)
        before_j = max(0, start - self.start) * min(self.start_w or mean_w, mean_w)
        after_j = max(0, self.end - end) * min(self.end_w or mean_w, mean_w)
        return self.energy_j - before_j - after_j


def span(before: Mark, after: Mark) -> Span:
    """Returns what a card used between two readings.

    It goes by the card's counter, or by its draw if it has no counter or that was reset or has jumped.
    """
    seconds = after.at - before.at
    energy_j = None
    if before.energy_j is not None and after.energy_j is not None:
        counted_j = after.energy_j - before.energy_j
        if 0 < counted_j <= MOST_CARD_W * (seconds + 1) or (counted_j == 0 and seconds < COUNTER_PERIOD_S):
            energy_j = counted_j
    if energy_j is None and before.power_w and after.power_w and seconds <= LONGEST_GAP_S:
        energy_j = (before.power_w + after.power_w) / 2 * seconds
    return Span(before.at, after.at, energy_j, before.power_w, after.power_w)


def by_day(start_unix_s: float, end_unix_s: float) -> Iterator[tuple[str, float]]:
    """Yields each local day in a stretch of time, with the seconds that fall on it."""
    while start_unix_s < end_unix_s:
        day = datetime.date.fromtimestamp(start_unix_s)
        midnight_unix_s = time.mktime((day + datetime.timedelta(days=1)).timetuple())
        until_unix_s = min(end_unix_s, max(midnight_unix_s, start_unix_s + 1))
        yield day.isoformat(), until_unix_s - start_unix_s
        start_unix_s = until_unix_s


def priced(
    config: Config, start_unix_s: float, end_unix_s: float, mean_w: float
) -> Iterator[tuple[str, Used]]:
    """Yields a steady draw's energy in pieces, each with its local day and at the price of its time."""
    varies = any(each.price_per_kwh is not None for each in config.schedules)
    for day, seconds in by_day(start_unix_s, end_unix_s):
        day_end_unix_s = start_unix_s + seconds
        while start_unix_s < day_end_unix_s:
            until_unix_s = min(day_end_unix_s, (start_unix_s // 60 + 1) * 60 if varies else math.inf)
            price = schedule.at(config.schedules, start_unix_s).price_per_kwh if varies else None
            price = config.energy.price_per_kwh if price is None else price
            energy_j = mean_w * (until_unix_s - start_unix_s)
            yield (
                day,
                Used(energy_j, 0, energy_j)
                if price is None
                else Used(energy_j, energy_j / J_PER_KWH * price),
            )
            start_unix_s = until_unix_s


def has_moved(saved: Draw, now: Draw) -> bool:
    """Returns True if the draw on disk would mislead, should the power fail now."""
    pairs = [(saved.cards_w, now.cards_w)]
    pairs += (
        (a.draw_w, b.draw_w)
        for a, b in zip((*saved.circuits, *saved.psus), (*now.circuits, *now.psus), strict=False)
    )
    return any(abs((a or 0) - (b or 0)) > max(25, 0.05 * (a or 0)) for a, b in pairs)


def outage_finding(outage: Outage, has_held_jobs: bool) -> Finding:
    return Finding(
        "outage",
        "warn" if has_held_jobs else "info",
        (),
        describe_outage(outage),
        "If a circuit or supply was near its budget or the load had just risen, lower the caps or lock the "
        "clocks. Otherwise read the end of the last boot's log with `journalctl -b -1`.",
        "The jobs that were running are held until `rigctl retry` or `rigctl cancel`."
        if has_held_jobs
        else None,
        outage.readings,
    )


def describe_outage(outage: Outage) -> str:
    draw = outage.last_draw
    groups = (
        f"{kind} {group.name} {text.figure(group.draw_w, ' W')} of {group.budget_w:,.0f} W"
        for kind, budgets in (("circuit", draw.circuits), ("supply", draw.psus))
        for group in budgets
    )
    draws = ", ".join((*groups, f"all cards {text.figure(draw.cards_w, ' W')}"))
    when = text.timestamp(draw.at_unix_s)
    ids = text.ranges(outage.job_ids)
    jobs = f"job {ids} was" if len(outage.job_ids) == 1 else f"jobs {ids} were" if ids else "no job was"
    return f"The machine went down without warning while {jobs} running. Last known draw, at {when}: {draws}."
