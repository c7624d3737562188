"""Sizes, durations and lists of jobs, as people type them."""

import re
from argparse import ArgumentTypeError

MOST_IDS = 100_000
_NUMBER = r"([0-9]{1,9}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})"
_UNITS_S = {
    name: seconds
    for seconds, names in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86_400, "d day days"),
        (604_800, "w week weeks"),
    )
    for name in names.split()
}


def size_bytes(value: str) -> int:
    """Reads a size, in which G is 2^30, as cards and memory are sold."""
    match = re.fullmatch(_NUMBER + r"\s*([mgt])(?:i?b)?", value.strip().lower())
    count = round(float(match[1]) * 1024 ** (2 + "mgt".index(match[2]))) if match else 0
    if not 1 <= count <= 2**50:
        raise ArgumentTypeError(f"{value!r} is no size; write it with its unit, like 6G or 512M")
    return count


def duration_s(value: str) -> float:
    word, seconds = value.strip().lower(), 0.0
    parts = re.findall(_NUMBER + r"\s*([a-z]+)\s*", word)
    if re.fullmatch(_NUMBER, word):
        seconds = float(word)
    elif clock := re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])", word):
        seconds = sum(
            int(count) * unit for count, unit in zip(clock.groups("0"), (86_400, 3600, 60, 1), strict=True)
        )
    elif "".join(map("".join, parts)) == "".join(word.split()) and all(unit in _UNITS_S for _, unit in parts):
        seconds = sum(float(count) * _UNITS_S[unit] for count, unit in parts)
    if not 0 < seconds <= 1e9:
        raise ArgumentTypeError(f"{value!r} is no duration; write it like 90s, 30m, 1h30m, 3d or 1:30:00")
    return seconds


def job_ids(value: str) -> list[int]:
    found: list[int] = []
    for item in value.split(","):
        span = re.fullmatch(r"\s*([0-9]{1,17})(?:-([0-9]{1,17}))?\s*", item)
        ids = range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0)
        if not ids or ids[0] < 1 or len(found) + len(ids) > MOST_IDS:
            raise ArgumentTypeError(f"{value!r} is no job's id; write it like 12, or 12-15,20 for several")
        found += ids
    return found


def priority(value: str) -> int:
    if not (re.fullmatch(r"[-+]?[0-9]{1,4}", value.strip()) and abs(int(value)) <= 1000):
        raise ArgumentTypeError(f"{value!r} is no priority; give -1000 to 1000, where higher starts sooner")
    return int(value)
