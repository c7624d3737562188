"""`rigctl power tune`."""

import csv
import json
import random
import signal
import statistics
from functools import partial
from itertools import accumulate, pairwise

import pytest

from rigd.model.tuning import Point
from rigd.policy.power.energy import Span
from rigd.policy.power.tune import picks, sweep, window
from rigd.sim import curves
from support.harness import SHARED, assert_refused, cards_toml, eventually

# It knows nothing of rigd, and has two optimizers.
SCRIPT = """
    import sys, time, torch

    weights = torch.ones(2, requires_grad=True)
    optimizers = [torch.optim.SGD([weights], lr=0.001) for _ in range(2)]
    for step in range(int(sys.argv[1])):
        time.sleep(0.02)
        weights.square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    print("weights", weights.tolist())
"""
FOR_EVER = "--", 10**9


@pytest.fixture
def rig(start):
    rig = start(cards_toml(2, extra="noise = 0.02"))
    rig.write("train.py", SCRIPT)
    return rig


def step_s(curve, limit_w):
    return 1 / curves.speed(curve, limit_w / 350)


def swept(time_s, top_w, max_slowdown, noise, generator):
    """The points of a whole sweep, each from the fewest steps that a measurement may have."""
    points, caps_w = [], [top_w]
    while len(points) < len(caps_w):
        limit_w = caps_w[len(points)]
        times_s = [time_s(limit_w) * generator.gauss(1, noise) for _ in range(window.FEWEST_STEPS)]
        ticks = list(enumerate(accumulate(times_s, initial=0)))
        draw_w = limit_w * statistics.fmean(generator.gauss(1, noise) for _ in range(4))
        spans = [Span(0, sum(times_s), draw_w * sum(times_s), None, None)]
        points.append(window.measure(limit_w, ticks, [spans], 0))
        caps_w = sweep.caps_w(points, 100, max_slowdown)
    return points


@pytest.mark.parametrize("top_w", [350, 480])
@pytest.mark.parametrize("curve", ["amp", "fp32"])
def test_with_noise_the_picks_are_near_the_least_energy_and_within_the_slowdown(curve, top_w):
    generator, slowdowns, reported = random.Random(5), [], []
    least_j = min(limit_w * step_s(curve, limit_w) for limit_w in range(150, top_w))
    for _ in range(50):
        points = swept(partial(step_s, curve), top_w, 0.05, 0.02, generator)
        best, lowest = picks.choose(points, 0.05)
        assert best.limit_w * step_s(curve, best.limit_w) <= 1.02 * least_j
        assert lowest.slowdown <= lowest.slowdown_at_most <= 0.05
        assert len(points) <= 14
        slowdowns.append(step_s(curve, lowest.limit_w) / step_s(curve, top_w) - 1)
        reported.append(lowest.slowdown)
    assert sum(slowdown <= 0.05 for slowdown in slowdowns) >= 48
    assert max(slowdowns) < 0.06
    assert statistics.fmean(slowdowns) > 0.025
    assert statistics.fmean(reported) == pytest.approx(statistics.fmean(slowdowns), abs=0.004)


@pytest.mark.parametrize("max_slowdown", [0.02, 0.05, 0.15])
@pytest.mark.parametrize(
    "time_s", [partial(step_s, "amp"), partial(step_s, "fp32"), lambda limit_w: max(1, 240 / limit_w) ** 2]
)
def test_without_noise_the_pick_is_within_the_slowdown_and_a_step_from_the_lowest(time_s, max_slowdown):
    _, lowest = picks.choose(swept(time_s, 350, max_slowdown, 0, random.Random(0)), max_slowdown)
    assert time_s(lowest.limit_w) <= 1 + max_slowdown < time_s(lowest.limit_w - 2 * picks.PICK_STEP_W)
    assert lowest.slowdown == pytest.approx(time_s(lowest.limit_w) - 1, abs=0.005)


def test_the_margin_follows_the_noise_within_and_between_measurements():
    def pick(step_noise, *more):
        line = [Point(w, 1 + (350 - w) / 1000, w, 50, step_noise) for w in (350, 300, 250)]
        return picks.choose([*line, *more], 0.052)[1]

    assert [pick(noise).limit_w for noise in (None, 0, 0.02, 0.1)] == [300, 300, 305, 320]
    assert pick(None).slowdown_at_most is None
    assert pick(0, Point(350, 0.98, 350, 50, 0), Point(350, 1.02, 350, 50, 0)).limit_w > 310


def test_a_lucky_measurement_at_a_low_cap_is_not_picked():
    times_s = {350: 1, 320: 1.03, 290: 1.2, 260: 1.01, 230: 1.4}
    points = [Point(limit_w, time_s, limit_w, 50, 0) for limit_w, time_s in times_s.items()]
    assert picks.choose(points, 0.05)[1].limit_w == 315


def test_the_noise_of_one_step_is_told_from_stretches_of_several():
    generator = random.Random(6)
    ticks = list(enumerate(accumulate(generator.gauss(1, 0.05) for _ in range(4000))))
    spans = [[Span(0, 4000, 4000, None, None)]]
    for every in (1, 10):
        assert window.measure(200, ticks[::every], spans, 5).step_noise == pytest.approx(0.05, rel=0.1)
    assert window.measure(200, ticks[::3000], spans, 5).step_noise is None


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs measurements that are not part of the project")
@pytest.mark.parametrize("curve", ["amp", "fp32"])
def test_the_simulated_cards_follow_the_measured_curves(curve):
    with open(SHARED / "real/power/rtx3090-training.csv") as file:
        times_ms = {int(row["limit_w"]): int(row[f"{curve}_step_ms"]) for row in csv.DictReader(file)}
    for limit_w, time_ms in times_ms.items():
        assert step_s(curve, limit_w) == pytest.approx(time_ms / times_ms[350], rel=0.012)


