"""The end of one job's log."""

from __future__ import annotations

import re
from collections import deque
from itertools import islice
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.client import Client
from rigd_tui import ink
from rigd_tui.ink import Line

if TYPE_CHECKING:
    from rigd.client import records

TAIL_BYTES = 2**17
KEPT_LINES = 1000
LONGEST_LINE = 2000
_MOST_FRAMES = 4  # One read takes no more, as a job may print faster than anyone can follow
# Colours and what progress bars send are dropped. Any other control code is spelt out.
_DECORATION = re.compile(r"\x1b\[[0-9;]*[mKA]|\x1b\[\?25[hl]")


def _as_text(line: str) -> str:
    last_drawn = line.rstrip("\r").rpartition("\r")[2]
    cut = last_drawn[:LONGEST_LINE] + "…" if len(last_drawn) > LONGEST_LINE else last_drawn
    return text.printable(_DECORATION.sub("", cut).expandtabs())


class JobLog:
    def __init__(self, job: records.Job) -> None:
        self.key = job["id"], job["attempt"]
        self.refusal: str | None = None
        self._offset = 0
        self._lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._open_line = ""
        self._wrapped: dict[tuple[str, int], list[Line]] = {}

    def fetch(self, client: Client) -> list[records.LogFrame]:
        job_id, attempt = self.key
        frames = client.frames(job_id, attempt=attempt, offset=self._offset, tail_bytes=TAIL_BYTES)
        return list(islice(frames, _MOST_FRAMES))

    def take(self, frames: list[records.LogFrame]) -> bool:
        """Adds the frames to the log, and returns True if they had anything new."""
        before = self._offset, self._open_line
        for frame in frames:
            if frame["offset"] - self._offset > TAIL_BYTES:
                self._lines.append("[…] `rigctl logs` has what is left out here")
            self._lines.extend(map(_as_text, frame["lines"].split("\n")[-KEPT_LINES - 1 : -1]))
            self._offset, self._open_line = frame["offset"], _as_text(frame["open_line"])
        return before != (self._offset, self._open_line)

    def draw(self, width: int) -> list[Line]:
        if self.refusal:
            return ink.wrap(ink.span(self.refusal, "warn"), width)
        lines, known = [*self._lines, *filter(None, [self._open_line])], self._wrapped
        self._wrapped = {
            (ln, width): known.get((ln, width)) or ink.wrap([(ln, "plain")], width) for ln in lines
        }
        return [part for line in lines for part in self._wrapped[line, width]]
