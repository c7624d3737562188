"""Findings with their advice, and the history of events."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from textual.app import ComposeResult

from rigd.base import text
from rigd_tui import cells, ink
from rigd_tui.ink import Line
from rigd_tui.pages.page import OPEN_CARD, CardsPage
from rigd_tui.widgets.canvas import Canvas, Sheet
from rigd_tui.widgets.table import Column, Table

if TYPE_CHECKING:
    from rigd.client import records

    class FindingRow(records.Finding):
        cards: str


FINDINGS: tuple[Column[FindingRow], ...] = (
    Column("", lambda found: cells.mark(found["severity"]), 1, gap=0, key=lambda found: found["severity"]),
    Column("CHECK", lambda found: ink.span(found["check"].replace("_", " ")), most=18, gap=1),
    Column("CARDS", lambda found: ink.span(found["cards"]), most=12),
    Column("FINDING", lambda found: ink.span(found["message"]), 20, fill=1),
)
EVENTS: tuple[Column[records.Event], ...] = (
    Column(
        "TIME", lambda event: cells.clock(event["at_unix_s"]), most=12, key=lambda event: event["id"], gap=1
    ),
    Column("KIND", lambda event: ink.span(event["kind"].replace("_", " "), "cool"), 10),
    Column("EVENT", lambda event: ink.span(event["message"]), 20, fill=1),
)


def _identity(found: records.Finding) -> tuple[str, ...]:
    return found["check"], *(found["gpus"] or [found["advice"]])


def _trouble(found: records.Finding) -> str | None:
    return None if found["severity"] == "info" else found["severity"]


class Health(CardsPage):
    TITLE = "Health"
    KEYS = (*CardsPage.KEYS, OPEN_CARD)

    def compose(self) -> ComposeResult:
        self._findings = Table(FINDINGS, _identity, "Nothing is wrong.", "findings", trouble=_trouble)
        self._on_events = False  # The events' table had the focus last.
        self._events = Table(EVENTS, lambda event: event["id"], "Nothing has happened yet.", "events")
        yield self._findings
        yield Sheet(self._draw_detail, "detail")
        yield Canvas(lambda width, _: [ink.heading("Events", width)], "events-title")
        yield self._events

    def fill(self) -> None:
        rows = list(map(self._row, self.rig.health["findings"]))
        self._findings.show(rows)
        self._findings.styles.height = min(max(len(rows), 1) + 2, max(3, self.room.height // 3))
        self._events.show(self.feed.events[::-1])

    def _row(self, found: records.Finding) -> FindingRow:
        cards = map(self.rig.card, found["gpus"])
        indices = (card["index"] for card in cards if card and card["index"] is not None)
        return {**found, "cards": text.ranges(indices) or text.UNKNOWN}

    def chosen_ids(self) -> Sequence[str]:
        row = self._events.current if self._on_events else self._findings.current
        return row["gpus"] if row else []

    def on_descendant_focus(self) -> None:
        if isinstance(focused := self.app.focused, Table):
            self._on_events = focused is self._events
            self.update()

    def on_table_moved(self) -> None:
        self.update()

    def on_table_chosen(self) -> None:
        if chosen := self.chosen_ids():
            self.shared.bus_id = chosen[0]
            self.post_message(self.Open("Card"))

    def _draw_detail(self, width: int, _height: int) -> list[Line]:
        event = self._events.current if self._on_events else None
        if found := (event and event["finding"] if self._on_events else self._findings.current):
            return [ink.heading("Advice", width), *cells.finding(found, width)]
        if not event:
            return []
        return [
            ink.heading("Event", width, cells.clock(event["at_unix_s"])),
            *ink.wrap(ink.span(event["message"]), width),
        ]
