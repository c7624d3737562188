"""Times of day and days of the week, as people write them."""

import re

DAY_MINUTES = 24 * 60
WEEK_MINUTES = 7 * DAY_MINUTES
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIME = re.compile(r"([0-9]{1,2})(?:[:.h]([0-9]{2})(?::([0-9]{2}))?)?\s*(?:([ap])\.?m\.?)?")
_NAMED_TIMES = {"midnight": "0:00", "noon": "12:00"}
_NAMED_DAYS = {"weekdays": "mon-fri", "weekend": "sat-sun", "weekends": "sat-sun"}


def parse_clock(value: object) -> tuple[int, int, int]:
    """Returns the hour, the minute and the second. The hour is 24 for 24:00."""
    typed = str(value).strip().lower()
    if match := _TIME.fullmatch(_NAMED_TIMES.get(typed, typed)):
        (hour, minute, second), half = (int(part or 0) for part in match.groups()[:3]), match[4]
        if max(minute, second) < 60 and (1 <= hour <= 12 if half else (hour, minute, second) <= (24, 0, 0)):
            return hour % 12 + (12 if half == "p" else 0) if half else hour, minute, second
    raise ValueError(f'{typed!r} is no time of day; write it like "22:00" or "10 pm"')


class TimeOfDay(str):
    """A local time, like '22:00'."""

    @classmethod
    def parse(cls, value: object) -> "TimeOfDay":
        hour, minute, second = parse_clock(value)
        if second:
            raise ValueError(f'{str(value)!r} must be a whole minute; write it like "22:00" or "10 pm"')
        return cls(f"{hour % 24:02}:{minute:02}")

    @property
    def minutes(self) -> int:
        return int(self[:2]) * 60 + int(self[3:])


class Days(str):
    """A day of the week like 'mon', or a span like 'mon-fri'."""

    @classmethod
    def parse(cls, value: object) -> "Days":
        typed = str(value).strip().lower()
        ends = [_number(word) for word in re.split(r"\s*[-\u2013]\s*", _NAMED_DAYS.get(typed, typed))]
        if None in ends or len(ends) > 2:
            raise ValueError(f'{value!r} is no day of the week; write it like "mon" or "mon-fri"')
        return cls("-".join(WEEKDAYS[end or 0][:3] for end in ends))

    @property
    def numbers(self) -> list[int]:
        """Returns the days, with 0 for Monday."""
        first, last = _number(self[:3]) or 0, _number(self[-3:]) or 0
        return [(first + step) % 7 for step in range((last - first) % 7 + 1)]


def _number(word: str) -> int | None:
    return next((number for number, day in enumerate(WEEKDAYS) if word[1:] and day.startswith(word)), None)
