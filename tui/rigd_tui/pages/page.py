"""What the pages have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, ClassVar, TypeVar

from textual.binding import BindingType
from textual.containers import Container
from textual.geometry import Size
from textual.message import Message
from textual.widget import Widget

from rigd.base import text
from rigd.errors import RigError
from rigd_tui import cells
from rigd_tui.dialogs import Confirm
from rigd_tui.feed import Feed, Query, in_thread
from rigd_tui.graphs import Period
from rigd_tui.keys import Key, bindings
from rigd_tui.rig import RigView
from rigd_tui.widgets.canvas import Canvas

if TYPE_CHECKING:
    from rigd.client import records

T = TypeVar("T")


@dataclass
class Shared:
    """What the pages have between them."""

    feed: Feed
    rig: RigView
    bus_id: str | None = None  # This is the chosen card.
    period: Period = field(default_factory=Period)  # All graphs show the same one.


class Page(Container):
    TITLE: ClassVar[str]
    KEYS: ClassVar[tuple[Key, ...]]

    class Open(Message):
        """Asks for another page."""

        def __init__(self, title: str) -> None:
            super().__init__()
            self.title = title

    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self.shared = shared
        self.feed = shared.feed

    @property
    def rig(self) -> RigView:
        return self.shared.rig

    def queries(self) -> Sequence[Query]:
        """Returns what the page needs beyond the status and the findings."""
        return ()

    def fill(self) -> None:
        """Hands the latest answers to its tables."""

    @property
    def room(self) -> Size:
        """Returns the page's size, which is known even before it is shown."""
        assert isinstance(self.parent, Widget)
        return self.parent.size

    def enter(self) -> None:
        """Prepares the page just before it is shown. With its sizes settled now, it is painted once."""
        self.fill()
        self.feed.want(*self.queries())
        for canvas in self.query(Canvas):
            canvas.expire()

    def back(self) -> bool:
        """Handles Escape, and returns True if it meant something here."""
        return False

    def update(self) -> None:
        if self.display:
            self.fill()
            self.feed.want(*self.queries())
            for canvas in self.query(Canvas):
                canvas.redraw()

    def on_resize(self) -> None:
        if self.display:
            self.fill()
            self.feed.want(*self.queries())

    def action_zoom(self, by: int) -> None:
        self.shared.period.zoom(by)
        self.update()

    def action_shift(self, direction: int) -> None:
        self.shared.period.shift(direction)
        self.update()

    def say(self, words: str, refused: bool = False) -> None:
        self.notify(
            text.printable(words),
            severity="error" if refused else "information",
            timeout=10 if refused else 4,
            markup=False,
        )

    def confirm(self, dialog: Confirm, then: Callable[[str], None]) -> None:
        self.app.push_screen(dialog, lambda answer: None if answer is None else then(answer))

    def act(
        self, method: str, path: str, body: object, said: Callable[[T], str | None], **query: object
    ) -> None:
        """Makes a change, and shows how it went or why the daemon refused."""

        async def carry_out() -> None:
            try:
                answer = await in_thread(partial(self.feed.client.call, method, path, body, **query))
            except RigError as error:
                self.say(str(error), refused=True)
            else:
                if words := said(answer):
                    self.say(words)
            self.feed.refresh()

        self.run_worker(carry_out())


class CardsPage(Page):
    """A page from which cards can be drained, undrained, accepted and identified."""

    KEYS: ClassVar[tuple[Key, ...]] = (
        Key("d", "drain", "Drain", "Drain the card: new jobs stay off it"),
        Key("u", "undrain", "Undrain", "Undrain the card, and forget its past errors"),
        Key("a", "accept", "Accept", "Accept the card's link as right"),
        Key("i", "identify", "Identify", "Identify the card on the frame, by its fans or a pulsed load"),
    )
    BINDINGS: ClassVar[list[BindingType]] = bindings(KEYS)

    def chosen_ids(self) -> Sequence[str | None]:
        return [self.shared.bus_id]

    def action_drain(self) -> None:
        self._act_on_cards(
            "drain", "Drain {}?", "New jobs stay off it. A running job goes on.", "why (optional)"
        )

    def action_undrain(self) -> None:
        self._act_on_cards(
            "undrain", "Return {} to use?", "Any quarantine is lifted, and past errors are forgotten."
        )

    def action_accept(self) -> None:
        cards = filter(None, map(self.rig.card, self.chosen_ids()))
        settled = ("link", "bandwidth", "missing", "cabling", "driver", "lost")
        found = (each["message"] for card in cards for each in card["findings"] if each["check"] in settled)
        effect = (
            "Its present link counts as right; a missing card, as removed. `rigctl gpu unaccept` undoes it."
        )
        detail = " ".join((*dict.fromkeys(found), effect))
        self._act_on_cards("accept", "Accept {} as it is?", detail)

    def action_identify(self) -> None:
        self._act_on_cards(
            "identify", "Identify {}?", "For 30 s its fans run at full speed, or else it takes a pulsed load."
        )

    def _act_on_cards(self, verb: str, question: str, detail: str, asks_for: str | None = None) -> None:
        if not (cards := [card for card in map(self.rig.card, self.chosen_ids()) if card]):
            self.say("Choose a row that names a card first.", refused=True)
            return

        def send(typed: str) -> None:
            body = {
                "gpus": ",".join(card["bus_id"] for card in cards),
                **({"reason": typed} if typed else {}),
            }
            self.act("POST", f"gpus/{verb}", body, _messages)

        which = cells.card_label(cards[0]) if len(cards) == 1 else text.counted(len(cards), "card")
        self.confirm(Confirm(question.format(which), detail, verb.capitalize(), asks_for), send)


def _messages(answer: records.Messages) -> str:
    return " ".join(answer["messages"])


GRAPH_KEYS = (
    Key("z", "zoom(1)", "Zoom", "Zoom the graphs out, in steps from 2 minutes to 30 days"),
    Key("Z", "zoom(-1)", "", "Zoom the graphs in"),
    Key("left_square_bracket", "shift(-1)", "Earlier", "Move the graphs back in time"),
    Key("right_square_bracket", "shift(1)", "", "Move the graphs forward, as far as the present"),
)
OPEN_CARD = Key("enter", "open", "Card", "Open the card")
