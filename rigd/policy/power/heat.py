"""Lowers the cap of a card that is over the temperature ceiling, and gives it back slowly."""

from dataclasses import dataclass

from rigd.model.readings import Sensors

STEP_EVERY_S = 5  # a cooler takes about this long to show a change
HYSTERESIS_C = 5
LARGEST_STEP = 0.2


@dataclass(frozen=True)
class Throttle:
    limit_w: float
    temperature_c: int
    at: float


def step(
    before: Throttle | None, sensors: Sensors, ceiling_c: int, floor_w: float, top_w: float, now: float
) -> Throttle | None:
    """Returns the card's next throttle, or None to leave it at `top_w`, its limit when it is cool."""
    temperature_c = sensors.temperature_c
    if temperature_c is None or (before and now - before.at < STEP_EVERY_S):
        return before
    limit_w = min(before.limit_w, top_w) if before else top_w
    if temperature_c > ceiling_c:
        if not (before and temperature_c < before.temperature_c):  # Otherwise the last step is still working.
            # It steps down from the draw, since lowering a limit that is not reached would cool nothing.
            share = min(LARGEST_STEP, 0.02 * (1 + temperature_c - ceiling_c))
            limit_w = max(floor_w, round(min(limit_w, sensors.power_w or limit_w) * (1 - share)))
    elif before is None:
        return None
    elif (below_c := ceiling_c - HYSTERESIS_C - temperature_c) >= 0:
        limit_w = round(limit_w + top_w * min(LARGEST_STEP, 0.01 * (2 + below_c)))
        if limit_w >= top_w:
            return None
    return Throttle(limit_w, temperature_c, now)
