"""The caps to try: coarse steps from the top down, then finer ones where the answers lie."""

from collections.abc import Sequence

from rigd.model.tuning import Point
from rigd.policy.power.tune import picks

COARSE_STEPS = 8
# The sweep turns back once a cap is this much worse than the best, and slower than a job's own ups and
# downs could explain. The caps below are worse still, and slow to measure.
TURN_ENERGY_RATIO = 1.1
TURN_SLOWDOWN = 0.5


def caps_w(points: Sequence[Point], floor_w: float, max_slowdown: float) -> list[float]:
    """Returns all the caps of the sweep, as it looks after these points. The first point is the top cap."""
    top_w = points[0].limit_w
    step_w = max((top_w - floor_w) / COARSE_STEPS, picks.PICK_STEP_W)
    count = int((top_w - floor_w) / step_w + 1e-6) + 1
    coarse_w = [top_w, *(max(floor_w, round(top_w - n * step_w)) for n in range(1, count))]
    for done in range(picks.FEWEST_CAPS, min(len(points), len(coarse_w)) + 1):
        last = points[done - 1]
        wasteful = last.step_j > TURN_ENERGY_RATIO * min(point.step_j for point in points[:done])
        if wasteful and last.step_s > points[0].step_s * (1 + max(max_slowdown, TURN_SLOWDOWN)):
            coarse_w = coarse_w[:done]
            break
    found = picks.choose(points[: len(coarse_w)], max_slowdown) if len(points) >= len(coarse_w) else None
    if found is None:
        return coarse_w
    best_w, lowest_w = (pick.limit_w for pick in found)
    near_w = (best_w - step_w / 2, best_w, best_w + step_w / 2, lowest_w)
    fine_w = sorted({min(top_w, max(coarse_w[-1], round(w))) for w in near_w} - {top_w})
    # The top cap is repeated: every slowdown is relative to it, and the card was cool the first time.
    return [*coarse_w, *fine_w, top_w]
