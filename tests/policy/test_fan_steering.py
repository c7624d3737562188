"""The speed that rigd chooses for a card's fans, second by second."""

import pytest

from rigd.model.readings import Sensors
from rigd.policy.cards import fans

CURVE = ((50, 30), (70, 60), (80, 100))
THERMAL_SLOWDOWN = 0x20


def steer(temperatures_c, ceiling=None, can_lower_cap=True, curve=CURVE):
    steering, wishes = None, fans.Wishes(curve, 3, ceiling, 80)
    for now, temperature_c in enumerate(temperatures_c, 1):
        steering = fans.step(steering, Sensors(temperature_c=temperature_c), wishes, can_lower_cap, now)
        yield steering and round(steering.percent)


def test_fans_rise_at_once_and_fall_only_past_the_hysteresis():
    assert list(steer([60, 70, 68, 70, 67, 50, 50, None])) == [45, 60, 60, 60, 60, 57, 54, None]
    assert list(steer([30, 50], curve=((40, 0), (60, 60)))) == [None, 30]


def test_a_ceiling_gives_way_once_a_lower_cap_cannot_help():
    assert set(steer([84] * 60, ceiling=50)) == {50}
    assert list(steer([84] * 90, ceiling=50))[-1] == 100
    assert list(steer([84] * 4, ceiling=50, can_lower_cap=False)) == [50, 52, 54, 56]
    assert list(steer([84, 90, *[70] * 100], ceiling=50))[1::100] == [100, 50]
    assert list(steer([90], curve=((50, 30),))) == [100]


def play(seconds, read, curve=CURVE, ceiling=None):
    """Returns the speed in each second. `read` makes the sensors from the time and the last speed."""
    steering, speeds = None, [None]
    for now in range(1, seconds + 1):
        steering = fans.step(steering, read(now, speeds[-1]), fans.Wishes(curve, 3, ceiling, 80), False, now)
        speeds.append(steering and round(steering.percent))
    return speeds[1:]


@pytest.mark.parametrize(("curve", "ceiling"), [(CURVE, None), (None, 50), (CURVE, 50)])
def test_hot_memory_gets_full_speed_until_the_load_has_ended(curve, ceiling):
    def read(now, percent):
        is_loaded = now <= 3600
        is_slowed = is_loaded and (now < 5 or percent < 90)
        return Sensors(
            temperature_c=(60 if is_slowed else 48) if is_loaded else 40,
            fan_percent=percent or 100 * is_loaded,
            utilization_percent=100 * is_loaded,
            slowdown_reasons=THERMAL_SLOWDOWN * is_slowed,
        )

    speeds = play(4000, read, curve, ceiling)
    assert (set(speeds[:3600]), speeds[-1]) == ({100}, 30 if curve else None)


def test_one_reading_of_a_slowdown_does_not_hold_the_fans_at_full_speed():
    def read(now, _):
        return Sensors(temperature_c=60, utilization_percent=100, slowdown_reasons=0x40 * (now == 10))

    speeds = play(130, read)
    assert (speeds[8], speeds[9], speeds[-1]) == (45, 100, 50)


def test_a_curve_that_is_too_weak_gives_way_and_settles():
    def read(_, percent):
        return Sensors(temperature_c=round(100 - 0.3 * (percent or 70)))

    speeds = play(600, read, curve=((0, 40),))
    assert len(set(speeds[60:])) == 1 and read(0, speeds[-1]).temperature_c <= 80


def test_a_fan_that_stands_still_is_raised_until_it_turns():
    def read(_, percent):
        return Sensors(temperature_c=40, fan_percent=percent, slowest_fan_rpm=900 * ((percent or 0) >= 48))

    speeds = play(60, read)
    assert (speeds[0], set(speeds[15:])) == (30, {50})
