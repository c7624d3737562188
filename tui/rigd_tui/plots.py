"""Graphs over time, as lines of text."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from rigd.base import text
from rigd_tui import ink
from rigd_tui.ink import Line, Tone

Series = Sequence[float | None]
LEAST_HEIGHT = 4
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_AXIS_WIDTH = 6


@dataclass(frozen=True)
class Plot:
    title: str
    values: Series  # There is one for each second, the oldest first.
    tone: Tone
    now: Line = field(default_factory=list)
    top: float = 1  # the scale reaches at least this
    bottom: float = 0
    limit: float | None = None  # It is drawn as a line.
    ends: tuple[str, str] | None = None  # The labels of an axis that is not time.


def total(many: Sequence[Series]) -> list[float | None]:
    """Adds up the values that are known at each moment."""
    known = ([value for value in moment if value is not None] for moment in zip(*many, strict=True))
    return [sum(values) if values else None for values in known]


def resample(values: Series, width: int) -> list[float | None]:
    """Returns the highest of each column's values, so that a short peak stays in sight."""
    columns = []
    for column in range(width):
        first = column * len(values) // width
        part = values[first : max(first + 1, (column + 1) * len(values) // width)]
        columns.append(max((value for value in part if value is not None), default=None))
    return columns


def draw(plot: Plot, width: int, height: int) -> list[Line]:
    rows, columns = height - 2, resample(plot.values, max(1, width - _AXIS_WIDTH))
    top = max(plot.top, plot.limit or plot.top, *(value for value in columns if value is not None))
    reach = top - plot.bottom or 1
    # A known zero keeps a sliver, which tells it from a gap.
    eighths = [0 if v is None else max(1, round((v - plot.bottom) / reach * rows * 8)) for v in columns]
    limit_row = math.ceil((plot.limit - plot.bottom) / reach * rows) - 1 if plot.limit else None
    rule = "▔" if plot.limit == top else "┄"
    lines = [ink.heading(plot.title, width, plot.now)]
    for row in reversed(range(rows)):
        label = top if row == rows - 1 else plot.bottom if row == 0 else None
        line = ink.span(("" if label is None else _number(label)).rjust(_AXIS_WIDTH - 1) + " ", "dim")
        cells = "".join(_EIGHTHS[min(8, max(0, level - row * 8))] for level in eighths)
        if row == limit_row:
            runs = re.findall(" +|[^ ]+", cells)
            line += [(rule * len(run), "warn") if run.isspace() else (run, plot.tone) for run in runs]
        else:
            line.append((cells, plot.tone))
        lines.append(line)
    first, last = plot.ends or (f"{len(plot.values) // 60} min ago", "now")
    return [*lines, ink.spread(ink.span(" " * _AXIS_WIDTH + first, "dim"), ink.span(last, "dim"), width)]


def _number(value: float) -> str:
    return f"{value:.2g}" if value < 10 else text.figure(value).replace(",", "")


def grid(plots: Sequence[Plot], width: int, height: int) -> list[Line]:
    """Draws the plots in rows, as near to a graph's usual shape as it can. Returns [] if they do not fit."""
    shapes = [
        (across, math.ceil(len(plots) / across))
        for across in range(1, len(plots) + 1)
        if width // across >= 28 and height // math.ceil(len(plots) / across) >= LEAST_HEIGHT
    ]
    if not shapes:
        return []
    across, down = min(
        shapes, key=lambda s: (s[0] * s[1] - len(plots), abs(math.log(width / s[0] / (height / s[1]) / 6)))
    )
    each_width, lines = (width + 2) // across - 2, []
    for first in range(0, len(plots), across):
        drawn = [draw(plot, each_width, height // down) for plot in plots[first : first + across]]
        lines += [
            ink.join((ink.fit(p, each_width) for p in parts), "  ") for parts in zip(*drawn, strict=True)
        ]
    return lines
