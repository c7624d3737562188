"""From measured points to recommended caps.

Energy per step is flat near its least, so the lowest point measured is mostly the luckiest. The picks
come from a curve that is fitted through each cap's neighbours.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from rigd.model.tuning import Pick, Point

FEWEST_CAPS = 3
PICK_STEP_W = 5
NEIGHBOURHOOD = 0.12  # as a share of the cap


def choose(points: Sequence[Point], max_slowdown: float) -> tuple[Pick, Pick] | None:
    """The cap of least energy, and the lowest one within the slowdown."""
    tried_w = sorted({point.limit_w for point in points})
    if len(tried_w) < FEWEST_CAPS:
        return None
    between_w = range(math.ceil(tried_w[0] / PICK_STEP_W) * PICK_STEP_W, int(tried_w[-1]), PICK_STEP_W)
    limits_w = sorted({tried_w[0], *map(float, between_w), tried_w[-1]}, reverse=True)
    times = [(point.limit_w, math.log(point.step_s)) for point in points]
    energies = [(point.limit_w, math.log(point.step_j)) for point in points]
    top_s, top_j = _fitted(times, limits_w[0]), _fitted(energies, limits_w[0])
    curve = [
        Pick(
            w,
            round(math.expm1(_fitted(times, w) - top_s), 4),
            round(-math.expm1(_fitted(energies, w) - top_j), 4),
        )
        for w in limits_w
    ]
    within = next((above for above, pick in pairwise(curve) if pick.slowdown > max_slowdown), curve[-1])
    return max(curve, key=lambda pick: pick.energy_saving), within


def _fitted(samples: Sequence[tuple[float, float]], at_w: float) -> float:
    """A parabola by least squares in the log of the cap, with near samples weighing most."""
    distances = sorted({abs(math.log(limit_w / at_w)) for limit_w, _ in samples})
    width = max(NEIGHBOURHOOD, distances[:FEWEST_CAPS][-1] / 2)
    moments, products = [0.0] * 5, [0.0] * 3
    for limit_w, value in samples:
        x = math.log(limit_w / at_w) / width
        weight = math.exp(-x * x / 2)
        moments = [total + weight * x**power for power, total in enumerate(moments)]
        products = [total + weight * value * x**power for power, total in enumerate(products)]
    m0, m1, m2, m3, m4 = moments
    cofactors = m2 * m4 - m3 * m3, m2 * m3 - m1 * m4, m1 * m3 - m2 * m2
    determinant = sum(c * m for c, m in zip(cofactors, (m0, m1, m2), strict=True))
    if determinant < 1e-9:  # the caps lie too close together for a parabola
        return products[0] / m0
    return sum(c * p for c, p in zip(cofactors, products, strict=True)) / determinant
