"""Widgets that show lines which a function draws to their size."""

from collections.abc import Callable, Iterable, Sequence

from rich.style import Style
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from rigd_tui import ink, themes
from rigd_tui.ink import Line

Drawing = Callable[[int, int], Sequence[Line]]  # It takes a width and a height.


class Canvas(ScrollView, can_focus=False):
    """A widget that repaints only the lines that changed, so a screen that is open all day costs little."""

    ALLOW_SELECT = False

    def __init__(self, drawing: Drawing, id: str | None = None) -> None:
        super().__init__(id=id)
        self._drawing = drawing
        self._lines: Sequence[Line] = ()
        self._drawn_for = Size()
        self._base = Style()

    def redraw(self) -> None:
        width, height = self._drawn_for = self.scrollable_content_region.size
        if width and height:
            self.draw(width, height)

    def draw(self, width: int, height: int) -> None:
        before, self._lines = self._lines, self._drawing(width, height)
        if self.can_focus:  # the others do not scroll
            self.virtual_size = Size(0, len(self._lines))
        top = self.scroll_offset.y
        self.repaint(
            y for y in range(height) if before[top + y : top + y + 1] != self._lines[top + y : top + y + 1]
        )

    def repaint(self, lines: Iterable[int]) -> None:
        if regions := [Region(0, y, self._drawn_for.width, 1) for y in lines]:
            self.refresh(*regions)

    def expire(self) -> None:
        """Has it drawn anew when it is next painted."""
        self._drawn_for = Size()
        self.refresh()

    def render_line(self, y: int) -> Strip:
        at = y + self.scroll_offset.y
        return self.paint(self._lines[at] if at < len(self._lines) else [])

    def render_lines(self, crop: Region) -> list[Strip]:
        if self._drawn_for != self.scrollable_content_region.size:
            self.redraw()
        self._base = self.rich_style  # It is read once, as Textual works it out anew at each use.
        return super().render_lines(crop)

    def paint(self, line: Line, over: Style | None = None) -> Strip:
        return ink.strip(line, self._drawn_for.width, themes.palette(self.app.theme), self._base + over)


class Sheet(Canvas, can_focus=True):
    """Text that may be longer than its room."""


class Tail(Sheet):
    """A sheet that stays at its end, unless the user has scrolled up."""

    _end_y = 0

    def draw(self, width: int, height: int) -> None:
        following = self.scroll_target_y >= self._end_y
        super().draw(width, height)
        self._end_y = max(0, self.virtual_size.height - height)
        if following:
            self.scroll_to(y=self._end_y, animate=False, immediate=True, force=True)
