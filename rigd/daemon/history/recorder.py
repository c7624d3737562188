"""Takes a sample of the rig in each pass, and stores the samples in batches."""

import math
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rigd.daemon.store import historytables
from rigd.daemon.store.historytables import Row
from rigd.daemon.store.steadyclock import since_boot_s
from rigd.daemon.store.store import Store
from rigd.model.energy import Used
from rigd.model.events import Event
from rigd.model.history import Boot, Frame
from rigd.policy.history import merging, sampling, timeline
from rigd.policy.history.tiers import HOUR_S, STEPS_S, TIERS

SAVE_BUSY_S, SAVE_IDLE_S = 10, 60
LATE_PASS_S = 2  # A sample stands for this many further seconds, so that a slow pass leaves no gap.
ROWS_AT_ONCE = 120  # The backlog of a full disk is stored over several passes.
PRUNE_EVERY_S, PRUNED_AT_ONCE = 600, 2000
LEAST_ROWS = 360  # Each tier may grow to this many rows even on a disk that is nearly full.
_STORED_AS = "the history of the readings"


class Recorder:
    def __init__(self, store: Store, boot_id: str) -> None:
        self.boots = store.run(historytables.boots)  # The present one comes last.
        last, origin_s = self.boots[-1] if self.boots else None, int(since_boot_s())
        if not (last and last.boot_id == boot_id and origin_s >= last.origin_s + last.length_s - 1):
            self.boots.append(Boot(store.run(historytables.next_boot_number), boot_id, origin_s, time.time()))
        self.boot = self.boots[-1]
        self.faults: list[Sequence[str]] = []  # The cards of each fault since the last sample.
        self._store = store
        self._unfinished = self.boots[-2:-1]  # The boot before, whose last steps may not be rolled up yet.
        self._unsaved: deque[Row] = deque(maxlen=HOUR_S)
        self._latest: tuple[int, Frame] | None = None  # The sample whose length is not known yet.
        self._stands_until_s = 0
        self._is_urgent = False  # True if an unsaved sample has load or a fault.
        self._surges = sampling.SurgeWatch()
        self._is_alarming = False  # True if the latest sample may be the last before a power cut.
        self._saved_s = self._pruned_s = -math.inf

    def now_s(self) -> int:
        """Returns the present second of this boot, and dates the boot by the clock as it is now."""
        elapsed_s = since_boot_s() - self.boot.origin_s
        self.boot.start_unix_s = time.time() - elapsed_s
        return int(elapsed_s)

    def sampled_until_s(self) -> int:
        """Returns the end of the latest sample, or nearly the present if sampling has stopped."""
        return max(self._latest[0] + 1 if self._latest else self.boot.length_s, self.now_s() - LATE_PASS_S)

    def note(self, event: Event) -> None:
        if (event.is_fault or event.is_failure) and event.kind != "outage":  # That is marked as a reboot.
            self.faults.append(event.gpus)

    def let_stand(self) -> None:
        """Has the latest sample stand for the time up to now, in which nothing has changed."""
        if (now_s := self.now_s()) <= self._stands_until_s + 1 + LATE_PASS_S:
            self._stands_until_s = now_s

    def record(self, take_sample: Callable[[], Frame], cards_used: Used, wall_used: Used) -> None:
        """Adds the energy since the last call. Only the first call in a second takes a sample."""
        now_s = max(self.now_s(), self._latest[0] if self._latest else self.boot.length_s)
        if self._latest and self._latest[0] == now_s:
            sample = self._latest[1]
        else:
            self._finish_sample(now_s)
            sample, self.faults, self._stands_until_s = take_sample(), [], now_s
            self._is_alarming = self._surges.is_alarming(sample)
        cards_used, wall_used = sample.cards_used + cards_used, sample.wall_used + wall_used
        self._latest = now_s, replace(sample, cards_used=cards_used, wall_used=wall_used)

    def _finish_sample(self, next_s: int) -> None:
        if self._latest:
            (start_s, sample), self._latest = self._latest, None
            end_s = next_s if next_s <= self._stands_until_s + 1 + LATE_PASS_S else self._stands_until_s + 1
            frame = merging.stretch(sample, end_s - start_s)
            self._unsaved.append((start_s, historytables.encode(frame, self.boot)))
            self.boot.length_s = end_s
            self._is_urgent |= sampling.is_eventful(sample)

    def unsaved_rows(self) -> list[Row]:
        latest = [(self._latest[0], historytables.encode(self._latest[1], self.boot))] if self._latest else []
        return [*self._unsaved, *latest]

    def save(self, is_last: bool = False) -> None:
        """Stores the samples if that is due. Call it in each pass, and with `is_last` as the daemon stops."""
        now_s = self.now_s()
        if (is_last or self._is_alarming) and self._latest:
            self._is_alarming = False
            self._finish_sample(self._latest[0] + 1)
        elif now_s - self._saved_s < (SAVE_BUSY_S if self._is_urgent else SAVE_IDLE_S):
            return
        self._saved_s, batch = now_s, list(self._unsaved)[:ROWS_AT_ONCE]
        with self._store.attempting(_STORED_AS):
            self._store.run(self._write, batch, now_s)
            for _ in batch:
                self._unsaved.popleft()
            self._unfinished, self._is_urgent = [], False
            if self._unsaved:
                self._saved_s = -math.inf

    def _write(self, database: sqlite3.Connection, batch: Sequence[Row], now_s: int) -> None:
        for boot in self._unfinished:
            historytables.roll_up(database, boot, historytables.END_S)
        historytables.add(database, 1, self.boot, batch)
        until_s = self._unsaved[len(batch)][0] if len(self._unsaved) > len(batch) else self.boot.length_s
        added = {1: len(batch), **historytables.roll_up(database, self.boot, until_s)}
        historytables.save_boot(database, self.boot)
        if self._store.is_short_of_space:  # New rows replace the oldest, so the file stops growing.
            for step_s in STEPS_S:
                before = timeline.cutoff(self.boots, LEAST_ROWS * step_s)
                historytables.delete_oldest(database, step_s, before, added[step_s])
        if now_s - self._pruned_s >= PRUNE_EVERY_S and len(self._unsaved) == len(batch):
            self._pruned_s = now_s
            for step_s, kept_s in TIERS:
                historytables.delete_oldest(
                    database, step_s, timeline.cutoff(self.boots, kept_s), PRUNED_AT_ONCE
                )
