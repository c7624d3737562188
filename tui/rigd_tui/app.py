"""The frame around the pages: tabs, the keys that work everywhere, and the feed."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.command import CommandPalette
from textual.containers import Container
from textual.widgets import Input

from rigd.base import text
from rigd.client import Client
from rigd_tui import cells, commands, ink, themes
from rigd_tui.dialogs import Help
from rigd_tui.feed import Feed
from rigd_tui.ink import Line
from rigd_tui.keys import Key, bindings
from rigd_tui.pages.card import Card
from rigd_tui.pages.health import Health
from rigd_tui.pages.jobs import Jobs
from rigd_tui.pages.overview import Overview
from rigd_tui.pages.page import Page, Shared
from rigd_tui.pages.power import Power
from rigd_tui.pages.processes import Processes
from rigd_tui.pages.topology import Topology
from rigd_tui.rig import RigView
from rigd_tui.widgets.bars import Bar, Ends, Item
from rigd_tui.widgets.canvas import Canvas, Sheet
from rigd_tui.widgets.table import Table

PAGES: tuple[type[Page], ...] = (Overview, Card, Topology, Power, Jobs, Health, Processes)
TABS = tuple(
    Key(str(n), f"open('{page.TITLE}')", "", f"Go to {page.TITLE}") for n, page in enumerate(PAGES, 1)
)
TABLE_KEYS = (
    Key("slash", "filter", "Filter", "Filter the table"),
    Key("s", "sort", "Sort", "Sort the table by its next column. A click on a heading sorts too"),
    Key("S", "reverse", "", "Reverse the table's order"),
)
LAST_KEYS = (Key("question_mark", "help", "Help", "Help"), Key("q", "quit", "Quit", "Quit"))
OTHER_KEYS = (
    Key("tab", "focus_next", "", "Move to the page's next part, where the arrows scroll"),
    Key("escape", "back", "", "Clear the filter, return the graphs to the present, or go back"),
    Key("t", "theme", "Theme", "Switch between the dark and the light theme"),
    Key("ctrl+p", "palette", "Commands", "Search commands and cards"),
)


class Dashboard(App[None]):
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = bindings((*TABS, *TABLE_KEYS, *OTHER_KEYS, *LAST_KEYS))
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (100, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "low"), (30, "tall")]  # noqa: RUF012
    ENABLE_COMMAND_PALETTE = False  # its own commands would offer themes that the tones are not made for
    AUTO_FOCUS = None

    def __init__(self, client: Client, theme: str = "dark", host: str | None = None) -> None:
        super().__init__(ansi_color="NO_COLOR" in os.environ or None)  # Otherwise Textual draws in greys.
        self.animation_level = "none"
        for each in themes.THEMES:
            self.register_theme(each)
        self.theme = themes.WITHOUT_COLOUR if self.no_color else theme
        self._client, self._host = client, host
        self._shared: Shared | None = None  # It is None until the first answer.
        self._pages: dict[str, Page] = {}
        self.page: Page | None = None
        self._filtered: Table[Any] | None = None

    def compose(self) -> ComposeResult:
        self.feed = Feed(self._client, self._take_answers)
        self._bars = Bar(self._tabs, "tabs"), Canvas(self._draw_stale, "stale"), Bar(self._footer, "keys")
        self._body = Container(id="pages")
        self._filter = Input(placeholder="filter: enter keeps it, esc clears it", id="filter", compact=True)
        yield from (*self._bars[:2], self._body, self._filter, self._bars[2])

    def on_mount(self) -> None:
        self.run_worker(self.feed.poll())
        self.run_worker(self.feed.follow_events())
        self.set_interval(1, self._update_bars)  # a daemon that hangs sends nothing that could prompt it

    def _take_answers(self) -> None:
        status, health, bench = self.feed.get("status"), self.feed.get("health"), self.feed.get("bench")
        if status and health and bench:
            if self._shared is None:
                self._shared = Shared(self.feed, RigView(status, health, bench))
                self.call_next(self.action_open, Overview.TITLE)
                self.set_timer(0.4, self._prepare)
            self._shared.rig = RigView(status, health, bench)
        if self.page:
            self.page.update()
        self._update_bars()

    def _update_bars(self) -> None:
        stale = self.feed.stale is not None
        self._bars[1].display = stale
        self._body.set_class(stale, "stale")
        for bar in self._bars:
            bar.redraw()

    def _draw_stale(self, width: int, _height: int) -> list[Line]:
        why, age_s = self.feed.stale or ("", 0)
        return [
            ink.fit(ink.span(f" STALE for {age_s:,.0f} s, reconnecting: {why}".ljust(width), "alarm"), width)
        ]

    def _tabs(self, width: int) -> Ends:
        right: list[Item] = [(ink.span(f" {self._host[:20]} ", "bold"), None)] if self._host else []
        if self._shared:
            rig = self._shared.rig
            counts = Counter[str](found["severity"] for found in rig.troubles)
            verdict = [
                (severity, f"{counts[severity]} {severity}")
                for severity in ("fail", "warn")
                if counts[severity]
            ]
            for severity, words in verdict or [("ok", "healthy")]:
                symbol, tone = cells.MARKS[severity]
                right.append(
                    (
                        ink.span(f" {symbol} {words} ", "alarm" if severity == "fail" else tone),
                        TABS[PAGES.index(Health)].key,
                    )
                )
            if rig.status["simulated"]:
                right.append((ink.span(" SIMULATED ", "badge"), None))
        spare = (
            width - sum(ink.width_of(line) for line, _ in right) - sum(len(page.TITLE) + 4 for page in PAGES)
        )
        left: list[Item] = [(ink.span(" rigd ", "bold"), None)] if spare >= 10 else []
        for key, page in zip(TABS, PAGES, strict=True):
            here = isinstance(self.page, page)
            number = ink.span(f" {key.key}" if spare >= 0 else "", "tab" if here else "accent")
            left.append(([*number, *ink.span(f" {page.TITLE} ", "tab" if here else "plain")], key.key))
        return left, right

    def _footer(self, _width: int) -> Ends:
        table = self._table
        keys = (*(self.page.KEYS if self.page else ()), *(TABLE_KEYS if table else ()), *OTHER_KEYS)
        left = [key.item for key in keys if key.label]
        if table and table.needle:
            left.insert(
                0, (ink.span(f" filter: {table.needle[:20]} ({len(table.rows):,}) ", "badge"), "slash")
            )
        if self._shared and (until_unix_s := self._shared.period.until_unix_s):
            words = f" graphs end {text.past_moment(until_unix_s)}, esc: now "
            left.insert(0, (ink.span(words, "badge"), "escape"))
        return left, [key.item for key in LAST_KEYS]

    @property
    def _table(self) -> Table[Any] | None:
        """Returns the table that has the focus, or else the page's first."""
        tables = [table for table in self.page.query(Table) if table.display] if self.page else []
        return next((table for table in tables if table.has_focus), next(iter(tables), None))

    async def action_open(self, title: str) -> None:
        if self._shared is None:
            return
        with self.batch_update():
            self.page = await self._mounted(title)
            for page in self._pages.values():
                page.display = page is self.page
            self._filter.display = False
            self.page.enter()
            self.screen.set_focus(self._table or self.page.query(Sheet).last(), scroll_visible=False)
            self._update_bars()

    async def _mounted(self, title: str) -> Page:
        if title not in self._pages:
            assert self._shared
            self._pages[title] = page = next(page for page in PAGES if title == page.TITLE)(self._shared)
            page.display = False
            await self._body.mount(page)
        return self._pages[title]

    async def _prepare(self) -> None:
        """Mounts the other pages once the first is up, one at a time, so that no key has to wait."""
        if page := next((page for page in PAGES if page.TITLE not in self._pages), None):
            await self._mounted(page.TITLE)
            self.set_timer(0.05, self._prepare)

    async def on_page_open(self, message: Page.Open) -> None:
        await self.action_open(message.title)

    def action_filter(self) -> None:
        if table := self._table:
            self._filtered, self._filter.value, self._filter.display = table, table.needle, True
            self.screen.set_focus(self._filter)

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.input is self._filter and self._filtered:
            self._filtered.filter(event.value)
            self._update_bars()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.input is self._filter:
            self._close_filter()

    def _close_filter(self) -> None:
        self.screen.set_focus(self._filtered)
        self._filter.display = False

    async def action_back(self) -> None:
        if self._filter.display:
            self._close_filter()
        elif not (self._table and self._table.needle):
            if self._shared and self._shared.period.until_unix_s and self.page:
                self._shared.period.until_unix_s = None
                self.page.update()
                self._update_bars()
            elif self.page and not self.page.back():
                await self.action_open(Overview.TITLE)
            return
        if self._table:
            self._table.filter("")
        self._update_bars()

    def action_sort(self) -> None:
        if self._table:
            self._table.sort_by_next()

    def action_reverse(self) -> None:
        if self._table:
            self._table.reverse()

    def action_theme(self) -> None:
        if not self.no_color:
            self.theme = "light" if self.theme == "dark" else "dark"

    def action_help(self) -> None:
        here = [(self.page.TITLE, self.page.KEYS)] if self.page else []
        self.push_screen(
            Help([*here, ("Tables", TABLE_KEYS), ("Everywhere", (*TABS, *OTHER_KEYS, *LAST_KEYS))])
        )

    def action_palette(self) -> None:
        self.push_screen(
            CommandPalette([commands.provider(self._commands)], placeholder="Search commands and cards")
        )

    def _commands(self) -> Iterator[commands.Command]:
        for key in (*(self.page.KEYS if self.page else ()), *TABS, *TABLE_KEYS, *OTHER_KEYS[2:3], *LAST_KEYS):
            yield key.help, partial(self.simulate_key, key.key)
        for card in self._shared.rig.cards if self._shared else ():
            yield (
                f"Open {cells.card_label(card)}, {text.model(card['model'])}",
                partial(self._open_card, card["bus_id"]),
            )

    async def _open_card(self, bus_id: str) -> None:
        assert self._shared
        self._shared.bus_id = bus_id
        await self.action_open(Card.TITLE)
