"""How fast a card's fans should turn. Safety comes before quiet."""

import itertools
from dataclasses import dataclass

from rigd.model.config import Curve
from rigd.model.readings import Sensors

HOT_C = 80  # Under a ceiling, the cap is lowered above this, unless the owner has named a temperature.
CRITICAL_ABOVE_HOT_C = 10
CRITICAL_AT_MOST_C = 95
COOLED_BY_C = 5
HAND_BACK_BELOW_C = 10
CAP_PATIENCE_S = 60  # A lower cap has this long to cool the card.
LIFT_PERCENT_PER_S, SINK_PERCENT_PER_S = 2, 0.5
FALL_PERCENT_PER_S = 3


@dataclass(frozen=True)
class Wishes:
    curve: Curve | None
    hysteresis_c: float
    ceiling_percent: int | None
    hot_c: int


@dataclass(frozen=True)
class Steering:
    percent: float
    at: float
    taken_at_c: int
    lift_percent: float = 0  # The heat has raised the ceiling by this much.
    hot_since: float | None = None


def on_curve(curve: Curve, temperature_c: float) -> float:
    points = sorted(curve)
    for (low_c, low), (high_c, high) in itertools.pairwise(points):
        if low_c <= temperature_c < high_c:
            return low + (high - low) * (temperature_c - low_c) / (high_c - low_c)
    return points[0 if temperature_c < points[0][0] else -1][1]


def step(
    before: Steering | None, sensors: Sensors, wishes: Wishes, can_lower_cap: bool, now: float
) -> Steering | None:
    """Returns how to steer the fans next, or None to leave them to the card."""
    temperature_c, ceiling = sensors.temperature_c, wishes.ceiling_percent or 100
    if not temperature_c or not (wishes.curve or _is_too_loud(before, sensors, ceiling)):
        return None
    before = before or Steering(0, now, temperature_c)
    passed_s, is_hot = now - before.at, temperature_c > wishes.hot_c
    hot_since = (before.hot_since or now) if is_hot else None
    if temperature_c >= min(wishes.hot_c + CRITICAL_ABOVE_HOT_C, CRITICAL_AT_MOST_C):
        return Steering(100, now, before.taken_at_c, 100 - ceiling, hot_since)
    lift = before.lift_percent
    if hot_since and ceiling < 100 and not (can_lower_cap and now - hot_since < CAP_PATIENCE_S):
        lift = min(100 - ceiling, lift + LIFT_PERCENT_PER_S * passed_s)
    elif temperature_c <= wishes.hot_c - COOLED_BY_C:
        lift = max(0, lift - SINK_PERCENT_PER_S * passed_s)
    wanted: float = 100
    if wishes.curve and not lift:
        cooler = max(
            on_curve(wishes.curve, temperature_c + wishes.hysteresis_c),
            before.percent - FALL_PERCENT_PER_S * passed_s,
        )
        wanted = max(on_curve(wishes.curve, temperature_c), min(before.percent, cooler))
    # Only the card itself can stop its fans.
    return (
        Steering(min(wanted, ceiling + lift), now, before.taken_at_c, lift, hot_since)
        if wanted >= 1
        else None
    )


def _is_too_loud(before: Steering | None, sensors: Sensors, ceiling_percent: int) -> bool:
    """Without a curve, a ceiling takes the fans only from the card's passing it until the card has cooled."""
    if before:
        return ceiling_percent < 100 and (sensors.temperature_c or 0) > before.taken_at_c - HAND_BACK_BELOW_C
    return ceiling_percent < min(100, sensors.fan_percent or 0)
