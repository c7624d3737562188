"""The resolutions at which readings are kept."""

from typing import NamedTuple

HOUR_S, DAY_S = 3600, 86_400


class Tier(NamedTuple):
    step_s: int
    kept_s: int  # Counts only time in which the machine was up, so no wrong date can delete anything.


# Each step divides the next. The steps are close enough for a graph of any span to need no further merging.
TIERS = (
    Tier(1, HOUR_S + 300),
    Tier(10, DAY_S + HOUR_S),
    Tier(60, 32 * DAY_S),
    Tier(600, 32 * DAY_S),
    Tier(HOUR_S, 2 * 366 * DAY_S),
    Tier(DAY_S, 10 * 366 * DAY_S),
)
STEPS_S = tuple(tier.step_s for tier in TIERS)
