"""The value of --at."""

import argparse
import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta

from rigd.model.times import Days, parse_clock

LONGEST_WAIT_DAYS = 366
_DAY_AND_TIME = re.compile(r"(?:([a-z]{3,9}|\d{4}-\d\d-\d\d)(?:[\s,]+(?:at\s+)?|(?<=\d)t))?(.+)")
_WITH_ZONE = re.compile(r"\d{4}-\d\d-\d\d[t ]\d\d:\d\d(:\d\d)?(z|[+-]\d\d:\d\d)")


def parse(value: str, now_unix_s: float | None = None) -> float:
    """Returns the next moment at which the local clock shows this time."""
    typed, now_unix_s = value.strip().lower(), now_unix_s or time.time()
    moments: list[float] = []
    with suppress(ValueError, OverflowError):
        moments = _find_moments(typed, date.fromtimestamp(now_unix_s))
    if not moments:
        raise argparse.ArgumentTypeError(
            f"{value!r} is not a time; write it like 22:00, '10 pm', 'sat 8:00' or '2030-01-31 22:00'"
        )
    # 22:00 that is typed at 22:00:20 means now, and not tomorrow.
    coming = [each for each in moments if each >= now_unix_s // 60 * 60]
    if not coming or min(coming) > now_unix_s + LONGEST_WAIT_DAYS * 86_400:
        raise argparse.ArgumentTypeError(f"{value!r} must be in the future, and within a year")
    return min(coming)


def _find_moments(typed: str, today: date) -> list[float]:
    if _WITH_ZONE.fullmatch(typed):
        return [datetime.fromisoformat(typed.upper().replace("Z", "+00:00")).timestamp()]
    if not (parts := _DAY_AND_TIME.fullmatch(typed)):
        return []
    hour, minute, second = parse_clock(parts[2])
    local = (
        datetime(day.year, day.month, day.day) + timedelta(hours=hour, minutes=minute, seconds=second)
        for day in _find_days(parts[1], today)
    )
    return [moment for each in local for moment in _moments_showing(each)]


def _moments_showing(local: datetime) -> list[float]:
    """A time occurs twice where the clocks go back. Where they skip 02:30, it is taken for 03:30."""
    first, second = (local.replace(fold=fold).timestamp() for fold in (0, 1))
    return [first, second] if second > first else [first]


def _find_days(word: str | None, today: date) -> list[date]:
    week = [today + timedelta(days) for days in range(8)]
    if word is None:
        return week[:2]
    if word in ("today", "tonight", "tomorrow"):
        return [week[word == "tomorrow"]]
    if word[0].isdigit():
        return [date.fromisoformat(word)]
    return [day for day in week if day.weekday() in Days.parse(word).numbers]
