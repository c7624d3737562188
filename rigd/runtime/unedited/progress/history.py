"""A run's losses and times in a fixed amount of memory, however long it lasts."""

import math
from typing import NamedTuple

MOST_POINTS = 400
FEWEST_TIMED_POINTS = 4  # The first steps compile and warm up.


class _Point(NamedTuple):
    step: int  # the last step that it covers
    at_s: float
    loss_sum: float
    steps: int

    def joined(self, later: "_Point") -> "_Point":
        return _Point(later.step, later.at_s, self.loss_sum + later.loss_sum, self.steps + later.steps)


class History:
    def __init__(self) -> None:
        self._points: list[_Point] = []
        self._steps_per_point = 1

    def add(self, step: int, at_s: float, loss: float | None) -> None:
        points, new = self._points, _Point(step, at_s, math.nan if loss is None else loss, 1)
        if points and step <= points[-1].step:  # A framework has begun another run.
            self._points, self._steps_per_point = [new], 1
        elif points and points[-1].steps < self._steps_per_point:
            points[-1] = points[-1].joined(new)
        elif len(points) < MOST_POINTS:
            points.append(new)
        else:
            self._points = [*map(_Point.joined, points[::2], points[1::2]), new]
            self._steps_per_point *= 2

    @property
    def step_s(self) -> float | None:
        """Returns a step's mean time in the later half of the run, with its evaluations and checkpoints."""
        points = self._points
        if len(points) < FEWEST_TIMED_POINTS:
            return None
        middle, last = points[len(points) // 2 - 1], points[-1]
        return (last.at_s - middle.at_s) / (last.step - middle.step)

    @property
    def curve(self) -> list[tuple[int, float | None]]:
        """Returns steps, each with the mean loss since the one before it."""
        return [
            (point.step, point.loss_sum / point.steps if math.isfinite(point.loss_sum) else None)
            for point in list(self._points)
        ]
