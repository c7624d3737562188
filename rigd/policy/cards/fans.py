"""How fast a card's fans should turn. Safety comes before quiet."""

import math
from dataclasses import dataclass, replace

from rigd.base.interpolation import interpolate
from rigd.model.config import Curve
from rigd.model.readings import Sensors
from rigd.policy.health import slowdown
from rigd.policy.links.linkwatch import is_loaded

HOT_C = 80  # A card is hot above this, unless the owner has set max_temperature_c.
CRITICAL_ABOVE_HOT_C = 10
CRITICAL_AT_MOST_C = 95
CRITICAL_MEMORY_C = 100
COOLED_BY_C = 5
HAND_BACK_BELOW_C = 10
CAP_PATIENCE_S = 60  # A lower cap has this long to cool the card.
RISE_PERCENT_PER_S, SINK_PERCENT_PER_S = 2, 0.5  # How fast heat moves the minimum speed.
FALL_PERCENT_PER_S = 3
FULL_SPEED_AFTER_LOAD_S = 120  # After a thermal slowdown, full speed outlasts the load by this long.
SPIN_UP_S = 5
UNSTALL_PERCENT_PER_S = 5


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
    taken_at: float
    taken_at_c: int
    heat_percent: float = 0  # The minimum that the heat needs. It overrides the curve and the ceiling.
    turning_percent: float = 0  # The minimum at which every fan turns, once one was seen to stand still.
    hot_since: float | None = None
    slowed_at: float = -math.inf  # When the latest thermal slowdown began.
    full_speed_until: float = -math.inf


def step(
    before: Steering | None, sensors: Sensors, wishes: Wishes, can_lower_cap: bool, now: float
) -> Steering | None:
    """Returns how to steer the fans next, or None to leave them to the card."""
    temperature_c, ceiling = sensors.temperature_c, wishes.ceiling_percent or 100
    if not temperature_c or not (wishes.curve or _is_too_loud(before, sensors, ceiling, now)):
        return None
    before = before or Steering(0, now, now, temperature_c)
    passed_s = now - before.at
    wanted: float = 100
    if wishes.curve:
        falling = max(
            interpolate(wishes.curve, temperature_c + wishes.hysteresis_c),
            before.percent - FALL_PERCENT_PER_S * passed_s,
        )
        wanted = max(interpolate(wishes.curve, temperature_c), min(before.percent, falling))
    after = _follow_heat(_follow_slowdown(before, sensors, now), sensors, wishes, can_lower_cap, now)
    percent = max(min(wanted, ceiling), after.heat_percent)
    if percent < 1:  # Only the card itself can stop its fans.
        return None
    turning = before.turning_percent
    if sensors.slowest_fan_rpm == 0 and now - before.taken_at >= SPIN_UP_S:
        turning = min(100, max(before.percent, sensors.fan_percent or 0) + UNSTALL_PERCENT_PER_S * passed_s)
    return replace(after, percent=max(percent, turning), at=now, turning_percent=turning)


def _is_overheating(sensors: Sensors) -> bool:
    """GeForce cards do not report their memory's temperature, so a slowdown is the only sign of it."""
    return slowdown.cause_of(sensors) == "thermal" or (sensors.memory_temperature_c or 0) >= CRITICAL_MEMORY_C


def _follow_slowdown(before: Steering, sensors: Sensors, now: float) -> Steering:
    """Keeps full speed for as long as the load lasts, since slower fans would bring the slowdown back.

    A single reading does not start that, because the bits can blip.
    """
    is_overheating, since_slowed_s = _is_overheating(sensors), now - before.slowed_at
    is_confirmed = is_overheating and slowdown.LASTS_S <= since_slowed_s <= FULL_SPEED_AFTER_LOAD_S
    if is_confirmed or (now < before.full_speed_until and (is_overheating or is_loaded(sensors))):
        return replace(before, full_speed_until=now + FULL_SPEED_AFTER_LOAD_S)
    if is_overheating and since_slowed_s > FULL_SPEED_AFTER_LOAD_S:
        return replace(before, slowed_at=now)
    return before


def _follow_heat(
    before: Steering, sensors: Sensors, wishes: Wishes, can_lower_cap: bool, now: float
) -> Steering:
    temperature_c, passed_s, percent = sensors.temperature_c or 0, now - before.at, before.heat_percent
    hot_since = (before.hot_since or now) if temperature_c > wishes.hot_c else None
    critical_c = min(wishes.hot_c + CRITICAL_ABOVE_HOT_C, CRITICAL_AT_MOST_C)
    if temperature_c >= critical_c or _is_overheating(sensors) or now < before.full_speed_until:
        percent = 100
    elif hot_since and not (can_lower_cap and now - hot_since < CAP_PATIENCE_S):
        percent = min(100, before.percent + RISE_PERCENT_PER_S * passed_s)
    elif temperature_c <= wishes.hot_c - COOLED_BY_C:
        percent = max(0, percent - SINK_PERCENT_PER_S * passed_s)
    return replace(before, heat_percent=percent, hot_since=hot_since)


def _is_too_loud(before: Steering | None, sensors: Sensors, ceiling_percent: int, now: float) -> bool:
    """Without a curve, rigd holds the fans from when they pass the ceiling until the card has cooled."""
    if before:
        is_warm = (sensors.temperature_c or 0) > before.taken_at_c - HAND_BACK_BELOW_C
        return ceiling_percent < 100 and (is_warm or now < before.full_speed_until)
    return ceiling_percent < min(100, sensors.fan_percent or 0)
