"""Figures and other people's text, made fit to print."""

import time
from collections.abc import Iterable, Mapping, Sequence

UNKNOWN = "-"


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot steer a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def unicode(text: str) -> str:
    """Escapes bytes that are not UTF-8. Names and arguments can be any bytes, and JSON takes only Unicode."""
    return text.encode(errors="backslashreplace").decode()


def complaint(program: str, cause: str, advice: str) -> str:
    """Formats an error as rigd and rigctl print it: the cause, then the next step."""
    return "\n".join(printable(line) for line in (f"{program}: {cause}", advice) if line)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [header, *(row if "".join(row).isprintable() else list(map(printable, row)) for row in rows)]
    layout = "  ".join(f"%-{max(map(len, column))}s" for column in zip(*cells, strict=True))
    return [(layout % tuple(row)).rstrip() for row in cells]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def figure(value: float | None, unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:,.0f}{unit}"


def size(count_bytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count_bytes >= scale:
            return f"{count_bytes / scale:,.1f} {unit}"
    return f"{count_bytes:.0f} B"


def gib(count_bytes: float) -> str:
    return (
        f"{round(count_bytes / 2**30, 1):,g} GiB"
        if count_bytes >= 2**30
        else f"{count_bytes / 2**20:.0f} MiB"
    )


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Returns words like 'job 3' or 'jobs 3-5'."""
    distinct = set(numbers)
    return f"{noun}s {ranges(distinct)}" if len(distinct) > 1 else f"{noun} {ranges(distinct)}"


def energy(joules: float) -> str:
    watt_hours = joules / 3600
    metric = (
        f"{joules:,.0f} J"
        if joules < 1e4
        else f"{joules / 1e3:,.0f} kJ"
        if joules < 1e7
        else f"{joules / 1e6:,.0f} MJ"
    )
    return (
        f"{metric} ({watt_hours:,.1f} Wh)"
        if watt_hours < 1000
        else f"{metric} ({watt_hours / 1000:,.2f} kWh)"
    )


def money(amount: float | None, currency: str) -> str:
    return UNKNOWN if amount is None else f"{amount:,.{4 if 0 < amount < 0.1 else 2}f} {currency}".strip()


def duration(seconds: float) -> str:
    if seconds < 0.01:
        return f"{seconds * 1000:.2f} ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 10 else 0}f} s"
    minutes, rest_s = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest_s} s"


def moment(unix_s: float) -> str:
    """Gives the local time, with the weekday within the coming six days and the date otherwise."""
    is_soon = -60 < unix_s - time.time() < 6 * 86_400
    return time.strftime("%a %H:%M" if is_soon else "%F %H:%M", time.localtime(unix_s))


def past_moment(unix_s: float, with_day: bool = False) -> str:
    """Gives the local time: by itself for today, with the weekday for the last six days, or with the date."""
    then, age_s = time.localtime(unix_s), time.time() - unix_s
    if then[:3] == time.localtime(unix_s + age_s)[:3] and not with_day:
        return time.strftime("%H:%M", then)
    return time.strftime("%a %H:%M" if -60 < age_s < 6 * 86_400 else "%F %H:%M", then)


def timestamp(unix_s: float) -> str:
    return time.strftime("%F %T", time.localtime(unix_s))


def period(seconds: float) -> str:
    """Gives a length of time in whole units, like '12 h' or '1 h 30 min'."""
    whole_s = round(seconds)
    return f"{whole_s} s" if whole_s < 60 else duration(whole_s).partition(" 0 ")[0]


def spans(numbers: Iterable[int]) -> list[list[int]]:
    """Returns the first and the last of each run of consecutive numbers."""
    found: list[list[int]] = []
    for number in numbers:
        if found and found[-1][1] == number - 1:
            found[-1][1] = number
        else:
            found.append([number, number])
    return found


def ranges(numbers: Iterable[int]) -> str:
    """Writes 0, 1, 2, 5 as '0-2,5', which --gpus reads back."""
    runs = spans(sorted(numbers))
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def variables(env: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in env.items())


def model(name: str | None) -> str:
    return name.removeprefix("NVIDIA ").removeprefix("GeForce ") if name else UNKNOWN


def link(gen: int | None, width: int | None) -> str:
    if gen is None and width is None:
        return UNKNOWN
    return f"Gen{gen or '?'} x{width or '?'}"
