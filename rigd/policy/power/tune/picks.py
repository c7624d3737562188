"""Derives the recommended caps from the measured points.

Energy per step is flat near its least, so the lowest point measured is mostly the luckiest. The energy
therefore comes from a curve that is fitted through each cap's neighbours.
"""

import math
from collections.abc import Sequence

from rigd.model.tuning import Pick, Point
from rigd.policy.power.tune.slowdowns import Slowdowns

FEWEST_CAPS = 3
PICK_STEP_W = 5
NEIGHBOURHOOD = 0.12  # The least width of the fit, as a share of the cap.


def choose(points: Sequence[Point], max_slowdown: float) -> tuple[Pick, Pick] | None:
    """Returns the cap of least energy, and the lowest that is within the slowdown even with its margin."""
    tried_w = sorted({point.limit_w for point in points})
    if len(tried_w) < FEWEST_CAPS:
        return None
    between_w = range(math.ceil(tried_w[0] / PICK_STEP_W) * PICK_STEP_W, int(tried_w[-1]), PICK_STEP_W)
    limits_w = sorted({tried_w[0], *map(float, between_w), tried_w[-1]}, reverse=True)
    energies = [(point.limit_w, math.log(point.step_j)) for point in points]
    top_j, slowdowns = _fitted(energies, limits_w[0]), Slowdowns(points)
    curve = [
        Pick(
            w, slowdowns.likely(w), round(-math.expm1(_fitted(energies, w) - top_j), 4), slowdowns.at_most(w)
        )
        for w in limits_w
    ]
    within = [pick for pick in curve if (pick.slowdown_at_most or pick.slowdown) <= max_slowdown]
    return max(curve, key=lambda pick: pick.energy_saving), within[-1]


def _fitted(samples: Sequence[tuple[float, float]], at_w: float) -> float:
    """Returns the value at `at_w` of a parabola that is fitted to the samples.

    The fit is by least squares in the log of the cap, and near samples weigh most.
    """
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
