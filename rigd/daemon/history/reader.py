"""Reads the history. Times are seconds on the axis that policy/history/timeline.py lays out."""

import asyncio
import math
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from rigd.daemon.history.recorder import Recorder
from rigd.daemon.store import historytables
from rigd.daemon.store.historytables import END_S, Row
from rigd.daemon.store.store import Store
from rigd.model.history import Boot, Frame, Reboot
from rigd.policy.history import leadup, merging, timeline
from rigd.policy.history.tiers import STEPS_S

LONGEST_SAMPLE_S = 10  # More than a sample of a resting rig stands for.
DECODED_AT_ONCE = 100  # After this many frames, a request lets the loop go on.


class Window(NamedTuple):
    """The steps of a graph."""

    start_s: int
    step_s: int
    steps: int

    @property
    def end_s(self) -> int:
        return self.start_s + self.steps * self.step_s


class Stored(NamedTuple):
    start_s: int
    boot: Boot
    content: bytes

    def decode(self, uuids: Collection[str] | None = None) -> Frame:
        return historytables.decode(self.content, self.boot, uuids)


class History:
    def __init__(self, store: Store, recorder: Recorder) -> None:
        self._store = store
        self._recorder = recorder

    def end_s(self) -> int:
        """Returns the end of the latest sample."""
        return self._recorder.sampled_until_s()

    def unix_s(self, second: int) -> float:
        return self._recorder.boot.start_unix_s + second

    @property
    def first_unix_s(self) -> float:
        return self.unix_s(min(placed.start_s for placed in timeline.place(self._recorder.boots)))

    def reboots(self, start_s: int, end_s: int) -> list[Reboot]:
        return timeline.reboots(self._recorder.boots, start_s, end_s)

    def window(self, seconds: int, until_unix_s: float | None, most_steps: int) -> Window:
        """Returns the finest steps that are few enough, and that are still kept for the whole period."""
        end_s = self.end_s()
        if until_unix_s is not None:
            end_s = min(end_s, round(until_unix_s - self.unix_s(0)))
        fitting = [step_s for step_s in STEPS_S if seconds <= most_steps * step_s] or [STEPS_S[-1]]
        step_s = next(
            (each for each in fitting[:-1] if self._reaches(each, end_s - seconds, end_s)), fitting[-1]
        )
        steps = math.ceil(seconds / step_s)
        return Window((math.ceil(end_s / step_s) - steps) * step_s, step_s, steps)

    def _reaches(self, step_s: int, start_s: int, end_s: int) -> bool:
        """Returns False if a coarser tier has readings of the period that this one has pruned."""
        boots, own_s = self._recorder.boots, end_s
        if oldest := self._store.run(historytables.oldest, step_s):
            placed = next((each for each in timeline.place(boots) if each.boot.number == oldest[0]), None)
            own_s = placed.start_s + oldest[1] if placed else start_s
        return own_s <= start_s or not any(
            self._store.run(
                historytables.has_rows,
                each_s,
                boot,
                start_s - offset_s - each_s + 1,
                min(end_s, own_s - each_s + 1) - offset_s,
            )
            for each_s in STEPS_S[STEPS_S.index(step_s) + 1 :]
            for boot, offset_s in timeline.overlapping(boots, start_s, min(end_s, own_s))
        )

    async def frames(self, window: Window, uuids: Collection[str]) -> list[Frame]:
        """Returns a frame for each step, which is empty where there are no readings."""
        start_s, step_s, steps = window
        found = self.tier(step_s, start_s - (LONGEST_SAMPLE_S if step_s == 1 else 0), window.end_s, True)
        by_step: dict[int, list[Frame]] = defaultdict(list)
        for number, stored in enumerate(found, 1):
            frame, position = stored.decode(uuids), (stored.start_s - start_s) // step_s
            by_step[position].append(frame)
            if step_s == 1 and frame.seconds > 1:
                later = [merging.without_counts(frame)]
                by_step.update((position + each, list(later)) for each in range(1, frame.seconds))
            if not number % DECODED_AT_ONCE:
                await asyncio.sleep(0)
        merged = []
        for position in range(steps):
            merged.append(merging.merge(by_step[position]) if position in by_step else Frame())
            if len(by_step.get(position, ())) > 1:
                await asyncio.sleep(0)
        return merged

    def tier(self, step_s: int, start_s: int, end_s: int, with_latest: bool = False) -> list[Stored]:
        """Returns a tier's frames. `with_latest` adds finer ones for the step that has not ended yet."""
        found = []
        for boot, offset_s in timeline.overlapping(self._recorder.boots, start_s, end_s):
            first_s, last_s = start_s - offset_s, end_s - offset_s
            rows = self._rows(step_s, boot, first_s, last_s)
            if with_latest and boot is self._recorder.boot:
                after_s = rows[-1][0] + step_s if rows else first_s
                rows += self._cover(boot, after_s, last_s, STEPS_S[: STEPS_S.index(step_s)])
            found += [Stored(offset_s + each_s, boot, content) for each_s, content in rows]
        return found

    def covering(self, start_s: int, end_s: int) -> list[Stored]:
        """Returns as few frames as cover a period, with the finest that are kept at its ends."""
        found = []
        for boot, offset_s in timeline.overlapping(self._recorder.boots, start_s, end_s):
            is_to_the_end = boot is not self._recorder.boot and end_s - offset_s >= boot.length_s
            rows = self._cover(
                boot, start_s - offset_s, END_S if is_to_the_end else end_s - offset_s, STEPS_S
            )
            found += [Stored(offset_s + each_s, boot, content) for each_s, content in rows]
        return found

    def lead_up(self, uuid: str, before_this_boot: bool = False) -> tuple[str, ...]:
        """Describes the last readings of a card or of the rig. A failing database counts as having none."""
        for boot in self._recorder.boots[-2:-1] if before_this_boot else [self._recorder.boot]:
            with suppress(sqlite3.Error):
                rows = self._rows(1, boot, boot.length_s - leadup.SPAN_S, END_S)
                samples = [
                    (boot.start_unix_s + second, historytables.decode(content, boot, [uuid]))
                    for second, content in rows
                ]
                return leadup.describe(samples, uuid)
        return leadup.describe([], uuid)

    def _rows(self, step_s: int, boot: Boot, start_s: int, end_s: int) -> list[Row]:
        rows = self._store.run(historytables.rows, step_s, boot, start_s, end_s)
        if step_s == 1 and boot is self._recorder.boot:
            rows += [row for row in self._recorder.unsaved_rows() if start_s <= row[0] < end_s]
        return rows

    def _cover(self, boot: Boot, start_s: int, end_s: int, steps_s: tuple[int, ...]) -> Iterator[Row]:
        if not steps_s or end_s <= max(0, start_s):
            return
        *finer, step_s = steps_s
        if not (whole := self._rows(step_s, boot, start_s, end_s - step_s + 1)):
            yield from self._cover(boot, start_s, end_s, tuple(finer))
            return
        yield from self._cover(boot, start_s, whole[0][0], tuple(finer))
        yield from whole
        if whole[-1][0] + step_s < boot.length_s or boot is self._recorder.boot:
            yield from self._cover(boot, whole[-1][0] + step_s, end_s, tuple(finer))
