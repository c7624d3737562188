"""--fast, --compress and --accum auto on ordinary DDP loops, beside the same loops without them."""

import re
from pathlib import Path

import pytest
import torch

from scripts import sooner
from support.pairs import read_pairs

pytestmark = [pytest.mark.slow, pytest.mark.preload("torch")]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    read = read_pairs("sooner.py", tmp_path_factory.mktemp("sooner"), on_demand=True)

    def succeeded(*names, worst_code=0):
        found = read(*names)
        assert found.codes[-1] == worst_code and (worst_code or found.codes == [0, 0]), found.said
        return found

    return succeeded


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def method(found):
    return found.observed[0]["compression"]["compress"]


@pytest.mark.parametrize(("name", "bound"), [("int8", 0.1), ("int4", 0.3), ("sparse", 0.02)])
def test_few_bits_train_alike_on_all_ranks_and_touch_nothing_unused(case, name, bound):
    (first, second), exact = case(name).ranks, case(name, "by hand").ranks[0]
    assert_identical(first["moved"], second["moved"])
    assert (first["scale"], exact["scale"], first["traces"]) == (512, 512, False)
    assert not first["moved"]["words.weight"][100:].any() and not first["moved"]["spare.weight"].any()
    for key in ("words.weight", "picture.weight"):
        assert 0 < (first["moved"][key] - exact["moved"][key]).norm() < bound * exact["moved"][key].norm()


@pytest.mark.parametrize("name", ["own hook", "built-in hook"])
def test_a_scripts_own_hook_is_left_alone(case, name):
    assert_identical(case(name).ranks, case(name, "by hand").ranks)
    assert "left out, since the script has a communication hook" in case(name).said and not method(case(name))


def test_a_hook_that_comes_late_takes_over(case):
    late = case("late hook")
    assert (late.ranks[0]["calls"], method(late)) == (
        8,
        None,
    ) and "communication hook of its own" in late.said


@pytest.mark.parametrize("name", ["join", "fast join"])
def test_a_model_under_join_is_left_alone(case, name):
    assert_identical(case(name).ranks, case(name, "by hand").ranks)
    assert "left out, since under DDP's join()" in case(name).said and not method(case(name))


@pytest.mark.parametrize("name", ["uneven", "empty", "later", "later empty"])
def test_join_divides_by_the_active_ranks_whenever_it_begins(case, name):
    found = case(f"join {name}")
    assert found.ranks == case(f"join {name}", "by hand").ranks and set(found.ranks[0]) == {1}
    assert "left out, since under DDP's join()" in found.said


def test_pruned_weights_stay_zero_even_if_the_mask_comes_later(case):
    assert all(torch.equal(found["is zero"], found["is pruned"]) for found in case("pruned").ranks)


def test_auto_stops_at_int8_for_an_optimizer_that_may_not_work_element_by_element(case):
    assert method(case("unknown optimizer")) == method(case("late optimizer")) == "int8"
    assert "stops at int8, since another rank's optimizer is not known" in case("unknown optimizer").said
    assert "int4 to begin with" not in case("unknown optimizer").said
    assert "int8 from here on, since Whitening is not known" in case("late optimizer").said
    assert [case(f"{kind} in loop").ranks[0]["compress"] for kind in ("unknown", "known")] == ["int8", "int4"]


def test_without_the_kernels_a_job_says_so_once_and_goes_on(case):
    assert case("no triton").said.count("without their fused kernels") == 1
    assert "Install gcc." in case("no triton").said and method(case("no triton")) == "int4"


@pytest.mark.parametrize(("name", "is_faster"), [("exact", True), ("slow copies", False)])
def test_compress_off_takes_the_faster_transport_and_changes_no_bit_of_two_ranks(case, name, is_faster):
    found = case(name)
    assert_identical(found.ranks, case(name, "by hand").ranks)
    assert (method(found), found.observed[0]["compression"]["host_buffer"]) == (None, is_faster)
    assert "Transport: an exact all-reduce takes" in found.said
    assert ("Gradients go through shared host memory" in found.said) == is_faster


