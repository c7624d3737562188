"""Widgets that show lines which a function draws to their size."""

from collections.abc import Callable, Sequence

from rich.style import Style
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from rigd_tui import ink, themes
from rigd_tui.ink import Line

Drawing = Callable[[int, int], Sequence[Line]]  # from a width and a height


class Canvas(ScrollView, can_focus=False):
    """It repaints only the lines that have changed, which keeps a screen that is open all day cheap."""

    ALLOW_SELECT = False

    def __init__(self, drawing: Drawing, id: str | None = None) -> None:
        super().__init__(id=id)
        self._drawing = drawing
        self._lines: Sequence[Line] = ()

    def redraw(self) -> None:
        width, height = self.scrollable_content_region.size
        if not (width and height):
            return
        before, self._lines = self._lines, self._drawing(width, height)
        self.virtual_size = Size(0, len(self._lines))
        for y in range(height):
            at = slice(y + self.scroll_offset.y, y + self.scroll_offset.y + 1)
            if before[at] != self._lines[at]:
                self.refresh(Region(0, y, width, 1))

    def on_resize(self) -> None:
        self.redraw()

    def watch_show_vertical_scrollbar(self) -> None:
        self.call_after_refresh(self.redraw)

    def render_line(self, y: int) -> Strip:
        at = y + self.scroll_offset.y
        return self.paint(self._lines[at] if at < len(self._lines) else [])

    def paint(self, line: Line, over: Style | None = None) -> Strip:
        palette = themes.palette(self.app.theme)
        return ink.strip(line, self.scrollable_content_region.width, palette, self.rich_style + over)


class Sheet(Canvas, can_focus=True):
    """Text that may be longer than its room."""


class Tail(Sheet):
    """Stays at its end, unless the user has scrolled up."""

    def redraw(self) -> None:
        following = self.scroll_target_y >= self.max_scroll_y
        super().redraw()
        if following:
            self.scroll_end(animate=False, immediate=True, force=True, x_axis=False)
