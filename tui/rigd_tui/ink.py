"""Lines of plain text with tones. All that the dashboard shows is made of these, and so is never markup."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip

from rigd.base import text

Tone = Literal[
    "plain", "bold", "dim", "faint", "ok", "warn", "fail", "accent", "cool", "alarm", "badge", "tab"
]
Span = tuple[str, Tone]
Line = list[Span]
Palette = Mapping[Tone, Style]

_FILLED = {"alarm", "badge", "tab"}  # These tones show on a space too.
_WORDS = re.compile(r"\S+\s*|\s+")


def span(words: str, tone: Tone = "plain") -> Line:
    return [(text.printable(words), tone)]


def from_cells(cells: Sequence[str], tones: Sequence[Tone]) -> Line:
    """Joins characters of the dashboard's own, each with its tone, into as few spans as it can."""
    runs = itertools.groupby(zip(cells, tones, strict=True), lambda both: both[1])
    return [("".join([cell for cell, _ in run]), tone) for tone, run in runs]


def plain(line: Line) -> str:
    return "".join([words for words, _ in line])


def width_of(line: Line) -> int:
    return cell_len(plain(line))


def fit(line: Line, width: int, right: bool = False) -> Line:
    """Pads a line to the width, or cuts it with an ellipsis."""
    spare = width - width_of(line)
    if spare >= 0:
        padding: Span = (" " * spare, "plain")
        return [padding, *line] if right else [*line, padding]
    kept: Line = []
    for words, tone in line if width > 0 else ():
        if cell_len(words) >= width:
            return [*kept, (set_cell_size(words, width - 1) + "…", tone)]
        kept.append((words, tone))
        width -= cell_len(words)
    return kept


def join(parts: Iterable[Line], between: str = " · ") -> Line:
    line: Line = []
    for part in filter(None, parts):
        line += [(between, "dim"), *part] if line else part
    return line


def spread(left: Line, right: Line, width: int) -> Line:
    return fit(left, max(0, width - width_of(right))) + right


def wrap(line: Line, width: int, lead: Line | None = None) -> list[Line]:
    """Breaks between words. `lead` stands before the first line, and the others are indented to match."""
    indent = width_of(lead or [])
    room = max(width - indent, 8)
    lines: list[Line] = [list(lead or [])]
    if width_of(line) <= room:
        return [lines[0] + line]
    used = 0
    for words, tone in line:
        for word in _WORDS.findall(words):
            for piece in chop_cells(word, room) if cell_len(word.rstrip()) > room else [word]:
                if used and used + cell_len(piece.rstrip()) > room:
                    lines.append([(" " * indent, "plain")])
                    used = 0
                lines[-1].append((piece, tone))
                used += cell_len(piece)
    return lines


def fields(pairs: Sequence[tuple[str, Line | None]], width: int) -> list[Line]:
    """Lays out labels with their values, leaving out those that have none."""
    room = max(len(label) for label, _ in pairs) + 2
    return [
        line for label, value in pairs if value for line in wrap(value, width, span(label.ljust(room), "dim"))
    ]


def heading(title: str, width: int, aside: Line | None = None) -> Line:
    left = [*span(title, "accent"), (" ", "plain")]
    right: Line = [(" ", "plain"), *aside] if aside else []
    rule: Span = ("─" * max(0, width - width_of(left) - width_of(right)), "faint")
    return fit([*left, rule, *right], width)


def bar(share: float | None, width: int, tone: Tone, mark: float | None = None) -> Line:
    """Draws a share as a bar. `mark` is a second, larger share, such as what the limits allow."""
    filled = 0 if not share or share < 0.01 else min(width, max(1, round(share * width)))
    marked = 0 if mark is None else max(0, min(width, round(mark * width)) - filled)
    return [("━" * filled, tone), ("┄" * marked, tone), ("─" * (width - filled - marked), "faint")]


def strip(line: Line, width: int, palette: Palette, base: Style) -> Strip:
    """Renders a line in as few segments as it can, since each costs at every step to the terminal."""
    merged: Line = []
    for words, tone in [*line, *span(" " * (width - width_of(line)))]:
        before = merged[-1][1] if merged else None
        if before and (tone == before or not (words.strip() or {tone, before} & _FILLED)):
            merged[-1] = merged[-1][0] + words, before
        else:
            merged.append((words, tone))
    return Strip([Segment(words, base + palette[tone]) for words, tone in merged]).adjust_cell_length(width)
