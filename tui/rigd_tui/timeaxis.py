"""The time axis of a graph, with round local times, and with marks for jobs, faults and reboots."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rigd.base import text
from rigd_tui import cells, ink, plots
from rigd_tui.ink import Line, Span, Tone

if TYPE_CHECKING:
    from rigd.client import records

DAY_S = 86_400
_MINUTES, _HOURS, _DAYS = (1, 2, 5, 10, 15, 30), (1, 2, 3, 6, 12), (1, 2, 3, 7, 14, 28)
_STEPS_S = (*(60 * n for n in _MINUTES), *(3600 * n for n in _HOURS), *(DAY_S * n for n in _DAYS))
LABEL_ROOM = 9
JOB, JOB_START, REBOOT = "━", "┣", "↻"


@dataclass(frozen=True)
class TimeAxis:
    history: records.History
    readings: records.Readings  # Their jobs and faults are marked.

    @property
    def _span_s(self) -> int:
        return len(self.readings["job_id"]) * self.history["interval_s"]

    def _column(self, unix_s: float, width: int) -> int:
        return min(width - 1, max(0, int((unix_s - self.history["start_unix_s"]) / self._span_s * width)))

    def rule(self, width: int) -> Line:
        job_ids, marks = self.readings["job_id"], ["─"] * width
        tones: list[Tone] = ["faint"] * width
        edges = [column * len(job_ids) // width for column in range(width + 1)]
        parts = (job_ids[first : max(end, first + 1)] for first, end in itertools.pairwise(edges))
        shown = [next(filter(None, reversed(part)), None) for part in parts]
        incidents = self._find_incidents(width)
        column = 0
        for job_id, run in itertools.groupby(shown):
            length = len(list(run))
            if job_id:
                is_crowded = length < 3 and shown[column - 1]
                start = JOB if is_crowded or not column else JOB_START
                label = f"{start}{job_id}"
                has_room = length > len(label) and incidents.keys().isdisjoint(
                    range(column + 1, column + len(label))
                )
                marks[column : column + length] = (label if has_room else start).ljust(length, JOB)
                tones[column : column + length] = ["dim"] * length
            column += length
        for column, mark in incidents.items():
            marks[column], tones[column] = mark
        return ink.from_cells(marks, tones)

    def _find_incidents(self, width: int) -> dict[int, Span]:
        """Returns the mark of each column that has a fault or a reboot."""
        faults = self.readings["faults"]
        found = {at * width // len(faults): cells.MARKS["fail"] for at, count in enumerate(faults) if count}
        for reboot in self.history["reboots"]:
            found[self._column(reboot["at_unix_s"], width)] = (
                REBOOT,
                "fail" if reboot["was_outage"] else "warn",
            )
        return found

    def labels(self, width: int) -> Line:
        """The row starts with the length of the whole axis."""
        start_unix_s, span_s = self.history["start_unix_s"], self._span_s
        step_s = next((each for each in _STEPS_S if each / span_s * width >= LABEL_ROOM), _STEPS_S[-1])
        row, offset_s = "", time.localtime(start_unix_s + span_s).tm_gmtoff
        first_unix_s = int(-((start_unix_s + offset_s) // -step_s) * step_s - offset_s)
        for unix_s in range(first_unix_s, int(start_unix_s + span_s) + 1, step_s):
            label = _label(unix_s, step_s)
            column = self._column(unix_s, width) - len(label) // 2
            if len(row) + bool(row) <= column <= width - len(label):
                row = row.ljust(column) + label
        length = text.period(span_s).replace(" ", "").ljust(plots.GUTTER)
        return [*ink.span(length, "cool"), *ink.span(row, "dim")]


def _label(unix_s: int, step_s: int) -> str:
    if step_s >= DAY_S:  # Noon has the right date even where summer time has begun or ended since.
        return time.strftime("%b %-d", time.localtime(unix_s + DAY_S // 2))
    moment = time.localtime(unix_s)
    return time.strftime("%H:%M" if moment.tm_hour or moment.tm_min else "%a", moment)
