"""Findings with their advice, and the history of events."""

from collections.abc import Sequence
from operator import itemgetter

from textual.app import ComposeResult

from rigd.base import text
from rigd.client.rows import Record
from rigd_tui import cells, ink
from rigd_tui.ink import Line
from rigd_tui.pages.page import OPEN_CARD, CardsPage
from rigd_tui.widgets.canvas import Canvas, Sheet
from rigd_tui.widgets.table import Column, Table

FINDINGS = (
    Column("", lambda found: cells.mark(found["severity"]), 1, gap=0, key=itemgetter("severity")),
    Column("CHECK", lambda found: ink.span(found["check"].replace("_", " ")), most=18, gap=1),
    Column("CARDS", lambda found: ink.span(found["cards"]), most=12),
    Column("FINDING", lambda found: ink.span(found["message"]), 20, fill=1),
)
EVENTS = (
    Column("TIME", lambda event: cells.clock(event["at_unix_s"]), most=12, key=itemgetter("id"), gap=1),
    Column("KIND", lambda event: ink.span(event["kind"].replace("_", " "), "cool"), 10),
    Column("EVENT", lambda event: ink.span(event["message"]), 20, fill=1),
)


class Health(CardsPage):
    TITLE = "Health"
    KEYS = (*CardsPage.KEYS, OPEN_CARD)

    def compose(self) -> ComposeResult:
        self._findings = self._active = Table(FINDINGS, "id", "Nothing is wrong.", "findings")
        self._events = Table(EVENTS, "id", "Nothing has happened yet.", "events")
        yield self._findings
        yield Sheet(self._draw_detail, "detail")
        yield Canvas(lambda width, _: [ink.heading("Events", width)], "events-title")
        yield self._events

    def fill(self) -> None:
        rows = list(map(self._row, self.rig.health["findings"]))
        self._findings.show(rows)
        self._findings.styles.height = min(max(len(rows), 1) + 2, max(3, self.room.height // 3))
        self._events.show(self.feed.events[::-1])

    def _row(self, found: Record) -> Record:
        cards = (card for card in map(self.rig.card, found["gpus"]) if card and card["index"] is not None)
        return {
            **found,
            "id": (found["check"], *(found["gpus"] or [found["advice"]])),
            "cards": text.ranges(card["index"] for card in cards) or text.UNKNOWN,
            "trouble": None if found["severity"] == "info" else found["severity"],
        }

    def chosen_ids(self) -> Sequence[str]:
        return self._active.current["gpus"] if self._active.current else []

    def on_descendant_focus(self) -> None:
        if isinstance(focused := self.app.focused, Table):
            self._active = focused
            self.update()

    def on_table_moved(self) -> None:
        self.update()

    def on_table_chosen(self) -> None:
        if chosen := self.chosen_ids():
            self.shared.bus_id = chosen[0]
            self.post_message(self.Open("Card"))

    def _draw_detail(self, width: int, _height: int) -> list[Line]:
        if not (row := self._active.current):
            return []
        if found := (row if self._active is self._findings else row["finding"]):
            return [ink.heading("Advice", width), *cells.finding(found, width)]
        return [
            ink.heading("Event", width, cells.clock(row["at_unix_s"])),
            *ink.wrap(ink.span(row["message"]), width),
        ]
