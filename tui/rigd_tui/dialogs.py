"""Questions that come before a change, and the help."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Static

from rigd.base import text
from rigd_tui import cells, ink, timeaxis
from rigd_tui.ink import Line
from rigd_tui.keys import Key
from rigd_tui.widgets.canvas import Sheet

T = TypeVar("T")


class Dialog(ModalScreen[T]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)")]

    @staticmethod
    def words(words: str, classes: str = "") -> Static:
        return Static(Content(text.printable(words)), classes=classes)

    @staticmethod
    def buttons(yes: str, keys: str) -> Horizontal:
        return Horizontal(
            Dialog.words(keys, "hint"),
            Button(yes, "primary", id="yes", compact=True),
            Button("Back", id="no", compact=True),
            classes="buttons",
        )


class Confirm(Dialog[str | None]):
    """Answers None for no, and otherwise with what was typed, if it asks for anything."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "yes"), Binding("n", "dismiss(None)")]
    AUTO_FOCUS = "Input, #no"

    def __init__(self, question: str, detail: str, yes: str, asks_for: str | None = None) -> None:
        super().__init__()
        self._question, self._detail, self._yes, self._asks_for = question, detail, yes, asks_for

    def compose(self) -> ComposeResult:
        with Vertical():
            yield self.words(self._question, "title")
            yield self.words(self._detail)
            if self._asks_for:
                yield Input(placeholder=self._asks_for, max_length=200, compact=True)
            yield self.buttons(self._yes, f"{'enter' if self._asks_for else 'y'}: yes   esc: back")

    def action_yes(self) -> None:
        self.dismiss("".join(typed.value for typed in self.query(Input)))

    def on_input_submitted(self) -> None:
        self.action_yes()

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if event.button.id == "yes":
            self.action_yes()
        else:
            self.dismiss(None)


class Help(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("question_mark,q", "dismiss(None)")]

    def __init__(self, groups: Sequence[tuple[str, Sequence[Key]]]) -> None:
        super().__init__()
        self._groups = groups

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Sheet(self._draw)
            yield self.words("↑ ↓: scroll   esc: back", "hint")

    def _draw(self, width: int, _height: int) -> list[Line]:
        lines = []
        for title, keys in self._groups:
            described = [(key.shown.ljust(5), ink.span(key.help)) for key in keys]
            lines += [ink.heading(title, width), *ink.fields(described, width), []]
        symbols = (
            (cells.MARKS["fail"][0], "a failure"),
            (cells.MARKS["warn"][0], "a warning"),
            ("!", "a cap that does not hold, or a draw over its budget"),
            (text.UNKNOWN, "an unknown reading"),
            ("G4x4/G4x4", "PCIe generation x lanes, now and as expected. An idle link rests at generation 1"),
            ("G4x1<G4x4", "a link below what is expected"),
            ("━━┄┄──", "a budget: the draw, what the limits allow, and the rest"),
            ("⠁⠁⠁", "in a graph, the limit or budget at that time. A faint line is the peak, above the mean"),
            (f"{timeaxis.JOB_START}12{timeaxis.JOB * 2}", "on a time axis, job 12 from its start"),
            (f"{cells.MARKS['fail'][0]} {timeaxis.REBOOT}", "on a time axis, a fault and a reboot"),
        )
        return [
            *lines,
            ink.heading("Symbols", width),
            *ink.fields([(s, ink.span(w)) for s, w in symbols], width),
        ]
