"""How a simulated card's speed follows its power limit.

The step times are those of an RTX 3090, from qwertyforce/optimal_power_limit_for_dl.
"""

from itertools import pairwise

DEFAULT_W = 350
LIMITS_W = (
    150,
    160,
    170,
    180,
    190,
    200,
    210,
    220,
    230,
    240,
    250,
    260,
    270,
    280,
    290,
    300,
    320,
    350,
    400,
    480,
)
# fmt: off
STEP_MS = {
    "amp": (1644, 1227, 988, 810, 699, 612, 547, 496, 461, 441, 425, 413, 400, 392, 385, 380, 370, 361, 352,
            345),
    "fp32": (5628, 4420, 3454, 2875, 2478, 2189, 1955, 1773, 1626, 1504, 1409, 1340, 1279, 1233, 1193, 1162,
             1121, 1072, 1022, 986),
}
# fmt: on


def speed(curve: str, limit_share: float) -> float:
    """Returns the speed at a limit. Both are shares of their value at the default limit."""
    times_ms = STEP_MS[curve]
    at_default_ms = times_ms[LIMITS_W.index(DEFAULT_W)]
    points = [
        (0.0, 0.0),
        *((w / DEFAULT_W, at_default_ms / ms) for w, ms in zip(LIMITS_W, times_ms, strict=True)),
    ]
    for (low, slow), (high, fast) in pairwise(points):
        if limit_share <= high:
            return slow + (fast - slow) * (limit_share - low) / (high - low)
    return points[-1][1]
