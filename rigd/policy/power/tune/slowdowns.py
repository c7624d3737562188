"""How much longer a step takes at each cap than at the highest, and how sure that is.

Step times rise ever faster as the cap falls, often from a sharp knee. A smooth fit cuts that bend and can
err either way, whereas a straight line between two measured caps errs on the slow side.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean

from rigd.model.tuning import Point

MARGIN_ERRORS = 1.645  # Noise exceeds this many standard errors in one measurement of twenty.


class Slowdowns:
    """Estimates the slowdown at any cap within the measured range, from points at two caps or more."""

    def __init__(self, points: Sequence[Point]) -> None:
        self._limits_w = sorted({point.limit_w for point in points})
        by_cap = [[point for point in points if point.limit_w == limit_w] for limit_w in self._limits_w]
        steps = [sum(point.steps for point in same) for same in by_cap]
        log_times = _never_rising([_log_time(same) for same in by_cap], steps)
        self._log_ratios = [log_time - log_times[-1] for log_time in log_times]
        self._margins: list[float] | None = None
        if (noise := _step_noise(by_cap)) is not None:
            errors = [noise * math.sqrt(1 / count + 1 / steps[-1]) for count in steps[:-1]]
            self._margins = [*(MARGIN_ERRORS * error for error in errors), 0]

    def likely(self, limit_w: float) -> float:
        return round(math.expm1(self._between(self._log_ratios, limit_w)), 4)

    def at_most(self, limit_w: float) -> float | None:
        """Returns the slowdown plus its margin, or None if the points tell nothing of their noise."""
        if self._margins is None:
            return None
        log_ratio = self._between(self._log_ratios, limit_w) + self._between(self._margins, limit_w)
        return round(math.expm1(log_ratio), 4)

    def _between(self, values: Sequence[float], limit_w: float) -> float:
        above = max(1, bisect_left(self._limits_w, limit_w))
        low_w, high_w = self._limits_w[above - 1 : above + 1]
        part = (limit_w - low_w) / (high_w - low_w)
        return values[above - 1] * (1 - part) + values[above] * part


def _log_time(points: Sequence[Point]) -> float:
    return sum(p.steps * math.log(p.step_s) for p in points) / sum(p.steps for p in points)


def _never_rising(values: Sequence[float], weights: Sequence[int]) -> list[float]:
    """Replaces neighbours that rise by their weighted mean, since a higher cap is never slower."""
    runs: list[tuple[float, int, int]] = []  # The mean, the weight and the length of each run.
    for mean, weight in zip(values, weights, strict=True):
        length = 1
        while runs and runs[-1][0] < mean:
            mean_before, weight_before, length_before = runs.pop()
            mean = (mean * weight + mean_before * weight_before) / (weight + weight_before)
            weight, length = weight + weight_before, length + length_before
        runs.append((mean, weight, length))
    return [mean for mean, _, length in runs for _ in range(length)]


def _step_noise(by_cap: Sequence[Sequence[Point]]) -> float | None:
    """Returns the noise from step to step, or more if repeated caps differ by more than it explains.

    A job that drifts over seconds looks steady within each measurement, and only the repeats show it.
    """
    variances = []
    if within := [point.step_noise**2 for same in by_cap for point in same if point.step_noise is not None]:
        variances.append(fmean(within))
    if repeats := sum(len(same) - 1 for same in by_cap):
        squares = (p.steps * (math.log(p.step_s) - _log_time(same)) ** 2 for same in by_cap for p in same)
        variances.append(sum(squares) / repeats)
    return math.sqrt(max(variances)) if variances else None
