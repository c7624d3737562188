"""The rules behind --fast and --accum auto."""

import pytest

from rigd.costmodel import fast, steptime
from rigd.costmodel.batchplan import Plan
from rigd.costmodel.iterations import Iteration, Tally, measure_gain
from rigd.costmodel.steptime import Timing
from rigd.model.jobs import Job, Request
from rigd.policy.jobs import retry


def timing(allreduce_s, **more):
    return Timing(10**6, 1, 0.6, allreduce_s, **more)


@pytest.mark.parametrize(
    ("allreduce_s", "method"), [(0.05, None), (0.13, "bf16"), (0.35, "int8"), (4, "int4")]
)
def test_auto_takes_the_gentlest_method_that_is_about_as_fast_as_any(allreduce_s, method):
    assert fast.compressed(timing(allreduce_s), "auto")[1] == method


@pytest.mark.parametrize("plain_s", [1, 10, 100])
def test_what_a_sync_took_beyond_its_time_on_the_link_counts_as_the_codecs(plain_s):
    syncing = fast.Syncing(10**8, buckets=(0.5, 0.5), plain_s=plain_s)
    seen = syncing.observed(Iteration(seconds=23, backward_s=2, waited_s=20), "int4", 1)
    assert seen.step_s(1) == pytest.approx(23)
    assert seen.with_method(None).allreduce_s == pytest.approx(plain_s)


def test_steps_in_16_bits_cannot_make_a_slow_link_look_fast():
    seen = fast.Syncing(10**6, plain_s=10).observed(Iteration(1, 0.6, waited_s=0), "bf16", 1)
    assert fast.compressed(seen, "auto")[1] == "int4"


def tally(*times_s, asked_bytes=100, synced_bytes=100):
    made = Tally()
    for seconds in times_s:
        made.add(Iteration(seconds, 0, 0, asked_bytes=asked_bytes, synced_bytes=synced_bytes))
    return made


@pytest.mark.parametrize(
    ("times_s", "is_conclusive"),
    [((1,), False), ((1, 1.01), True), ((1, 1.05), False), ((1, 3, 1.05, 1.09), True), (range(1, 7), True)],
)
def test_a_setting_is_timed_until_its_iterations_agree(times_s, is_conclusive):
    assert tally(*times_s).is_conclusive == is_conclusive


def test_the_gain_is_the_ratio_of_the_times_and_a_pause_counts_on_both_sides():
    assert measure_gain(tally(4, 4), tally(1, 1, 1, 1), 0.25).speedup == 4
    assert measure_gain(tally(4, 4), tally(1, 1, 1, 9), 0.25).speedup == (4 * 4 + 8) / (4 + 8)


def test_an_iteration_with_fewer_passes_saves_less_and_unlike_iterations_show_no_gain():
    plain = tally(7, 7, asked_bytes=300, synced_bytes=300)
    tuned = tally(3, 3, asked_bytes=300)
    tuned.add(Iteration(2, 0, 0, asked_bytes=100, synced_bytes=100))
    assert measure_gain(plain, tuned, 1).speedup == (7 + 7 + 2) / (3 + 3 + 2)
    assert measure_gain(plain, tally(2), 1) is None


def test_a_codec_that_costs_more_than_it_saves_is_passed_over():
    assert fast.compressed(timing(4, codecs_s={"int8": 2, "int4": 2}), "auto")[1] == "bf16"


@pytest.mark.parametrize(
    ("asked", "allreduce_s", "more", "method"),
    [
        ("off", 4, {}, None),
        ("off", 4, {"host_share": 1.2}, None),
        ("off", 4, {"host_share": 0.95}, "exact"),
        ("auto", 0.2, {"host_share": 0.2}, "exact"),
        ("auto", 0.05, {"host_share": 0.2}, None),
        ("auto", 4, {"host_share": 0.5}, "int4"),
        ("auto", 4, {"allows_int4": False}, "int8"),
        ("int4", 4, {"allows_int4": False}, "int4"),
    ],
)
def test_the_host_buffer_and_the_optimizer_change_the_choice(asked, allreduce_s, more, method):
    assert fast.compressed(timing(allreduce_s, **more), asked)[1] == method


def test_the_host_buffer_speeds_up_every_method_but_not_the_plain_all_reduce():
    through_host = timing(4, host_share=0.5).with_method("bf16")
    assert [through_host.with_method(each).allreduce_s for each in (None, "exact", "bf16")] == [4, 2, 1]


def test_a_large_last_bucket_is_exposed_and_the_timing_can_be_had_back_from_that():
    buckets = steptime.bucket_shares([2**20 * each for each in (60, 13, 13, 13, 1)])
    assert buckets == (0.01, 0.26, 0.73)
    assert timing(0.5, buckets=buckets).exposed_s == pytest.approx(0.5 * 0.73)
    for allreduce_s in (0.1, 1, 10):
        exposed_s = timing(allreduce_s, buckets=buckets).exposed_s
        assert steptime.allreduce_from_exposed_s(exposed_s, 0.6, 10**6, buckets) == pytest.approx(allreduce_s)


def test_the_hosts_memory_bounds_many_cards_and_not_few():
    assert steptime.within_host_memory(3.9, 4) == 3.9 > 2 * steptime.within_host_memory(3.9, 26)


def test_a_retry_goes_on_growing_from_the_scripts_own_batch_and_a_framework_keeps_its_rate():
    def batch(plan):
        known = {"id": 1, "name": "", "user": "", "uid": 0, "command": (), "cwd": "", "submitted_unix_s": 0}
        return retry.batch_of(Job(**known, plan=plan, micro_batches=plan.micro_batches(2)), 2)

    grown, request = batch(Plan(4, 64, own_batch=2, rate_gain=3)), Request(accumulate=True)
    assert (grown.micro_batches, grown.samples, grown.rate_gain) == (2, 16, 1)
    assert retry.sized(request, grown, 2) == request and retry.sized(request, grown, 1).sizing.accum == 2
    set_once = batch(Plan(4, 64, rate_gain=3))
    assert (retry.sized(request, set_once, 2).sizing.accum, set_once.rate_gain) == (4, 3)
