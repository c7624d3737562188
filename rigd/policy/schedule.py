"""What the schedules ask for at a moment.

They go by the clock on the wall, so the answer depends on nothing but the local day and time. That makes it
right across daylight saving, a restart and a jump of the clock.
"""

import functools
import time
from collections.abc import Callable

from msgspec.structs import replace

from rigd.base import text
from rigd.model.config import Schedule
from rigd.model.power import InForce
from rigd.model.times import DAY_MINUTES, WEEK_MINUTES

Schedules = tuple[Schedule, ...]


@functools.lru_cache(maxsize=2)
def _week(schedules: Schedules) -> list[InForce]:
    applying: list[tuple[int, ...]] = [()] * WEEK_MINUTES
    for number, each in enumerate(schedules):
        for minute in each.minutes:
            applying[minute] += (number,)
    joined = {numbers: _strictest([schedules[n] for n in numbers]) for numbers in set(applying)}
    return [joined[numbers] for numbers in applying]


def _strictest(schedules: list[Schedule]) -> InForce:
    limits = [each.limit for each in schedules if each.limit]
    # Watts and shares can be compared only for a given card.
    kinds = ([limit for limit in limits if limit.endswith("%") == is_share] for is_share in (False, True))
    prices = [each.price_per_kwh for each in schedules if each.price_per_kwh is not None]
    return InForce(
        tuple(str(min(kind, key=lambda limit: limit.watts(100) or 0)) for kind in kinds if kind),
        min((each.fan_max for each in schedules if each.fan_max), default=None),
        all(each.start_jobs for each in schedules),
        prices[-1] if prices else None,
    )


def _minute_of_week(unix_s: float) -> int:
    local = time.localtime(unix_s)
    return local.tm_wday * DAY_MINUTES + local.tm_hour * 60 + local.tm_min


def at(schedules: Schedules, unix_s: float) -> InForce:
    return _week(schedules)[_minute_of_week(unix_s)] if schedules else InForce()


def with_outlook(schedules: Schedules, unix_s: float, currency: str) -> InForce:
    """Returns what is in force, with when that ends and in words."""
    week, now = _week(schedules), at(schedules, unix_s)

    def first(holds: Callable[[InForce], bool]) -> float | None:
        if not any(map(holds, set(week))):
            return None
        start_s = int(unix_s) // 60 * 60
        minutes = range(start_s, start_s + (2 * WEEK_MINUTES + DAY_MINUTES) * 60, 60)
        return next((each for each in minutes if holds(week[_minute_of_week(each)])), None)

    until_unix_s = first(lambda later: later != now)
    parts = (
        now.limits and f"caps are at most {' and '.join(now.limits)}",
        now.fan_max_percent and f"fans are at most {now.fan_max_percent}%",
        not now.start_jobs and "no job starts",
        now.price_per_kwh is not None and f"a kWh costs {text.money(now.price_per_kwh, currency)}",
    )
    what = ", ".join(part for part in parts if isinstance(part, str)) or "nothing is in force"
    return replace(
        now,
        until_unix_s=until_unix_s,
        jobs_start_unix_s=None if now.start_jobs else first(lambda later: later.start_jobs),
        summary=f"Schedule: {until(until_unix_s)}, {what}.",
    )


def until(unix_s: float | None) -> str:
    return "all week" if unix_s is None else time.strftime("until %a %H:%M", time.localtime(unix_s))
