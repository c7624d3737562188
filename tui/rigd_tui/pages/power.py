"""Budgets, caps, energy and cost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal, Vertical

from rigd.base import text
from rigd.client import rows
from rigd_tui import cells, graphs, ink, plots
from rigd_tui.capdialog import CapDialog
from rigd_tui.dialogs import Confirm
from rigd_tui.feed import Query
from rigd_tui.ink import Line
from rigd_tui.keys import Key, bindings
from rigd_tui.pages.overview import CARD_COLUMNS, card_table
from rigd_tui.pages.page import GRAPH_KEYS, Page
from rigd_tui.widgets.canvas import Canvas, Sheet
from rigd_tui.widgets.table import Column

if TYPE_CHECKING:
    from rigd.client import records
    from rigd_tui.rig import CardView

DAYS = 14


def _cap(card: records.Card) -> Line:
    state = card["cap"]["state"]
    return ink.span(state, "ok" if state == "held" else "dim" if state in ("none", "pending") else "fail")


COLUMNS: tuple[Column[CardView], ...] = (
    *CARD_COLUMNS,
    Column("WATTS", cells.draw, 8, right=True, key=lambda card: card["power_w"]),
    Column(
        "RANGE",
        lambda c: ink.span(f"{text.figure(c['min_limit_w'])}-{text.figure(c['max_limit_w'])}", "dim"),
        7,
        drop=1,
    ),
    Column("CAP", _cap, most=10),
    Column("WHY", lambda card: ink.span(card["cap"]["reason"], "dim"), 24, fill=1, drop=2),
)


class Power(Page):
    TITLE = "Power"
    KEYS = (
        Key("c", "cap", "Cap all", "Cap all cards, after a look at the effect on the budgets"),
        Key("enter", "cap_chosen", "Cap this", "Cap the card at the cursor"),
        Key("r", "reset", "Reset", "Reset all caps to the configuration"),
        *GRAPH_KEYS,
    )
    BINDINGS: ClassVar[list[BindingType]] = bindings(KEYS)

    def compose(self) -> ComposeResult:
        self._budgets = Sheet(self._draw_budgets, "budgets")
        self._table = card_table(COLUMNS, "No cards.", "caps")
        yield self._budgets
        with Horizontal():
            yield self._table
            with Vertical(id="side"):
                yield Canvas(self._draw_graphs, "graphs")
                yield Sheet(self._draw_energy, "energy")

    def queries(self) -> Sequence[Query]:
        return [Query("energy", 10, {"days": DAYS}), self.shared.period.query("none")]

    def fill(self) -> None:
        self._table.show(self.rig.cards)
        self._budgets.styles.height = min(
            len(self._draw_budgets(self.room.width - 2, 0)), self.room.height // 2
        )

    def action_cap(self, gpus: str = "all") -> None:
        def apply(body: dict[str, str] | None) -> None:
            if body:
                self.act("PUT", "power", body, _outcome)

        self.app.push_screen(CapDialog(self.feed.client, gpus), apply)

    def action_cap_chosen(self) -> None:
        if card := self._table.current:
            self.action_cap(card["bus_id"])

    def on_table_chosen(self) -> None:
        self.action_cap_chosen()

    def action_reset(self) -> None:
        dialog = Confirm(
            "Reset all caps?", "The cards return to the configuration, or else to their defaults.", "Reset"
        )
        self.confirm(dialog, lambda _: self.act("DELETE", "power", None, _outcome))

    def _draw_budgets(self, width: int, _height: int) -> list[Line]:
        budgets = self.rig.budgets
        name_width = min(20, max((len(each["name"]) for each in budgets), default=0))
        lines = [ink.heading("Budgets", width, ink.span("draw/budget; circuits at the wall", "dim"))]
        for each in budgets:
            what = ink.span(f"{each['kind']}, {text.counted(len(each['gpus']), 'card')}", "dim")
            limits = ink.span(f"limits {text.figure(each['allocated_w'], ' W')}", "dim")
            parts = (
                ink.fit(ink.span(each["name"], "bold"), name_width),
                ink.fit(what, 17),
                cells.gauge(each, max(4, width - name_width - 54)),
                ink.fit(cells.budget_watts(each), 14, right=True),
                ink.fit(limits, 15, right=True),
            )
            lines.append(ink.join(parts, "  "))
        if not budgets:
            lines.append(ink.span("No circuit or supply is configured. `rigctl init` drafts them.", "dim"))
        if schedule := self.rig.status["schedule"]:
            lines += ink.wrap(ink.span(schedule["summary"], "cool"), width)
        for warning in self.rig.status["warnings"]:
            lines += ink.wrap(ink.span(warning), width, [*cells.mark("warn"), (" ", "plain")])
        return lines

    def _draw_graphs(self, width: int, height: int) -> list[Line]:
        if not (history := self.feed.get("history")):
            return []
        draws_w: dict[tuple[str, str], float | None] = {
            (each["kind"], each["name"]): each["draw_w"] for each in self.rig.budgets
        }
        circuits, psus = (
            [
                graphs.budget(history, each, cells.figure(draws_w.get((kind, each["name"])), " W"))
                for each in own
            ]
            for kind, own in (("circuit", history["circuits"]), ("supply", history["psus"]))
        )
        whole = [graphs.power("All cards, W", history, history["total"], cells.figure(self.rig.draw_w, " W"))]
        tries = (
            plots.grid(each, width, height, one_scale=True) for each in (circuits + psus, circuits, whole)
        )
        return next(filter(None, tries), [])

    def _draw_energy(self, width: int, _height: int) -> list[Line]:
        lines = [ink.heading("Energy", width, ink.span("at the wall, estimated", "dim"))]
        if not (energy := self.feed.get("energy")):
            return lines
        days, priced = energy["days"], energy["price_per_kwh"] is not None
        most_kwh = max((day["wall_kwh"] for day in days), default=0)

        def line(label: str, wall_kwh: float, cost: float | None, share: float | None) -> Line:
            money = text.money(cost, energy["currency"])
            figures = ink.span(f" {wall_kwh:7,.2f} kWh {money:>10}")
            room = width - 6 - ink.width_of(figures)
            gauge = ink.bar(share, room, "cool") if share is not None and room > 2 else []
            return ink.spread([*ink.span(f"{label:6}", "dim"), *gauge], figures, width)

        if len(days) > 1:
            total = energy["total"]
            lines.append(line("total", total["wall_kwh"] or 0, total["wall_cost"], None))
        for day in reversed(days):
            lines.append(
                line(
                    day["day"][5:], day["wall_kwh"], day["wall_cost"], cells.share(day["wall_kwh"], most_kwh)
                )
            )
        if not priced:
            lines += ink.wrap(ink.span("For the cost, set price_per_kwh under [energy].", "dim"), width)
        return lines


def _outcome(answer: records.Power) -> str:
    if missed := [card for card in answer["gpus"] if rows.cap_missed(card)]:
        return f"Saved, but not in force on {text.counted(len(missed), 'card')}; rigd keeps trying."
    return f"The limits of {text.counted(len(answer['gpus']), 'card')} are set and read back."
