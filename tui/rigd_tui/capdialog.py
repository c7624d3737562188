"""Asks for a cap, and shows what it would do to the budgets before it is applied."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from textual import work
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.widgets import Button, Input

from rigd.base import text
from rigd.client import Client
from rigd.errors import RigError
from rigd_tui import cells, ink
from rigd_tui.dialogs import Dialog
from rigd_tui.feed import in_thread
from rigd_tui.ink import Line
from rigd_tui.widgets.canvas import Sheet

if TYPE_CHECKING:
    from rigd.client import records


class CapDialog(Dialog[dict[str, str] | None]):
    """Answers with the body of the request, and only with one whose effect is on the screen."""

    AUTO_FOCUS = "#limit"

    def __init__(self, client: Client, gpus: str) -> None:
        super().__init__()
        self._client, self._gpus = client, gpus
        self._previewed: dict[str, str] | None = None
        self._effect: records.Preview | RigError | None = None

    def compose(self) -> ComposeResult:
        with Vertical():
            yield self.words("Set a power cap", "title")
            with Horizontal(classes="entry"):
                yield self.words("Cap", "label")
                yield Input(placeholder="240 or 55%", id="limit", compact=True)
                yield self.words("Cards", "label")
                yield Input(self._gpus, placeholder="all, 0-3, a name", id="gpus", compact=True)
            yield Sheet(self._draw)
            yield self.buttons("Apply", "enter: apply   tab: next   esc: back")

    @property
    def _typed(self) -> dict[str, str]:
        return {name: self.query_one(f"#{name}", Input).value for name in ("limit", "gpus")}

    @work(exclusive=True)
    async def on_input_changed(self) -> None:
        typed, self._previewed, self._effect = self._typed, None, None
        if typed["limit"].strip():
            try:
                self._effect = await in_thread(partial(self._client.call, "POST", "power/preview", typed))
                self._previewed = typed
            except RigError as error:
                self._effect = error
        self.query_one(Sheet).redraw()

    def on_input_submitted(self) -> None:
        if self._previewed == self._typed:
            self.dismiss(self._previewed)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if event.button.id == "yes":
            self.on_input_submitted()
        else:
            self.dismiss(None)

    def _draw(self, width: int, _height: int) -> list[Line]:
        if self._effect is None:
            return [ink.span("Type a cap to see its effect. Nothing changes until you apply it.", "dim")]
        if isinstance(self._effect, RigError):
            return ink.wrap(ink.span(self._effect.cause, "warn"), width)
        lines = [ink.heading("With every card busy", width), *_caps(self._effect["gpus"], width)]
        if budgets := self._effect["circuits"] + self._effect["psus"]:
            lines += [[], *_budgets(budgets, width)]
        for warning in self._effect["warnings"]:
            lines += ink.wrap(ink.span(warning, "warn"), width, [*cells.mark("warn"), (" ", "plain")])
        return lines


def _caps(cards: list[records.CapEffect], width: int) -> list[Line]:
    alike: dict[str, list[int]] = {}
    for card in cards:
        if card["index"] is not None:
            alike.setdefault(card["outcome"], []).append(card["index"])
    sentences = (
        f"{text.numbered('card', indices).capitalize()} {outcome}." for outcome, indices in alike.items()
    )
    return [line for sentence in sentences for line in ink.wrap(ink.span(sentence), width)]


def _budgets(budgets: list[records.BudgetEffect], width: int) -> list[Line]:
    def row(name: Line, gauge: Line, *figures: Line) -> Line:
        parts = (ink.fit(name, 14), ink.fit(gauge, room), *(ink.fit(each, 8, right=True) for each in figures))
        return ink.join(parts, " ")

    room = max(4, width - 51)
    lines = [row([], [], *(ink.span(title, "dim") for title in ("BEFORE", "ASKED", "AFTER", "BUDGET")))]
    for each in budgets:
        used, over = cells.share(each["after_w"], each["budget_w"]), each["asked_w"] > each["budget_w"]
        lines.append(
            row(
                ink.span(each["name"]),
                ink.bar(used, room, cells.load_tone(used)),
                cells.figure(each["before_w"], " W", "dim"),
                ink.span(
                    ("!" if over else "") + text.figure(each["asked_w"], " W"), "warn" if over else "plain"
                ),
                cells.figure(each["after_w"], " W", "bold"),
                cells.figure(each["budget_w"], " W"),
            )
        )
    return lines