def test_a_named_method_without_fast_gives_the_same_bits_on_any_link(case):
    assert_identical(case("named").ranks, case("named again").ranks)
    assert "Transport" not in case("named").said


def test_on_a_fast_link_no_bit_changes_and_no_gain_is_claimed(case):
    assert_identical(case("fast link").ranks, case("fast link", "by hand").ranks)
    assert "Compression: none, since it would gain little" in case("fast link").said
    gain = case("fast link").observed[0]["gain"]
    assert "Transport" not in case("fast link").said and gain["iteration_s"] == gain["plain_iteration_s"]


def test_on_a_slow_link_it_takes_few_bits_and_says_why(case):
    slow = case("slow link")
    assert_identical(*slow.ranks)
    assert method(slow) in ("int4", "int8") and re.search(r"took .* with none, .* with int", slow.said)
    assert slow.observed[0]["gain"]["plain_iteration_s"] > slow.observed[0]["gain"]["iteration_s"]


def test_a_run_that_is_too_short_to_time_changes_nothing_and_claims_nothing(case):
    assert_identical(case("short").ranks, case("short", "by hand").ranks)
    assert (case("short").observed[0]["gain"], case("short").observed[0]["awaits_gain"]) == (None, True)


def test_it_goes_back_to_the_plain_all_reduce_if_that_is_faster(case):
    found = case("slow codecs")
    assert method(found) is None and re.search(r"Compression: none, .* with int4", found.said)


def test_an_iteration_has_the_steps_of_all_optimizers(case):
    found = case("two models")
    assert_identical(*found.ranks)
    # The first iteration is cut in two, since the generator's optimizer is not known until it steps.
    assert found.observed[0]["steps"] - sooner.TUNED in (0, 1) and method(found) in ("int4", "int8")
    plain_sync_s = 4 * 128 * 129 / sooner.SLOW
    assert found.observed[0]["gain"]["plain_iteration_s"] > plain_sync_s


def test_one_rank_may_log_a_gradient_between_passes(case):
    found = case("logs a gradient")
    torch.testing.assert_close(found.ranks, case("logs a gradient", "by hand").ranks, atol=1e-6, rtol=0)
    line = int(re.search(r"no longer drops syncs, since rank 0 alone .*\(sooner.py:(\d+)\)", found.said)[1])
    assert "the lone read" in Path(sooner.__file__).read_text().splitlines()[line - 1]
    assert "that rank's local gradient" in found.said


def test_passes_inside_a_backward_call_are_counted_and_compressed(case):
    observed, exact = case("cached loss observed"), case("cached loss observed", "by hand")
    assert_identical(observed.ranks, exact.ranks)
    seen = observed.observed[0]
    assert (seen["layout"], seen["steps"], seen["passes"], seen["syncs"]) == ("ddp", sooner.TUNED, 2, 2)
    fast = case("cached loss")
    assert_identical(*fast.ranks)
    torch.testing.assert_close(fast.ranks[0], exact.ranks[0], atol=0.01, rtol=0)
    assert method(fast) in ("int4", "int8") and fast.observed[0]["syncs"] == 1


def test_a_slow_first_pass_does_not_put_compression_off(case):
    assert method(case("warming up")) in ("int4", "int8")


def test_it_drops_the_syncs_of_a_script_without_no_sync(case):
    fixed = case("no no_sync")
    assert (fixed.observed[0]["syncs"], fixed.observed[0]["passes"]) == (1, 3)
    torch.testing.assert_close(fixed.ranks, case("no no_sync", "by hand").ranks, atol=1e-6, rtol=0)


def test_it_steps_back_where_the_ranks_gradients_cancel(case):
    found = case("cancelling")
    assert_identical(*found.ranks)
    assert "added an error of" in found.said and method(found) in (None, "bf16")


def test_fast_lets_ranks_that_are_meant_to_differ_run_on(case):
    assert "runs on without --fast" in case("apart").said and method(case("apart")) is None


def test_fast_leaves_no_rank_waiting_for_another(case):
    assert case("alone").observed[0]["syncing"]["plain_s"]
    assert "runs on, not observed and without --fast" in case("all fail").said
    assert "runs on, not observed, since" in case("report fails").said
    assert "Stopped: --fast cannot apply" in case("one fails", worst_code=125).said


