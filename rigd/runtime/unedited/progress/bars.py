"""Works out a run's total steps from the tqdm bars that are open while it trains.

A bar may count steps, micro-batches, samples or epochs. So its total is converted at the rate at which it has
been seen to move.
"""

import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

_EPOCH = re.compile(r"epoch\W{0,3}(\d{1,9})(?:\s*(?:/|of)\s*(\d{1,9}))?", re.IGNORECASE)


class Estimate(NamedTuple):
    earlier_steps: int  # the steps of an earlier run, if the bar shows that this one has resumed it
    total: int | None


def open_bars() -> list[Any]:
    """Returns the open bars that have a total, the outermost first. Those of downloads are left out."""
    tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    with suppress(AttributeError, RuntimeError, TypeError):  # Another thread may be opening one.
        if bars := getattr(tqdm, "_instances", None):
            counting = (bar for bar in bars if 0 < (bar.total or 0) < math.inf and bar.unit != "B")
            return sorted(counting, key=lambda bar: bar.start_t)
    return []


@dataclass
class _Movement:
    first_step: int
    first_count: float
    count: float
    description: str
    steps_per_count: float | None = None

    def note(self, step: int, count: float) -> None:
        """tqdm updates its count only when it draws, so the count is exact only just after a change."""
        if count > self.count:
            rate = (step - self.first_step) / (count - self.first_count)
            self.count, self.steps_per_count = count, round(rate) if rate >= 1 else 1 / round(1 / rate)


class BarWatch:
    def __init__(self) -> None:
        self._movements: dict[tuple[int, float], _Movement] = {}
        self._first_moving: _Movement | None = None
        self._first_epoch = 1
        self._estimate = Estimate(0, None)

    def observe(self, step: int, bars: Sequence[Any]) -> Estimate:
        """Call it after each step. `step` counts those of this process, from 1."""
        before, self._movements, has_changed = self._movements, {}, False
        followed = []
        for bar in bars:
            key = id(bar), bar.start_t  # A bar that has been reset counts as a new one.
            if not (movement := before.get(key)) and bar.n >= bar.total:
                continue  # It has finished, and was never closed.
            movement = self._movements[key] = movement or _Movement(step, bar.n, bar.n, str(bar.desc))
            has_changed |= bar.n != movement.count
            movement.note(step, bar.n)
            followed.append((bar, movement))
        if has_changed:
            self._estimate = self._convert(followed)
        return self._estimate

    def _convert(self, followed: Sequence[tuple[Any, _Movement]]) -> Estimate:
        rate = steps = 0.0
        for bar, movement in reversed(followed):
            # An outer bar that has not moved yet is taken to count runs of the bar inside it.
            rate = movement.steps_per_count or steps
            steps = math.ceil(round(bar.total * rate, 6))
        bar, movement = followed[0]
        self._first_moving = self._first_moving or movement
        if (bars_left := self._count_bars_left(bar, movement, rate)) is None:
            return Estimate(self._estimate.earlier_steps, None)
        earlier = int(movement.first_count * rate)
        if earlier < 2 and not bar.initial:  # The script updates its bar before it steps.
            earlier = 0
        if movement is not self._first_moving:
            earlier = self._estimate.earlier_steps
            return Estimate(earlier, earlier + movement.first_step - 1 + int(steps) * bars_left)
        return Estimate(earlier, movement.first_step - 1 + int(steps) * bars_left)

    def _count_bars_left(self, bar: Any, movement: _Movement, steps_per_count: float) -> int | None:
        """Many scripts open one bar for each epoch. Only a title such as "Epoch 2/10" then tells how many."""
        at_first, now = _EPOCH.search(movement.description), _EPOCH.search(str(bar.desc))
        spans_epochs = steps_per_count > 1 or (at_first and now and at_first[1] != now[1])
        if now and not spans_epochs:
            self._first_epoch = min(self._first_epoch, int(now[1]))
            return max(1, int(now[2]) - int(now[1]) + self._first_epoch) if now[2] else None
        return 1 if movement is self._first_moving else None
