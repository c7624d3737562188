"""Compares --accum, --fix-sync and --compress on ordinary DDP loops with the same loops written by hand."""

import pytest
import torch

from scripts import unedited
from support.pairs import read_pairs

pytestmark = [pytest.mark.preload("torch"), pytest.mark.xdist_group("unedited")]


@pytest.fixture(scope="module")
def case(tmp_path_factory, device):
    return read_pairs("unedited.py", tmp_path_factory.mktemp("unedited"), device)


def assert_same(case, name, atol=1e-6):
    patched, by_hand = case(name), case(name, "by hand")
    assert patched.codes == by_hand.codes == [0, 0], patched.said + by_hand.said
    for ours, theirs in zip(patched.ranks, by_hand.ranks, strict=True):
        torch.testing.assert_close(ours["weights"], theirs["weights"], atol=atol, rtol=0)
        assert (ours["lr"], ours["scale"]) == (pytest.approx(0.001), theirs["scale"])
    return patched, by_hand


@pytest.mark.parametrize("name", [*unedited.EXACT, "auto", "global batch", "global batch without no_sync"])
def test_weights_final_rate_and_scale_are_those_of_a_hand_written_loop(case, name):
    if name == "clip in two" and not hasattr(torch.nn.utils, "get_total_norm"):
        pytest.skip("torch has had that function only since 2.6")
    patched, by_hand = assert_same(case, name)
    assert patched.ranks[0]["syncs"] == by_hand.ranks[0]["syncs"]
    assert "k = 3," in patched.said and "3 x the script's own batch" in patched.said
    assert "Warning" not in patched.said.replace("FutureWarning", "")


@pytest.mark.parametrize("name", [*unedited.ODD_BUT_EXACT, "fix sparse", "fix gan", "fix lbfgs"])
def test_less_ordinary_loops_are_exact_too(case, device, name):
    if not unedited.can_run(name, device):
        pytest.skip(f"it runs only on {unedited.ONLY_ON[name]}")
    patched, by_hand = case(name), case(name, "by hand")
    assert patched.codes == by_hand.codes == [0, 0], patched.said + by_hand.said
    torch.testing.assert_close(patched.ranks, by_hand.ranks, atol=1e-6, rtol=1e-5)


def test_it_says_what_it_did(case):
    assert case("plain").ranks[0]["syncs"] == unedited.STEPS // unedited.K
    assert "33% as many optimizer steps" in case("plain").said
    assert "Global batch: 6 x the script's 3 micro-batches" in case("accumulates with no_sync").said
    assert "Global batch: 72 samples" in case("global batch").said
    assert "last 2 steps did not fill k = 3" in case("left over").said
    assert "did not fill" not in case("plain").said


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("turns", "take turns"),
        ("gan", "take turns"),
        ("shared_by_turns", "take turns"),
        ("lbfgs", "closure"),
        ("clips_each_pass", "changes its gradients between the passes"),
        ("sets_gradients", "sets .grad itself"),
        ("no step", "throws gradients away"),
        ("decay", "outside its optimizer"),
        ("unguarded", "uses .grad itself"),
        ("discards always", "throws gradients away"),
        ("discards a mixed sum", "summed with others"),
        ("fix unsafe later", "has now read .grad"),
    ],
)
def test_what_would_not_be_exact_is_stopped_with_the_reason(case, name, reason):
    stopped = case(name)
    assert (stopped.codes[-1], stopped.ranks) == (125, []), stopped.said
    assert reason in stopped.said and ("--accum off" in stopped.said or "Leave out" in stopped.said)


def test_observing_changes_no_bit_and_adds_no_collective(case):
    patched, by_hand = assert_same(case, "observed", atol=0)
    assert patched.ranks[0]["collectives"] == by_hand.ranks[0]["collectives"]
    for seen in patched.observed:
        assert (seen["steps"], seen["passes"], seen["syncs"], seen["gradient_bytes"]) == (12, 2, 2, 4 * 193)
        assert 0 < seen["waited_s"] < seen["step_s"]
    assert (len(patched.observed), "rigd" in patched.said) == (2, False)


def test_fix_sync_syncs_once_where_that_is_safe(case):
    for name, collectives in (("fix", 1), ("fix and accumulate", 1), ("fix unsafe", 4)):
        patched, by_hand = assert_same(case, name)
        assert (patched.ranks[0]["collectives"], by_hand.ranks[0]["collectives"]) == (collectives, 4)
    assert "not safe for this script" in case("fix unsafe").said


@pytest.mark.parametrize(("name", "atol"), [("bf16", 1e-2), ("fp16", 1e-3)])
def test_compression_rounds_and_no_more(case, name, atol):
    patched, by_hand = assert_same(case, name, atol)
    first, second, exact = (rank["weights"]["head.weight"] for rank in (*patched.ranks, by_hand.ranks[0]))
    assert torch.equal(first, second) and not torch.equal(first, exact)
    assert patched.observed[0]["compression"]["compress"] == name