def test_the_simulated_link_delays_the_sync_and_not_the_pass_that_starts_it(case):
    assert case("late to ask").ranks == [{"is_done": False}] * 2


@pytest.mark.parametrize(("name", "sizes", "power"), [("noisy", [1, 2, 4], 1), ("noisy adam", [1, 2], 0.5)])
def test_k_grows_with_the_noise_and_the_rate_follows_on_top_of_the_schedule(case, name, sizes, power):
    found = case(name)
    first, second = found.ranks
    assert_identical(first["weights"], second["weights"])
    counts = [count for count, *_ in first["updates"]]
    assert counts == sorted(counts) and sorted(set(counts)) == sizes and counts[:48] == [1] * 48
    for count, error, own_rate, used_rate in first["updates"]:
        assert error < 1e-4 and (0.8 * count) ** power <= used_rate / own_rate <= count**power
        assert count > 1 or used_rate == own_rate
    assert first["rate"] == pytest.approx(0.001)
    for count in sizes[1:]:
        step = sum(counts[: counts.index(count)]) + 1
        assert f"k = {count}, from the script's step {step} on" in found.said
    assert (
        found.observed[0]["plan"]["accum"] == sizes[-1] and "Learning rate: the script's own, " in found.said
    )


def test_a_resumed_script_goes_on_with_its_k_and_its_rate(case):
    (*_, own_rate, used_rate), resumed = case("noisy").ranks[0]["updates"][-1], case("resumed")
    assert "k = 4, as in the checkpoint" in resumed.said
    gains = [(count, used / own) for count, _, own, used in resumed.ranks[0]["updates"]]
    assert gains == [(4, pytest.approx(used_rate / own_rate))] * 2


def test_where_it_does_not_pay_k_stays_at_1_and_no_bit_changes(case):
    assert_identical(case("quiet").ranks, case("quiet", "by hand").ranks)


def test_far_from_growing_the_noise_is_measured_in_one_step_of_four(case):
    assert case("resting").ranks == [[*range(49), *range(73, 81), *range(105, 112)]] * 2


@pytest.mark.parametrize(
    ("habit", "why"),
    [
        ("unguarded", "without allowing for None"),
        ("scaled", "without allowing for None"),  # GradScaler's own check for None does not count.
        ("decays", "outside its optimizer"),
    ],
)
def test_a_script_that_cannot_be_merged_stays_at_1_and_is_not_stopped(case, habit, why):
    assert re.search(f"stays at k = 1, since .*{why}", case(habit).said) and "k = 2" not in case(habit).said
    assert "k = 2" in case("guarded").said


def test_a_habit_that_shows_after_k_has_grown_turns_auto_off_on_all_ranks(case):
    found = case("reads late")
    assert_identical(*(each["weights"] for each in found.ranks))
    assert re.search(r"k = 2(.|\n)*goes back to k = 1, since rank 0 .*\(sooner.py:\d+\)", found.said)
    assert "that rank's local gradient" in found.said
    assert [each["plan"]["accum"] for each in found.observed] == [1, 1]
    assert "rigd_accum" not in found.ranks[0]["optimizer"]["param_groups"][0]


def test_rigd_train_grows_too_and_resumes_to_the_bit(case):
    whole, resumed = case("loop").ranks[0], case("loop resumed").ranks[0]
    assert [whole["steps"][number][0] for number in (0, 47, 48, 56)] == [2, 2, 4, 8]
    assert all(0.8 * samples / 2 <= gain < 1.01 * samples / 2 for samples, gain in whole["steps"])
    assert (resumed["steps"], whole["rate"]) == (whole["steps"][66:], 0.01)
    assert_identical(resumed["weights"], whole["weights"])
    assert case("loop fixed").ranks[0]["steps"] == [(6, pytest.approx(1, rel=1e-3))] * 2


def test_a_checkpoint_of_the_first_release_keeps_its_batch_and_its_rate(case):
    assert case("loop of 0.1.0").ranks[0]["steps"] == [(6, pytest.approx(1, rel=1e-3))] * 20
