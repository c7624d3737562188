"""Moments as people type them: the values of --at and --since."""

import argparse
import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta

from rigd.cli import amounts
from rigd.model.times import Days, parse_clock

LONGEST_WAIT_DAYS = 366
LONGEST_AGE_S = 10 * 365 * 86_400
SINCE_HELP = "a length of time like 12h or 7d, or a moment like 22:00, yesterday or 2030-01-31"
_DAY = re.compile(r"[a-z]{3,9}|\d{4}-\d\d-\d\d")
_DAY_AND_TIME = re.compile(r"(?:([a-z]{3,9}|\d{4}-\d\d-\d\d)(?:[\s,]+(?:at\s+)?|(?<=\d)t))?(.+)")
_WITH_ZONE = re.compile(r"\d{4}-\d\d-\d\d[t ]\d\d:\d\d(:\d\d)?(z|[+-]\d\d:\d\d)")


def start_unix_s(value: str, now_unix_s: float | None = None) -> float:
    """Returns the next moment at which the local clock shows this time."""
    typed, now_unix_s = value.strip().lower(), now_unix_s or time.time()
    moments: list[float] = []
    with suppress(ValueError, OverflowError):
        moments = _find_moments(typed, date.fromtimestamp(now_unix_s), 1)
    if not moments:
        raise argparse.ArgumentTypeError(
            f"{value!r} is not a time; write it like 22:00, '10 pm', 'sat 8:00' or '2030-01-31 22:00'"
        )
    # 22:00 that is typed at 22:00:20 means now, and not tomorrow.
    coming = [each for each in moments if each >= now_unix_s // 60 * 60]
    if not coming or min(coming) > now_unix_s + LONGEST_WAIT_DAYS * 86_400:
        raise argparse.ArgumentTypeError(f"{value!r} must be in the future, and within a year")
    return min(coming)


def age_s(value: str, now_unix_s: float | None = None) -> float:
    """Returns how long ago a period starts. A time of day means its latest occurrence."""
    typed, now_unix_s = value.strip().lower(), now_unix_s or time.time()
    ages_s: list[float] = []
    if _DAY.fullmatch(typed) and typed not in ("noon", "midnight"):
        typed += " 0:00"
    with suppress(ValueError, OverflowError, argparse.ArgumentTypeError):
        if re.search(r":|noon|midnight|\d\s*[ap]\.?m", typed):
            ages_s = [now_unix_s - each for each in _find_moments(typed, date.fromtimestamp(now_unix_s), -1)]
        elif re.search("[a-z]", typed):  # A bare number could be hours, seconds or a time of day.
            ages_s = [amounts.duration_s(typed.removesuffix("ago"))]
    if not ages_s:
        raise argparse.ArgumentTypeError(f"{value!r} must be {SINCE_HELP}")
    if not (past_s := [each for each in ages_s if 0 < each <= LONGEST_AGE_S]):
        raise argparse.ArgumentTypeError(f"{value!r} must be in the past, and within ten years")
    return min(past_s)


def _find_moments(typed: str, today: date, direction: int) -> list[float]:
    """`direction` is 1 to look for a day from today on, and -1 to look back."""
    if _WITH_ZONE.fullmatch(typed):
        return [datetime.fromisoformat(typed.upper().replace("Z", "+00:00")).timestamp()]
    if not (parts := _DAY_AND_TIME.fullmatch(typed)):
        return []
    hour, minute, second = parse_clock(parts[2])
    local = (
        datetime(day.year, day.month, day.day) + timedelta(hours=hour, minutes=minute, seconds=second)
        for day in _find_days(parts[1], today, direction)
    )
    return [moment for each in local for moment in _moments_showing(each)]


def _moments_showing(local: datetime) -> list[float]:
    """A time occurs twice where the clocks go back. Where they skip 02:30, it is taken for 03:30."""
    first, second = (local.replace(fold=fold).timestamp() for fold in (0, 1))
    return [first, second] if second > first else [first]


def _find_days(word: str | None, today: date, direction: int) -> list[date]:
    week = [today + timedelta(days * direction) for days in range(8)]
    if word is None:
        return week[:2]
    if word in ("yesterday", "today", "tonight", "tomorrow"):
        return [today + timedelta((word == "tomorrow") - (word == "yesterday"))]
    if word[0].isdigit():
        return [date.fromisoformat(word)]
    return [day for day in week if day.weekday() in Days.parse(word).numbers]
