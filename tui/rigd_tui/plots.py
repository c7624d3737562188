"""Line graphs in Braille dots, as lines of text.

textual-plot and plotext spend four rows or more on a graph's frame, and a page of 24 rows has six graphs.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rigd_tui import ink
from rigd_tui.ink import Line, Tone

Series = Sequence[float | None]
LEAST_HEIGHT = 5  # The title, two rows of dots, the axis and its labels.
LEAST_WIDTH = 24
GUTTER = 6  # The width of the scale.
_DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))  # The left and the right column, bottom first.
_CELLS = [" ", *(chr(0x2800 + dots) for dots in range(1, 256))]


class Axis(Protocol):
    """The two rows below a graph."""

    def rule(self, width: int) -> Line: ...
    def labels(self, width: int) -> Line: ...


class Ends(NamedTuple):
    """An axis with a label at each end."""

    first: str
    last: str

    def rule(self, width: int) -> Line:
        return ink.span("─" * width, "faint")

    def labels(self, width: int) -> Line:
        return ink.spread(
            ink.span(" " * GUTTER + self.first, "dim"), ink.span(self.last, "dim"), GUTTER + width
        )


class Trace(NamedTuple):
    values: Series  # None is a gap.
    tone: Tone
    is_dotted: bool = False
    is_peak: bool = False  # True if a column shows the highest of its values, and not their mean.


@dataclass(frozen=True)
class Plot:
    title: str
    traces: Sequence[Trace]  # Where they cross, the last one's tone shows.
    axis: Axis
    aside: Line = field(default_factory=list)
    reach: Sequence[float] = (0, 1)  # The scale includes these values.
    spot: tuple[float, float] | None = None  # A marked point: its share of the width, and its value.

    def extremes(self) -> tuple[float, float]:
        known = [value for trace in self.traces for value in trace.values if value is not None]
        return min([*known, *self.reach]), max([*known, *self.reach])


def round_ticks(low: float, high: float, most_steps: int) -> list[float]:
    """Returns round values, evenly spaced, that enclose the range."""
    high = high if high > low else low + (abs(low) or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / most_steps))
    for step in (unit * factor for factor in (1, 2, 2.5, 5, 10, 20)):
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        if last - first <= most_steps:
            break
    return [number * step for number in range(first, last + 1)]


def _resample(trace: Trace, width: int) -> list[float | None]:
    values, columns = trace.values, list[float | None]()
    if len(values) <= width:
        return [values[column * len(values) // width] for column in range(width)] if values else []
    for column in range(width):
        part = values[column * len(values) // width : (column + 1) * len(values) // width]
        known = [value for value in part if value is not None]
        columns.append(None if not known else max(known) if trace.is_peak else sum(known) / len(known))
    return columns


def _draw_traces(plot: Plot, low: float, high: float, width: int, rows: int) -> list[Line]:
    """Returns the rows from the bottom up."""
    dots = [[0] * width for _ in range(rows)]
    tones: list[list[Tone]] = [["plain"] * width for _ in range(rows)]
    per_unit = (4 * rows - 1) / (high - low)
    for trace in plot.traces:
        before = None
        for x, value in enumerate(_resample(trace, 2 * width)):
            y = None if value is None else round((value - low) * per_unit)
            if y is not None and not (trace.is_dotted and x % 2):
                towards = y if before is None or trace.is_dotted else before
                for each in range(y, towards, 1 if towards > y else -1) or (y,):
                    row, column = each // 4, x // 2
                    if tones[row][column] == "faint" != trace.tone:  # A line in the background gives way.
                        dots[row][column] = 0
                    dots[row][column] |= _DOTS[x % 2][each % 4]
                    tones[row][column] = trace.tone
            before = y
    cells = [[_CELLS[each] for each in row] for row in dots]
    if plot.spot:
        row = min(rows - 1, max(0, round((plot.spot[1] - low) * per_unit) // 4))
        column = min(width - 1, max(0, int(plot.spot[0] * width)))
        cells[row][column], tones[row][column] = "●", "warn"
    return [ink.from_cells(*both) for both in zip(cells, tones, strict=True)]


def _label_rows(ticks: Sequence[float], rows: int) -> dict[int, str]:
    """Labels both ends, and as many evenly spaced ticks between them as have a free row around them."""
    spans = len(ticks) - 1
    every = next(
        n for n in range(1, spans + 1) if n == spans or (not spans % n and (rows - 1) * n >= 2 * spans)
    )
    return {
        round((4 * rows - 1) * number / spans) // 4: _format_tick(ticks[number])
        for number in range(0, spans + 1, every)
    }


def _format_tick(value: float) -> str:
    for scale, suffix in ((1e9, "G"), (1e6, "M")):
        if abs(value) >= scale:
            return f"{value / scale:g}{suffix}"
    return f"{value / 1e3:g}k" if abs(value) >= 1e4 else f"{value:g}"


def draw(plot: Plot, width: int, height: int, extremes: tuple[float, float] | None = None) -> list[Line]:
    """`extremes` sets the scale, where several plots share one."""
    rows = height - 3
    ticks = round_ticks(*extremes or plot.extremes(), most_steps=min(6, max(4, (rows - 1) // 2)))
    labels = _label_rows(ticks, rows)
    gutter = max(GUTTER, 1 + max(map(len, labels.values())))
    inner = max(1, width - gutter)
    traces, indent = _draw_traces(plot, ticks[0], ticks[-1], inner, rows), ink.span(" " * (gutter - GUTTER))
    return [
        ink.heading(
            plot.title, width, plot.aside if ink.width_of(plot.aside) + len(plot.title) + 2 < width else []
        ),
        *(
            [
                *ink.span(labels.get(row, "").rjust(gutter - 1), "dim"),
                *ink.span("┤" if row in labels else "│", "faint"),
                *traces[row],
            ]
            for row in reversed(range(rows))
        ),
        [*ink.span("└".rjust(gutter), "faint"), *plot.axis.rule(inner)],
        [*indent, *plot.axis.labels(inner)],
    ]


def grid(
    plots: Sequence[Plot], width: int, height: int, one_scale: bool = False, least_rows: int = 2
) -> list[Line]:
    """Draws the plots in rows, as near to a graph's usual shape as it can. Returns [] if they do not fit.

    They cover the same time, so only the last row has labels below its axis.
    """
    shapes = [
        (across, down)
        for across in range(1, len(plots) + 1)
        if (width + 2) // across - 2 >= LEAST_WIDTH
        and (height - 1) // (down := math.ceil(len(plots) / across)) >= least_rows + 2
    ]
    if not shapes:
        return []
    across, down = min(
        shapes, key=lambda s: (s[0] * s[1] - len(plots), abs(math.log(width / s[0] / (height / s[1]) / 6)))
    )
    ends = list(itertools.chain.from_iterable(plot.extremes() for plot in plots)) if one_scale else []
    each_width, lines = (width + 2) // across - 2, list[Line]()
    each_height, extremes = (height - 1) // down + 1, (min(ends), max(ends)) if ends else None
    for first in range(0, len(plots), across):
        drawn = [draw(plot, each_width, each_height, extremes) for plot in plots[first : first + across]]
        lines[-1:] = [
            ink.join((ink.fit(part, each_width) for part in parts), "  ")
            for parts in zip(*drawn, strict=True)
        ]
    return lines