def test_a_pause_for_a_checkpoint_is_left_out_of_a_measurement():
    times = [0.5 * n for n in range(9)] + [7 + 0.5 * n for n in range(9)]
    spans = [Span(n, n + 1, 30 if 4 <= n < 7 else 200, None, None) for n in range(11)]
    assert window.measure(200, list(enumerate(times, 1)), [spans, spans], 5) == Point(200, 0.5, 400, 16, 0)
    assert window.measure(200, list(enumerate(times[:8], 1)), [spans], 1) is None


@pytest.mark.parametrize("floor_w", [100, 338, 347, 350])
def test_a_sweep_ends_whatever_the_cards_allow(floor_w):
    points, caps_w = [], [350]
    while len(points) < len(caps_w):
        assert floor_w <= caps_w[len(points)] <= 350
        points.append(Point(caps_w[len(points)], 1, 90, 8))  # a job that never reaches its cap
        caps_w = sweep.caps_w(points, floor_w, 0.05)
    found = picks.choose(points, 0.05)
    assert found is None if floor_w > 340 else found[1].limit_w == min(caps_w)


@pytest.mark.slow
@pytest.mark.preload("torch")
def test_an_unedited_script_is_tuned_and_then_runs_at_the_result(rig):
    rig.change(0, limit_w=333)
    eventually(lambda: rig.column("limit_w")[0] == 333)
    result = rig.ctl("power", "tune", "train.py", "--seconds", 1, "--max-slowdown", "25%", *FOR_EVER)
    assert result.returncode == 0, result.stderr
    for words in ("SIMULATED", "J/STEP", "o speed and * joules per step", "Least energy:", "within 25%"):
        assert words in result.stdout
    assert "measuring at 319 W" in result.stderr
    assert rig.true_limits_w() == [333, 350]

    job = rig.job(1)
    tuning, top = job["tuning"], job["tuning"]["points"][0]
    assert (job["state"], tuning["complete"], top["limit_w"]) == ("succeeded", True, 350)
    assert top["step_s"] >= 0.02  # both optimizers together make one step
    assert all(point["power_w"] == pytest.approx(point["limit_w"], rel=0.1) for point in tuning["points"])
    lowest = tuning["lowest_within_slowdown"]
    assert lowest["slowdown"] <= lowest["slowdown_at_most"] <= 0.25
    assert tuning["auto_w"] >= lowest["limit_w"]
    assert ("for the noise that was measured" if lowest["limit_w"] < 350 else "No lower cap") in result.stdout
    assert rig.ctl("show", 1).stdout.endswith(result.stdout.partition("\n")[2])

    rig.stop()
    rig.start()
    rig.json("run", "-d", "train.py", "--gpus", "1,", "--power", "auto", *FOR_EVER)
    assert rig.true_limits_w() == [333, tuning["auto_w"]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
@pytest.mark.slow
@pytest.mark.preload("torch")
def test_interrupting_it_restores_the_caps_and_stores_nothing(rig, number):
    tune = rig.spawn("power", "tune", "train.py", "--seconds", 1, *FOR_EVER)
    eventually(lambda: rig.true_limits_w()[0] < 350, timeout_s=60)
    tune.send_signal(number)
    assert "restoring the caps" in tune.communicate(timeout=60)[0]
    assert (tune.returncode, rig.job(1)["state"], rig.true_limits_w()) == (130, "cancelled", [350, 350])
    assert_refused(rig.ctl("run", "train.py", "--power", "auto"), 2, "not tuned")


@pytest.mark.preload("torch")
def test_a_script_that_ends_early_is_told_so_and_trains_the_same(rig):
    result = rig.ctl("power", "tune", "train.py", "--json", "--", 20)
    assert (result.returncode, json.loads(result.stdout)["state"]) == (1, "failed")
    assert "the script ended after 0 caps" in result.stderr
    assert rig.ctl("run", "train.py", "--", 20).stdout in result.stderr
    ticks = [line.split() for line in (rig.state / "jobs/1/steps").read_text().splitlines()]
    assert all(int(a[0]) < int(b[0]) <= 20 for a, b in pairwise(ticks))
    assert int(ticks[-1][0]) > 15


@pytest.mark.slow
@pytest.mark.preload("torch")
def test_what_cannot_be_tuned_says_why(rig):
    rig.write("broken.py", "raise KeyError('no data')")
    result = rig.ctl("power", "tune", "broken.py")
    assert (result.returncode, "KeyError: 'no data'" in result.stderr) == (1, True)
    assert_refused(rig.ctl("power", "tune", "train.py", "--max-slowdown", "0.05"), 2, "5% or 0.05%")
    assert_refused(rig.ctl("power", "tune", "train.py", "--seconds", "0"), 2, "1 to 3600")
    assert_refused(rig.ctl("power", "tune"), 2, "nothing to run")
    rig.change(0, fault="denied")
    result = rig.ctl("power", "tune", "train.py", "--gpus", "0,", "--seconds", 1, *FOR_EVER)
    assert (result.returncode, "denies permission" in result.stderr) == (125, True)
