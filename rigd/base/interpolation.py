"""Reads a value off a curve that is given by its points."""

import itertools
from collections.abc import Iterable, Sequence


def interpolate(curve: Iterable[Sequence[float]], x: float) -> float:
    """Follows straight lines between the points, and stays level beyond the first and the last."""
    points = sorted(map(tuple, curve))
    for (low_x, low), (high_x, high) in itertools.pairwise(points):
        if low_x <= x < high_x:
            return low + (high - low) * (x - low_x) / (high_x - low_x)
    return points[0 if x < points[0][0] else -1][1]
