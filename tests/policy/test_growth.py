"""The rules behind --accum auto: the gradient's noise scale, and how k follows it."""

import random
from dataclasses import replace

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
    assert [noise.permitted_accum(16, 2, sync_cost) for sync_cost in (0.3, 0.5, 1)] == [1, 1, 3]
    assert noise.permitted_accum(2000, 2, sync_cost=0.3) > 1


def test_k_is_the_least_of_three_bounds_and_never_slows_the_progress():
    draw = random.Random(0)
    for _ in range(500):
        sizing, ranks = Sizing(max_accum=draw.randint(1, 64)), draw.randint(2, 32)
        scale, links = 10 ** draw.uniform(-1, 4), timing(10 ** draw.uniform(-2, 2))
        accum = batchplan.choose_accum(sizing, ranks, replace(links, noise_scale=scale)).accum
        assert 1 <= accum <= batchplan.choose_accum(sizing, ranks, links).accum <= sizing.max_accum
        gain = noise.gain(scale, ranks, ranks * accum)
        assert (
            gain / links.step_s(accum) >= 1 / links.step_s(1) and gain / accum >= noise.KEPT_PROGRESS - 1e-9
        )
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
    assert skipped(scale=5) == skipped(scale=2, accum=2) == []


def test_a_wavering_noise_changes_k_rarely_in_a_long_run():
    draw, growth, changes = random.Random(0), Growth(), 0
    for _ in range(5000):
        ratio = draw.uniform(0.8, 1.2) / 14  # This is the edge between k = 2 and k = 3.
        growth = growth.after(8, Noise(ratio, growth.steps + 8))
        if found := growth.review(Sizing(), 2, timing(16)):
            growth, changes = found[0], changes + 1
    assert growth.accum == 3 and changes <= 3
    assert growth.after(10**5, Noise(1, 10**5)).review(Sizing(), 2, timing(16))[0].accum == 1
