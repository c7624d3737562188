"""Every card in a row, with budgets, running jobs and health below, and graphs in any room that is left."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal

from rigd.base import text
from rigd.client import rows
from rigd_tui import cells, graphs, ink, plots
from rigd_tui.feed import Query
from rigd_tui.ink import Line, Tone
from rigd_tui.keys import bindings
from rigd_tui.pages.page import GRAPH_KEYS, OPEN_CARD, CardsPage
from rigd_tui.widgets.canvas import Canvas
from rigd_tui.widgets.table import Column, Table

if TYPE_CHECKING:
    from rigd.client import records
    from rigd_tui.rig import CardView

    Figure = Callable[[CardView], float | None]

MOST_CARD_GRAPHS = 8
HOST_FROM_WIDTH = 150
PANEL_ROWS = range(5, 10)


def _meter(part: Figure, whole: Figure, tone: Tone, drop: int) -> Column[CardView]:
    def draw(card: CardView, width: int) -> Line:
        return ink.bar(cells.share(part(card), whole(card)), width, tone)

    return Column("", sized=draw, width=5, fill=1, drop=drop, gap=1, key=part)


def card_table(columns: Sequence[Column[CardView]], empty: str, id: str) -> Table[CardView]:
    return Table(columns, lambda card: card["bus_id"], empty, id, trouble=lambda card: card["trouble"])


CARD_COLUMNS: tuple[Column[CardView], ...] = (
    Column("", lambda card: cells.mark(card["trouble"]), 1, gap=0, key=lambda card: card["trouble"]),
    Column(
        "#", lambda card: cells.figure(card["index"]), 2, right=True, key=lambda card: card["index"], gap=1
    ),
    Column("CARD", cells.card_name, most=20),
)
COLUMNS: tuple[Column[CardView], ...] = (
    *CARD_COLUMNS,
    Column("MODEL", lambda card: ink.span(text.model(card["model"]), "dim"), most=14, drop=4),
    Column("STATE", lambda card: cells.state(card["state"]), most=12),
    Column(
        "LOAD",
        lambda c: cells.figure(c["utilization_percent"], "%"),
        right=True,
        key=lambda card: card["utilization_percent"],
    ),
    _meter(lambda card: card["utilization_percent"], lambda _: 100, "ok", drop=3),
    Column("MEM GiB", cells.memory, right=True, key=lambda card: card["memory_used_bytes"]),
    _meter(lambda card: card["memory_used_bytes"], lambda card: card["memory_total_bytes"], "cool", drop=5),
    Column("TEMP", cells.temperature, right=True, key=lambda card: card["temperature_c"], gap=1),
    Column("WATTS", cells.draw, 8, right=True, key=lambda card: card["power_w"], gap=1),
    _meter(lambda card: card["power_w"], lambda card: card["limit_w"], "accent", drop=2),
    Column(
        "FAN",
        lambda c: cells.figure(c["fan_percent"], "%"),
        4,
        right=True,
        key=lambda c: c["fan_percent"],
        drop=6,
    ),
    Column(
        "MHz",
        lambda c: cells.figure(c["sm_clock_mhz"]),
        5,
        right=True,
        key=lambda c: c["sm_clock_mhz"],
        drop=7,
    ),
    Column("LINK", cells.link, 9, most=11),
    Column(
        "GB/s",
        lambda c: cells.rate(cells.measured_gb_per_s(c)),
        right=True,
        key=cells.measured_gb_per_s,
        gap=1,
    ),
    Column("JOB", cells.tenants, 9, most=16, fill=3),
)


class Overview(CardsPage):
    TITLE = "Overview"
    KEYS = (OPEN_CARD, *CardsPage.KEYS, *GRAPH_KEYS)
    BINDINGS: ClassVar[list[BindingType]] = bindings(GRAPH_KEYS)

    def compose(self) -> ComposeResult:
        self._table = card_table(COLUMNS, "No cards. The Health page says why.", "cards")
        self._graphs = Canvas(self._draw_graphs, "graphs")
        self._totals = Canvas(self._draw_totals, "totals")
        yield self._totals
        yield self._table
        yield self._graphs
        with Horizontal(id="panels") as self._panels:
            yield Canvas(self._draw_budgets, "budgets")
            yield Canvas(self._draw_jobs, "running")
            yield Canvas(self._draw_health, "findings")

    def enter(self) -> None:
        super().enter()
        self._table.select(self.shared.bus_id)

    def fill(self) -> None:
        rig = self.rig
        self._table.show(rig.cards)
        wanted = 1 + max(len(rig.budgets), len(rig.status["running_jobs"]), 3 * len(rig.troubles))
        self._totals.styles.height = totals_rows = 2 if rig.status["schedule"] else 1
        spare = self.room.height - 1 - totals_rows - max(1, len(rig.cards))
        panel_rows = max(PANEL_ROWS[0], min(wanted, spare, PANEL_ROWS[-1]))
        self._graphs.display = spare - panel_rows > plots.LEAST_HEIGHT
        self._table.styles.height = len(rig.cards) + 2 if self._graphs.display else "1fr"
        self._panels.styles.height = panel_rows if self._graphs.display else max(panel_rows, spare - 1)

    def queries(self) -> Sequence[Query]:
        gpus = "all" if len(self.rig.cards) <= MOST_CARD_GRAPHS else "none"
        return [self.shared.period.query(gpus)] if self._graphs.display and self.rig.cards else []

    def on_table_moved(self) -> None:
        if card := self._table.current:
            self.shared.bus_id = card["bus_id"]

    def on_table_chosen(self) -> None:
        self.on_table_moved()
        self.post_message(self.Open("Card"))

    def chosen_ids(self) -> Sequence[str]:
        return [self._table.current["bus_id"]] if self._table.current else []

    def _draw_totals(self, width: int, _height: int) -> list[Line]:
        cards, status = self.rig.cards, self.rig.status
        states = Counter(card["state"] for card in cards).most_common()
        counts = [ink.span(text.counted(len(cards), "card"), "bold")]
        counts += ([*ink.span(f"{count} "), *cells.state(name)] for name, count in states)
        for severity in ("fail", "warn"):  # their rows may be out of view
            if sick := [c["index"] for c in cards if c["trouble"] == severity and c["index"] is not None]:
                symbol, tone = cells.MARKS[severity]
                counts.append(ink.span(f"{symbol} {text.numbered('card', sick)}", tone))
        hottest = max(cards, key=lambda card: card["temperature_c"] or 0, default=None)
        figures = (
            *(_host(status["host"]) if status["host"] and width >= HOST_FROM_WIDTH else ()),
            cells.figure(self.rig.draw_w, " W", "bold"),
            [*ink.span("hottest ", "dim"), *cells.temperature(hottest)] if hottest and width >= 100 else [],
            ink.span(f"driver {status['driver_version'] or text.UNKNOWN}", "dim") if width >= 100 else [],
        )
        totals = ink.spread(ink.join(counts), ink.join(figures), width)
        return (
            [totals, ink.fit(ink.span(schedule["summary"], "cool"), width)]
            if (schedule := status["schedule"])
            else [totals]
        )

    def _draw_graphs(self, width: int, height: int) -> list[Line]:
        if not (history := self.feed.get("history")):
            return []
        found = ((self.rig.card(each["bus_id"]), each) for each in history["gpus"])
        cards = [_of_card(card, history, readings) for card, readings in found if card]
        loads = [each for card in self.rig.cards if (each := card["utilization_percent"]) is not None]
        whole, mean_load = history["total"], sum(loads) / len(loads) if loads else None
        both = (
            graphs.power("Draw of all cards, W", history, whole, cells.figure(self.rig.draw_w, " W")),
            graphs.load("Mean load, %", history, whole, cells.figure(mean_load, "%")),
        )
        return plots.grid(cards, width, height, one_scale=True) or plots.grid(both, width, height)

    def _draw_budgets(self, width: int, height: int) -> list[Line]:
        budgets = self.rig.budgets
        if len(budgets) >= height:  # the fullest must not be the one left out
            budgets = sorted(budgets, key=lambda each: -(cells.share(each["draw_w"], each["budget_w"]) or 0))
        name_width = min(10, max((len(each["name"]) for each in budgets), default=0))
        watts_width = max((ink.width_of(cells.budget_watts(each)) for each in budgets), default=0)
        lines = [
            ink.join(
                (
                    ink.fit(ink.span(each["name"]), name_width),
                    cells.gauge(each, max(3, width - name_width - watts_width - 2)),
                    ink.fit(cells.budget_watts(each), watts_width, right=True),
                ),
                " ",
            )
            for each in budgets
        ]
        none = ink.wrap(ink.span("None is configured. `rigctl init` drafts them.", "dim"), width)
        return _panel(ink.heading("Circuits", width), lines or none, height)

    def _draw_jobs(self, width: int, height: int) -> list[Line]:
        status = self.rig.status
        waiting = (
            ink.span(f"{count:,} {kind}", "dim")
            for kind, count in (("queued", status["queued_jobs"]), ("held", status["held_jobs"]))
            if count
        )
        lines = [_job_line(job, width) for job in status["running_jobs"]]
        return _panel(
            ink.heading("Jobs", width, ink.join(waiting)),
            lines or [ink.span("None is running.", "dim")],
            height,
        )

    def _draw_health(self, width: int, height: int) -> list[Line]:
        troubles = self.rig.troubles
        notes = [(found["severity"], self._briefly(found)) for found in troubles]
        said = tuple(found["message"] for found in troubles)
        notes += (("warn", each) for each in self.rig.status["warnings"] if not each.startswith(said))
        # The gravest comes first, and is cut only if it alone does not fit.
        lines: list[Line] = []
        shown = 0
        for severity, words in notes:
            if (room := height - 1 - len(lines)) > 0:
                wrapped = ink.wrap(ink.span(words), width, [*cells.mark(severity), (" ", "plain")])
                rest = ink.fit([span for line in wrapped[room - 1 :] for span in line], width)
                lines, shown = [*lines, *[*wrapped[: room - 1], rest][: len(wrapped)]], shown + 1
        fine = [*cells.mark("ok"), *ink.span(" Nothing is wrong.", "dim")]
        more = ink.span(f"{len(notes) - shown} more", "dim") if shown < len(notes) else None
        return [ink.heading("Health", width, more), *(lines or [fine])]

    def _briefly(self, found: records.Finding) -> str:
        """Leaves out where on the frame the card is, which would fill the pane before the fault has begun."""
        message = found["message"]
        for card in filter(None, map(self.rig.card, found["gpus"])):
            if card["index"] is not None:
                message = re.sub(rf" \([^()]*{re.escape(card['bus_id'])}[^()]*\)", "", message)
        return message


def _host(load: records.HostLoad) -> list[Line]:
    memory = cells.of(
        cells.figure(load["memory_used_bytes"] / 2**30),
        text.figure(load["memory_total_bytes"] / 2**30, " GiB"),
    )
    return [
        [*ink.span("host CPU ", "dim"), *cells.figure(load["cpu_percent"], "%")],
        [*ink.span("memory ", "dim"), *memory],
    ]


def _of_card(card: CardView, history: records.History, series: records.CardHistory) -> plots.Plot:
    now = ink.join(([*cells.draw(card), (" W", "dim")], cells.temperature(card)))
    title = " ".join(rows.card_name(card))
    return graphs.power(title, history, series, now, card["trouble"] or "accent")


def _job_line(job: records.Job, width: int) -> Line:
    state = rows.job_state(job)
    cards = ink.span(text.counted(len(job["gpus"]), "card"), "dim") if width >= 36 else []
    lasting = (
        rows.job_time(job)
        if job["kind"] == "batch"
        else f"idle {job['kind']}"
        if job["idle_s"]
        else job["kind"]
    )
    if job["progress"]["eta_s"] is not None:
        lasting = f"{rows.job_time_left(job)} left"
    aside = ink.join((cards, ink.span(lasting, "dim")) if state == "running" else [cells.state(state)])
    return ink.spread(
        [*ink.span(f"{job['id']} ", "dim"), *ink.span(job["name"])], [(" ", "plain"), *aside], width
    )


def _panel(heading: Line, lines: list[Line], height: int) -> list[Line]:
    if len(lines) >= height:
        lines = [*lines[: height - 2], ink.span(f"and {len(lines) - height + 2} more", "dim")]
    return [heading, *lines]
