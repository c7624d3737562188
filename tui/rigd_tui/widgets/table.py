"""A table that sorts, filters, and drops columns to fit.

It draws only the rows in view, so a thousand jobs that change each second cost no more than a screenful.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.strip import Strip

from rigd_tui import ink, themes
from rigd_tui.ink import Line
from rigd_tui.widgets.canvas import Canvas

Row = TypeVar("Row")

GAP = 2
MEASURED_ROWS = 64


@dataclass(frozen=True)
class Column(Generic[Row]):
    title: str
    cell: Callable[[Row], Line] | None = None
    width: int = 0  # It is at least this wide.
    most: int = 0  # it grows with its content up to this
    right: bool = False
    key: Callable[[Row], Any] | None = None  # Rows sort by this, with None last, or else by their text.
    drop: int = 0  # the highest goes first when room is short, and 0 stays
    fill: int = 0  # This is its share of the room that is left over.
    sized: Callable[[Row, int], Line] | None = None  # A bar has this instead of `cell`.
    gap: int = GAP  # So many spaces stand before it.

    def text(self, row: Row) -> str:
        return ink.plain(self.cell(row)) if self.cell else ""


class Table(Canvas, Generic[Row], can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("home,g", "move(-1_000_000)"),
        Binding("end,G", "move(1_000_000)"),
        Binding("enter", "choose"),
    ]

    class Moved(Message):
        pass

    class Chosen(Message):
        pass

    def __init__(
        self,
        columns: Sequence[Column[Row]],
        key: Callable[[Row], object],
        empty: str,
        id: str,
        ordered: bool = False,
        trouble: Callable[[Row], str | None] = lambda _: None,
    ) -> None:
        """`key` tells rows apart, and `trouble` tints them. An `ordered` table cannot be sorted."""
        super().__init__(lambda _width, _height: (), id)
        self.rows: list[Row] = []  # These are filtered and sorted as they are shown.
        self.needle = ""
        self._columns, self._key, self._empty, self._ordered = columns, key, empty, ordered
        self._trouble = trouble
        self._all: Sequence[Row] = ()
        self._fitted: list[tuple[Column[Row], int]] = []
        self._natural: list[tuple[Column[Row], int]] | None = None
        self._sort: Column[Row] | None = None
        self._descending = False
        self._cursor = 0
        self._painted_for: tuple[int, int] | None = (
            None  # This is the size last painted, until the rows change.
        )
        self._painted: dict[int, tuple[Line, str | None]] = {}

    @property
    def current(self) -> Row | None:
        return self.rows[self._cursor] if self.rows else None

    def show(self, rows: Sequence[Row]) -> None:
        if rows is not self._all:
            self._all, self._natural = rows, None
            self._arrange()

    def select(self, key: object) -> None:
        if (at := self._find(key)) is not None:
            self._go(at)

    def filter(self, needle: str) -> None:
        self.needle = needle
        self._rearrange()

    def sort_by_next(self) -> None:
        order = [None, *(column for column, _ in self._fitted if column.title and not self._ordered)]
        self._sort = order[(order.index(self._sort) + 1) % len(order)] if self._sort in order else None
        self._descending = False
        self._rearrange()

    def reverse(self) -> None:
        self._descending = not (self._descending or self._ordered)
        self._rearrange()

    def _find(self, key: object) -> int | None:
        return next((at for at, row in enumerate(self.rows) if self._key(row) == key), None)

    def _rearrange(self) -> None:
        self._arrange()
        self.redraw()
        self._go(self._cursor)

    def _arrange(self) -> None:
        """Filters and sorts the rows. The cursor stays on its row, wherever that goes."""
        current, rows = self.current, list(self._all)
        if words := self.needle.casefold().split():
            texts = (" ".join(column.text(row) for column in self._columns).casefold() for row in rows)
            rows = [row for row, text in zip(rows, texts, strict=True) if all(word in text for word in words)]
        if self._sort:
            key = self._sort.key or self._sort.text
            known = sorted((row for row in rows if key(row) is not None), key=key, reverse=self._descending)
            rows = known + [row for row in rows if key(row) is None]
        elif self._descending:
            rows.reverse()
        self.rows, before = rows, self._cursor
        found = self._find(self._key(current)) if current else None
        self._cursor = max(0, min(self._cursor, len(rows) - 1)) if found is None else found
        in_view = 0 <= before - self.scroll_offset.y < self._room
        self._painted_for = None
        self.virtual_size = Size(0, len(self.rows) + 1)
        if in_view and self._cursor != before:
            self._reveal()

    def _widths(self, room: int) -> list[tuple[Column[Row], int]]:
        def natural(column: Column[Row]) -> int:
            cells = map(column.cell, self._all[:MEASURED_ROWS]) if column.most and column.cell else ()
            content = min(column.most, max(map(ink.width_of, cells), default=0))
            return max(column.width, content, len(column.title))

        self._natural = self._natural or [(column, natural(column)) for column in self._columns]
        fitted = list(self._natural)
        while (spare := room - sum(width + column.gap for column, width in fitted)) < 0:
            least = max(fitted, key=lambda each: each[0].drop)
            if not least[0].drop:  # the widest of the rest gives way
                widest = max(fitted, key=lambda each: each[1])[0]
                return [
                    (column, max(4, width + spare) if column is widest else width) for column, width in fitted
                ]
            fitted.remove(least)
        shares = sum(column.fill for column, _ in fitted) or 1
        return [(column, width + spare * column.fill // shares) for column, width in fitted]

    def _line(self, y: int) -> tuple[Line, str | None]:
        """Returns one line of the screen, with the kind of its background."""
        at = y - 1 + self.scroll_offset.y
        if y == 0:
            return self._header(), None
        if at >= len(self.rows):
            words = f"Nothing matches {self.needle!r}." if self._all else self._empty
            return ink.span(f" {words}" if at == 0 else "", "dim"), None
        row, here = self.rows[at], at == self._cursor
        line: Line = [("▌" if here else " ", "accent")]
        for column, width in self._fitted:
            cell = column.sized(row, width) if column.sized else column.cell(row) if column.cell else []
            line += [(" " * column.gap, "plain"), *ink.fit(cell, width, column.right)]
        return line, ("cursor" if self.has_focus else "resting") if here else self._trouble(row)

    def _header(self) -> Line:
        line: Line = [(" ", "plain")]
        for column, width in self._fitted:
            gap = " " * column.gap
            if column is self._sort:
                gap = gap[1:] + ("▼" if self._descending else "▲")
            title = ink.span(column.title, "accent" if column is self._sort else "dim")
            line += [(gap, "accent"), *ink.fit(title, width, column.right)]
        return line

    def draw(self, width: int, height: int) -> None:
        if self._painted_for != (width, height):
            self._painted_for, self._fitted = (width, height), self._widths(width - 1)
            before, self._painted = self._painted, {y: self._line(y) for y in range(height)}
            self.repaint(y for y in range(height) if before.get(y) != self._painted[y])

    def render_line(self, y: int) -> Strip:
        line, kind = self._painted.get(y) or self._line(y)
        return self.paint(line, themes.row_style(self.app.theme, kind) if kind else None)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        self._painted = {}
        super().watch_scroll_y(old_value, new_value)

    def watch_has_focus(self, _has_focus: bool) -> None:
        self._repaint_rows(self._cursor)

    def _repaint_rows(self, *rows: int) -> None:
        for y in {at + 1 - self.scroll_offset.y for at in rows}:
            self._painted.pop(y, None)
            self.repaint([y])

    @property
    def _room(self) -> int:
        return max(1, self.scrollable_content_region.height - 1)

    def _reveal(self) -> None:
        top = min(max(self.scroll_offset.y, self._cursor - self._room + 1), self._cursor)
        if top != self.scroll_offset.y and self.size.height:
            self.scroll_to(y=top, animate=False, immediate=True, force=True)

    def _go(self, at: int) -> None:
        before, self._cursor = self._cursor, max(0, min(at, len(self.rows) - 1))
        self._reveal()
        self._repaint_rows(before, self._cursor)
        self.post_message(self.Moved())

    def on_resize(self) -> None:
        self.call_after_refresh(self._reveal)

    def action_move(self, rows: int) -> None:
        self._go(self._cursor + rows)

    def action_page(self, pages: int) -> None:
        self._go(self._cursor + pages * self._room)

    def action_choose(self) -> None:
        if self.current:
            self.post_message(self.Chosen())

    def on_click(self, event: events.Click) -> None:
        if not (offset := event.get_content_offset(self)):
            return
        if offset.y == 0:
            self._sort_at(offset.x)
        elif (at := offset.y - 1 + self.scroll_offset.y) < len(self.rows):
            self._go(at)
            if event.chain == 2:
                self.action_choose()

    def _sort_at(self, x: int) -> None:
        edge = 1
        for column, width in self._fitted:
            edge += column.gap + width
            if x < edge and (column.title or column.key) and not self._ordered:
                self._descending = column is self._sort and not self._descending
                self._sort = column
                self._rearrange()
                return
