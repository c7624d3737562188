"""One measurement, from the steps and the energy of a stretch of time."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

from rigd.model.tuning import Point
from rigd.policy.power.energy import Span

FEWEST_STEPS = 8
PAUSE_RATIO = 3  # a step that takes this many times the usual holds an evaluation or a checkpoint

Tick = tuple[int, float]  # The optimizer steps so far, and the monotonic time.


def measure(
    limit_w: float, ticks: Sequence[Tick], spans: Sequence[Sequence[Span]], window_s: float
) -> Point | None:
    """Returns a point, or None until there are enough steps and time.

    `spans` has a sequence for each card.
    """
    stretches = [(b - a, start, end) for (a, start), (b, end) in pairwise(ticks) if b > a and end > start]
    if not stretches:
        return None
    usual_s = statistics.median((end - start) / steps for steps, start, end in stretches)
    pauses = [(start, end) for steps, start, end in stretches if end - start > PAUSE_RATIO * usual_s * steps]
    steady = [(steps, end - start) for steps, start, end in stretches if (start, end) not in pauses]
    steps, seconds = sum(steps for steps, _ in steady), sum(seconds for _, seconds in steady)
    if steps < FEWEST_STEPS or seconds < window_s:
        return None
    power_w = 0.0
    for own in spans:
        inside = [s for s in own if s.energy_j and ticks[0][1] <= (s.start + s.end) / 2 <= ticks[-1][1]]
        calm = [s for s in inside if not any(s.start < end and start < s.end for start, end in pauses)]
        if not (used := calm or inside):
            return None
        power_w += sum(s.energy_j or 0 for s in used) / sum(s.end - s.start for s in used)
    return Point(limit_w, seconds / steps, round(power_w, 1), steps, _step_noise(steady, seconds / steps))


def _step_noise(stretches: Sequence[tuple[int, float]], step_s: float) -> float | None:
    """Returns the standard deviation of one step's time, as a share of that time.

    A stretch of several steps evens their noise out, which its weight makes up for.
    """
    if len(stretches) < 2:
        return None
    squares = sum(steps * (seconds / steps / step_s - 1) ** 2 for steps, seconds in stretches)
    return round(math.sqrt(squares / (len(stretches) - 1)), 4)
