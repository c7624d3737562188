"""The lines at the top and at the bottom of the screen."""

from collections.abc import Callable, Sequence

from textual import events

from rigd_tui import ink
from rigd_tui.ink import Line
from rigd_tui.widgets.canvas import Canvas

Item = tuple[Line, str | None]  # The string is the key that a click on the item stands for.
Ends = tuple[Sequence[Item], Sequence[Item]]


class Bar(Canvas):
    """Items from the left, as many as fit beside those on the right."""

    def __init__(self, items: Callable[[int], Ends], id: str) -> None:
        super().__init__(self._draw, id)
        self._items = items
        self._placed: list[Item] = []

    def _draw(self, width: int, _height: int) -> list[Line]:
        left, right = self._items(width)
        spare, self._placed = width - sum(ink.width_of(line) for line, _ in right), []
        for line, key in left:
            if ink.width_of(line) > spare:
                break
            self._placed.append((line, key))
            spare -= ink.width_of(line)
        self._placed += [(ink.span(" " * spare), None), *right]
        return [[span for line, _ in self._placed for span in line]]

    def on_click(self, event: events.Click) -> None:
        edge = 0
        for line, key in self._placed:
            edge += ink.width_of(line)
            if event.x < edge:
                if key:
                    self.app.simulate_key(key)
                return
