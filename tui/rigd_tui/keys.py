"""Keys, written down once for the bindings, the footer, the help and the command palette."""

from typing import NamedTuple

from textual.binding import Binding, BindingType

from rigd_tui import ink
from rigd_tui.widgets.bars import Item

_SHOWN = {
    "slash": "/",
    "question_mark": "?",
    "escape": "esc",
    "left": "←",
    "right": "→",
    "ctrl+p": "^p",
    "left_square_bracket": "[",
    "right_square_bracket": "]",
}


class Key(NamedTuple):
    key: str
    action: str
    label: str  # The footer shows this. An empty label keeps the key out of it.
    help: str

    @property
    def shown(self) -> str:
        return _SHOWN.get(self.key, self.key)

    @property
    def item(self) -> Item:
        return [*ink.span(f" {self.shown} ", "accent"), *ink.span(f"{self.label} ", "dim")], self.key


def bindings(keys: tuple[Key, ...]) -> list[BindingType]:
    return [Binding(key.key, key.action) for key in keys]
