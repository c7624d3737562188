"""The rules behind --accum auto: the gradient's noise scale, and how k follows it."""

import math
import random
from dataclasses import asdict, replace

import pytest

from rigd.costmodel import batchplan, noise
from rigd.costmodel.batchplan import Sizing
from rigd.costmodel.growth import Growth
from rigd.costmodel.noise import Noise
from rigd.costmodel.steptime import Timing


def timing(allreduce_s):
    return Timing(10**6, 1, 0.6, allreduce_s)


@pytest.mark.parametrize("weights", [(1, 1), (1,) * 26, (1.5, 0.5), (2, 1, 1, 0)])
def test_a_reading_gives_the_true_noise_scale_for_even_and_uneven_shares(weights):
    ranks, batch, signal, scale = len(weights), 4 * len(weights), 3, 20
    unevenness = sum(each**2 for each in weights) / ranks
    mean_power = signal + signal * scale / batch
    own_power = unevenness * signal + ranks * signal * scale / batch
    found = Noise().with_reading(mean_power, own_power - mean_power, ranks, batch, unevenness)
    assert 1 / found.signal_ratio == pytest.approx(scale) and found.scale(batch) < scale


def test_steps_that_overflowed_are_passed_over_and_ranks_with_the_same_data_permit_no_k():
    assert (
        Noise().with_reading(float("inf"), float("nan"), 2, 2) == Noise().with_reading(0, 0, 2, 2) == Noise()
    )
    assert noise.permitted_accum(Noise().with_reading(1, 0, 2, 2).scale(2), 2, sync_cost=100) == 1


def test_k_stays_at_1_where_it_would_gain_less_than_a_tenth():
    assert [noise.permitted_accum(16, 2, sync_cost, lost_share=0.2) for sync_cost in (0.3, 0.5, 1)] == [
        1,
        1,
        3,
    ]
    assert noise.permitted_accum(2000, 2, sync_cost=0.3) > 1


def test_k_is_the_least_of_three_bounds_and_never_slows_the_progress():
    draw = random.Random(0)
    for _ in range(500):
        sizing, ranks = Sizing(max_accum=draw.randint(1, 64)), draw.randint(2, 32)
        scale, links = 10 ** draw.uniform(-1, 4), timing(10 ** draw.uniform(-2, 2))
        accum = batchplan.choose_accum(sizing, ranks, replace(links, noise_scale=scale)).accum
        assert 1 <= accum <= batchplan.choose_accum(sizing, ranks, links).accum <= sizing.max_accum
        gain = noise.gain(scale, ranks, ranks * accum)
        assert gain / links.step_s(accum) >= 1 / links.step_s(1)
        assert gain / accum >= 1 - noise.affordable_share() - 1e-9
        asked = replace(sizing, efficiency=0.9)
        assert batchplan.choose_accum(asked, ranks, replace(links, noise_scale=scale)) == (
            batchplan.choose_accum(sizing, ranks, links)
        )


def test_the_noisiest_gradient_leaves_k_at_1_on_a_fast_link_and_in_the_first_steps():
    late, early = (Growth().after(steps, Noise(0, steps)) for steps in (48, 40))
    assert late.review(Sizing(), 2, timing(0.1)) is early.review(Sizing(), 2, timing(3)) is None
    assert late.review(Sizing(), 2, timing(3))[0].accum == 2


def test_noise_is_read_rarely_only_while_k_is_far_from_growing():
    def skipped(scale, accum=1):
        runs = (Growth(accum).after(steps, Noise(1 / scale, 1000)) for steps in range(8, 136, 8))
        return [run.steps for run in runs if run.can_skip_readings(2, timing(3))]

    assert skipped(scale=2) == list(range(48, 136, 8))
    assert skipped(scale=40) == skipped(scale=2, accum=2) == []


def test_a_wavering_noise_changes_k_rarely_in_a_long_run():
    draw, growth, changes = random.Random(0), Growth(), 0
    for _ in range(5000):
        ratio = draw.uniform(0.8, 1.2) / 14  # This is the edge between k = 2 and k = 3.
        growth = growth.after(8, Noise(ratio, growth.steps + 8), loss=1)
        if found := growth.review(Sizing(), 2, timing(16)):
            growth, changes = found[0], changes + 1
    assert growth.accum == 3 and changes <= 3
    assert growth.after(10**5, Noise(1, 10**5)).review(Sizing(), 2, timing(16))[0].accum == 1


def follow(loss_at, relative_noise, own_steps, sync_cost=16):
    """Runs the rule on a model whose loss depends only on its progress, in the script's own steps.

    Returns the last state, the rise in the loss, and the time as a share of the time at k = 1.
    """
    growth, progress, time = Growth(), 0, 0
    while growth.own_steps < own_steps:
        loss = loss_at(progress + 4 * growth.gain)
        progress += 8 * noise.gain(relative_noise, 1, growth.accum)
        time += 8 * (growth.accum + sync_cost)
        growth = growth.after(8, Noise(1 / (2 * relative_noise), 10**6), loss)
        if found := growth.review(Sizing(), 2, timing(sync_cost)):
            growth = found[0]
    rise = loss_at(progress) / loss_at(growth.own_steps) - 1
    return growth, rise, time / growth.own_steps / (1 + sync_cost)


@pytest.mark.parametrize("slope", [0.05, 0.15, 0.5, 1.5])
@pytest.mark.parametrize("relative_noise", [2, 5, 12, 30, 200])
@pytest.mark.parametrize("own_steps", [240, 3000])
def test_the_loss_ends_at_most_3_percent_higher_however_steeply_it_falls(slope, relative_noise, own_steps):
    growth, rise, _ = follow(lambda progress: 5 * progress**-slope, relative_noise, own_steps)
    assert rise <= 0.03 and growth.loss_slope == pytest.approx(slope, rel=0.15)


def test_a_flat_loss_permits_a_larger_k_than_a_steep_one_with_the_same_noise():
    flat, _, time = follow(lambda progress: progress**-0.1, 12, 3000)
    steep, *_ = follow(lambda progress: progress**-1, 12, 3000)
    assert (flat.accum, steep.accum) == (4, 1) and time < 0.4


def test_a_run_that_leaves_a_plateau_makes_up_for_the_progress_that_it_lost_there():
    def loss_at(progress):
        return min(1, (progress / 1000) ** -0.5)

    on_plateau, later = follow(loss_at, 12, 1000), follow(loss_at, 12, 5000)
    assert (on_plateau[0].accum, later[0].accum) == (4, 1) and later[1] <= 0.03


@pytest.mark.parametrize("loss", [None, 0, -1, math.nan, math.inf])
def test_a_loss_that_is_unknown_or_not_positive_counts_as_fairly_steep(loss):
    growth = Growth().after(1000, Noise(), loss).after(1000, Noise(), loss)
    assert growth.loss_slope is None and growth.lost_share == noise.affordable_share() < noise.MOST_LOST_SHARE


def test_a_checkpoint_without_the_loss_goes_on_from_its_steps_and_a_new_one_round_trips():
    stored = {
        "accum": 4,
        "gain": 3.9,
        "steps": 5000,
        "changed_at": 64,
        "signal_ratio": 0.005,
        "readings": 5000,
    }
    growth = Growth(**stored)
    for _ in range(20):
        growth = growth.after(8, growth.noise, loss=2)
        assert growth.review(Sizing(), 2, timing(16)) is None
    assert Growth(**asdict(growth)) == growth and growth.own_steps == 5640
