"""Which readings are believed, and whose a card is."""

import pytest
from msgspec.structs import replace

from rigd.model.readings import CardProcess, Identity, Sensors
from rigd.policy.cards.foreign import DrawingWatch, foreign_use
from rigd.policy.health.doubts import Doubts

GIB = 2**30
BOARD = Identity(0, "GPU-0", "0000:01:00.0", max_limit_w=600, default_limit_w=450, max_clock_mhz=3105)
SOUND = Sensors(power_w=440, energy_j=1, limit_w=450, sm_clock_mhz=2700, memory_total_bytes=24 * GIB)
XORG = CardProcess(7, "Xorg", None, 2 * GIB, True, False)


def after_five_seconds(*samples):
    doubts = Doubts()
    return [doubts.sift(BOARD, samples[second % len(samples)], second) for second in range(5)][-1]


@pytest.mark.parametrize(
    ("wrong", "blank"),
    [
        ({"power_w": 588}, "power_w"),
        ({"power_w": 752}, "energy_j"),
        ({"power_w": 588, "limit_w": 600, "sm_clock_mhz": 210}, "power_w"),
        ({"temperature_c": 511}, "temperature_c"),
        ({"utilization_percent": 2**32 - 1}, "utilization_percent"),
        ({"memory_used_bytes": 2**64 - 2**20}, "memory_used_bytes"),
    ],
)
def test_what_cannot_be_true_is_unknown_and_named(wrong, blank):
    sensors, doubts = after_five_seconds(replace(SOUND, **wrong))
    assert (getattr(sensors, blank), len(doubts)) == (None, 1)


@pytest.mark.parametrize(
    "samples",
    [
        [SOUND],
        [replace(SOUND, limit_w=200)],  # The limit does not hold, which the budgets have to see.
        [replace(SOUND, power_w=588, limit_w=600)],
        [replace(SOUND, power_w=520), replace(SOUND, power_w=560)],
        [replace(SOUND, fan_percent=108, temperature_c=96)],
    ],
)
def test_what_may_be_true_is_believed(samples):
    assert after_five_seconds(*samples) == (samples[0], ())


@pytest.mark.parametrize(
    ("used_gib", "processes", "user"),
    [
        (2.5, [XORG], None),
        (2.5, [replace(XORG, memory_bytes=None)], None),
        (2.5, [XORG, CardProcess(8, "chrome", None, GIB // 4, True, True)], None),
        (6, [XORG, CardProcess(8, "blender", None, 4 * GIB, True, True)], "blender"),
        (2.5, [XORG, CardProcess(8, "python", None, GIB // 4, False, True)], "python"),
        (7, [replace(XORG, memory_bytes=GIB // 4)], "a program that rigd cannot see"),
        (2.5, [], "a program that rigd cannot see"),
    ],
)
def test_a_desktop_is_no_foreign_use(used_gib, processes, user):
    said = foreign_use(replace(SOUND, memory_used_bytes=int(used_gib * GIB), processes=tuple(processes)))
    assert said is None if user is None else said.startswith(user)


def test_a_game_is_foreign_use_and_the_load_that_a_job_leaves_behind_is_not():
    watch, drawing = (
        DrawingWatch(),
        replace(SOUND, memory_used_bytes=3 * GIB, utilization_percent=99, processes=(XORG,)),
    )
    watch.mark(replace(drawing, processes=(XORG, CardProcess(8, "python", None, GIB, False))), 0)
    assert [bool(foreign_use(watch.mark(drawing, second))) for second in (1, 2, 3)] == [False, False, True]
