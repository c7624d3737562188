"""The graphs of the stored readings, and the period that they show."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.interpolation import interpolate
from rigd_tui import cells, ink
from rigd_tui.feed import Query
from rigd_tui.ink import Line, Tone
from rigd_tui.plots import Ends, Plot, Series, Trace
from rigd_tui.timeaxis import DAY_S, TimeAxis

if TYPE_CHECKING:
    from rigd.client import records
    from rigd_tui.rig import CardView

SPANS_S = (120, 600, 3600, 6 * 3600, DAY_S, 7 * DAY_S, 30 * DAY_S)
MOST_POINTS = 720
CURVE_C = range(20, 101)


@dataclass
class Period:
    span_s: int = SPANS_S[0]
    until_unix_s: float | None = None  # None follows the present.

    def zoom(self, by: int) -> None:
        self.span_s = SPANS_S[(SPANS_S.index(self.span_s) + by) % len(SPANS_S)]

    def shift(self, direction: int) -> None:
        until_unix_s = (self.until_unix_s or time.time()) + direction * self.span_s / 2
        self.until_unix_s = until_unix_s if until_unix_s < time.time() - self.span_s / 4 else None

    def query(self, gpus: str) -> Query:
        asked = {
            "gpus": gpus,
            "seconds": self.span_s,
            "until_unix_s": self.until_unix_s,
            "points": MOST_POINTS,
        }
        return Query("history", 60 if self.until_unix_s else min(60, self.span_s // SPANS_S[0]), asked)


def _with_peak(means: Series, peaks: Series, tone: Tone) -> list[Trace]:
    behind = [] if list(peaks) == list(means) else [Trace(peaks, "faint", is_peak=True)]
    return [*behind, Trace(means, tone)]


def _under_limit(means: Series, peaks: Series, limits: Series, tone: Tone) -> list[Trace]:
    *behind, main = _with_peak(means, peaks, tone)
    return [*behind, Trace(limits, "warn", is_dotted=True, is_peak=True), main]


def power(
    title: str, history: records.History, readings: records.Readings, aside: Line, tone: Tone = "accent"
) -> Plot:
    traces = _under_limit(readings["power_w"], readings["peak_power_w"], readings["peak_limit_w"], tone)
    return Plot(title, traces, TimeAxis(history, readings), aside, reach=(0, 10))


def load(title: str, history: records.History, readings: records.Readings, aside: Line) -> Plot:
    return Plot(
        title, [Trace(readings["utilization_percent"], "ok")], TimeAxis(history, readings), aside, (0, 100)
    )


def budget(history: records.History, own: records.BudgetHistory, aside: Line) -> Plot:
    traces = _under_limit(own["draw_w"], own["peak_draw_w"], own["budget_w"], "accent")
    return Plot(own["name"], traces, TimeAxis(history, history["total"]), aside)


def of_card(card: CardView, history: records.History, own: records.Readings) -> list[Plot]:
    """Returns a card's graphs, with those that a small screen leaves out last."""
    axis, memory = TimeAxis(history, own), card["memory_total_bytes"] or 2**30
    used_gib = [each and each / 2**30 for each in own["peak_memory_used_bytes"]]
    ways: tuple[tuple[str, float | None, Tone], ...] = (
        ("in", card["pcie_rx_gb_per_s"], "cool"),
        ("out", card["pcie_tx_gb_per_s"], "accent"),
    )
    errors = [each for each in own["link_errors"] if each is not None]
    heat = _with_peak(own["temperature_c"], own["peak_temperature_c"], "warn")
    return [
        power("Power, W", history, own, cells.draw(card)),
        Plot("Temperature, °C", heat, axis, cells.temperature(card), (20, 80)),
        load("Load, %", history, own, cells.figure(card["utilization_percent"], "%")),
        Plot(
            "Memory, GiB",
            [Trace(used_gib, "cool", is_peak=True)],
            axis,
            cells.memory(card),
            (0, memory / 2**30),
        ),
        Plot(
            "Fan, %",
            [Trace(own["fan_percent"], "cool")],
            axis,
            cells.figure(card["fan_percent"], "%"),
            (0, 100),
        ),
        Plot(
            "PCIe, GB/s",
            [Trace(own["pcie_tx_gb_per_s"], "accent"), Trace(own["pcie_rx_gb_per_s"], "cool")],
            axis,
            ink.join(([*ink.span(f"{word} ", tone), *cells.rate(rate)] for word, rate, tone in ways), " "),
        ),
        Plot(
            "Clock, MHz",
            [Trace(own["sm_clock_mhz"], "ok")],
            axis,
            cells.figure(card["sm_clock_mhz"]),
            (0, 1000),
        ),
        Plot(
            "Link errors",
            [Trace(own["link_errors"], "fail" if any(errors) else "dim", is_peak=True)],
            axis,
            ink.span(f"{text.figure(sum(errors))} in all" if errors else text.UNKNOWN),
            (0, 4),
        ),
    ]


def fan_curve(card: CardView, curve: Sequence[Sequence[float]], most_percent: int | None) -> Plot:
    """Draws the speed over the temperature, and marks where the card is now."""
    speeds = [interpolate(curve, each_c) for each_c in CURVE_C]
    ceiling = [Trace([most_percent] * len(speeds), "warn", is_dotted=True)] if most_percent else []
    now_c, percent = card["temperature_c"], card["fan_percent"]
    spot = None if now_c is None or percent is None else ((now_c - CURVE_C[0]) / len(CURVE_C), percent)
    ends = Ends(f"{CURVE_C[0]} °C", f"{CURVE_C[-1]} °C")
    return Plot("Fan curve, %", [*ceiling, Trace(speeds, "cool")], ends, reach=(0, 100), spot=spot)
