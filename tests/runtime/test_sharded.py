"""--fast on loops with fully_shard, beside the same loops without it. SHARDED_SEEDS=100-999 tries others."""

import os
import re

import pytest
import torch

from scripts import sharded
from support.pairs import read_pairs

pytestmark = [pytest.mark.slow, pytest.mark.preload("torch")]

FIRST, LAST = map(int, os.environ.get("SHARDED_SEEDS", "0-23").split("-"))
SHARD_BYTES = sharded.BLOCK_BYTES // 2
PLAIN_BYTES = sharded.BLOCKS * sharded.PASSES * 3 * SHARD_BYTES


@pytest.fixture(scope="module")
def case(tmp_path_factory, device):
    read = read_pairs("sharded.py", tmp_path_factory.mktemp("sharded"), device, on_demand=True)

    def both(name):
        ours, theirs = read(name), read(name, "by hand")
        assert ours.codes == theirs.codes == [0, 0], ours.said + theirs.said
        assert "runs on" not in ours.said
        return ours, theirs

    return both


def assert_same(ours, theirs, atol=1e-6):
    torch.testing.assert_close(ours.ranks, theirs.ranks, atol=atol, rtol=0)


def distance(ours, theirs):
    pairs = zip(ours.ranks[0]["shards"].values(), theirs.ranks[0]["shards"].values(), strict=True)
    return max(float((mine.double() - other.double()).abs().max()) for mine, other in pairs)


def sent_bytes(found):
    traffic = found.observed[0]["traffic"]
    return traffic["gathered_bytes"] + traffic["reduced_bytes"]


def kept_bytes(found):
    (kept,) = {each["compression"]["kept_bytes"] for each in found.observed}
    return kept


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_the_exact_steps_train_a_generated_loop_as_torchrun_does(case, seed):
    ours, theirs = case(f"exact {seed}")
    style = sharded.generated_sharded.draw(seed)
    assert_same(ours, theirs, atol=1e-4 if style.precision or style.frozen == "other types" else 1e-10)
    gathers_once = style.own in ("stays", "no reshard") or not (style.has_root or style.tied)
    assert kept_bytes(ours) > 0 or (gathers_once and style.passes == 1 and not style.frozen), style


@pytest.mark.parametrize("seed", range(FIRST, FIRST + (LAST - FIRST + 1) // 4))
def test_compression_only_rounds_a_generated_loop(case, seed):
    assert 0 < distance(*case(f"rounded {seed}")) < 6e-4  # The weights move by up to 9e-3.


def test_with_room_each_block_is_gathered_and_reduced_once_in_a_step(case):
    ours, theirs = case("kept")
    assert_same(ours, theirs)
    assert sent_bytes(ours) == pytest.approx(sharded.BLOCKS * 2 * SHARD_BYTES, rel=0.01)
    assert kept_bytes(ours) == 2 * sharded.BLOCKS * sharded.BLOCK_BYTES


def test_the_limit_goes_to_the_parts_that_save_most(case):
    ours, theirs = case("some kept")
    assert_same(ours, theirs)
    assert kept_bytes(ours) == 2 * sharded.BLOCK_BYTES
    assert sent_bytes(ours) == pytest.approx(
        PLAIN_BYTES - 2 * (2 * sharded.PASSES - 1) * SHARD_BYTES, rel=0.01
    )


def test_with_nothing_kept_and_no_method_no_bit_changes(case):
    ours, theirs = case("none kept")
    assert_same(ours, theirs, atol=0)
    assert (kept_bytes(ours), sent_bytes(ours)) == (0, pytest.approx(PLAIN_BYTES, rel=0.01))


def test_frozen_weights_are_gathered_once_for_good_even_beside_trained_ones(case):
    ours, theirs = case("frozen")
    assert_same(ours, theirs)
    assert sent_bytes(ours) == pytest.approx(2 * SHARD_BYTES, rel=0.02)


@pytest.mark.parametrize(
    ("name", "atol", "shards"),
    [
        ("bf16", 2e-3, sharded.BLOCKS),
        ("compiled", 1e-6, 2 * sharded.BLOCKS),
        ("steps in backward", 1e-6, (1 + sharded.PASSES) * sharded.BLOCKS),  # Its hook reads each pass's sum.
    ],
)
def test_it_keeps_blocks_in_bf16_when_compiled_and_beside_hooks_on_gradients(case, name, atol, shards):
    ours, theirs = case(name)
    torch.testing.assert_close(ours.ranks[0]["shards"], theirs.ranks[0]["shards"], atol=atol, rtol=0)
    assert sent_bytes(ours) == pytest.approx(shards * SHARD_BYTES, rel=0.01)


@pytest.mark.parametrize(("name", "share"), [("rounded", 1 / 3), ("rounded and kept", 0.06)])
def test_both_passes_see_the_same_rounded_weights_and_an_evaluation_the_stored_ones(case, name, share):
    ours, theirs = case(name)
    first, second = (rank["seen"] for rank in ours.ranks)
    assert torch.equal(first["forward"], first["backward"]) and torch.equal(
        first["forward"], second["forward"]
    )
    assert torch.equal(first["evaluation"], first["stored"])
    assert 0 < (first["forward"] - first["stored"]).norm() < 0.01 * first["stored"].norm()
    assert 0 < distance(ours, theirs) < 2e-3 and sent_bytes(ours) < share * PLAIN_BYTES


@pytest.mark.parametrize("name", ["permutes", "writes"])
def test_weights_that_the_script_changes_within_a_step_are_gathered_again(case, name):
    ours, theirs = case(name)
    assert_same(ours, theirs)
    assert sent_bytes(ours) > (2 * sharded.BLOCKS + 0.9) * SHARD_BYTES and kept_bytes(ours) > 0


def test_a_method_without_fast_rounds_only_the_gradients(case):
    ours, theirs = case("named")
    seen = ours.ranks[0]["seen"]
    assert torch.equal(seen["forward"], seen["stored"]) and 0 < distance(ours, theirs) < 2e-3
    assert kept_bytes(ours) == 0 and 2 / 3 < sent_bytes(ours) / PLAIN_BYTES < 0.75


def test_packed_weights_pass_untouched_beside_rounded_ones(case):
    seen = case("packed")[0].ranks[0]["seen"]  # The model itself checks its bits in every pass.
    assert not torch.equal(seen["forward"], seen["stored"])


def test_it_steps_back_where_the_ranks_gradients_cancel(case):
    assert "int8 from here on, since int4 added an error of" in case("cancelling")[0].said


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("hsdp", "The sharded model is left alone, since .* HSDP"),
        ("offload", "The sharded model is left alone, since .* offloads"),
        ("own hook", "Some sharded blocks are left alone, since .* its own collectives or hooks"),
    ],
)
def test_what_cannot_be_done_safely_is_skipped_with_a_line(case, name, words):
    ours, theirs = case(name)
    assert_same(ours, theirs)
    assert len(re.findall(words, ours.said)) == 1


def test_one_rank_may_read_a_gradient_between_passes(case):
    for name, words in (
        ("lone read", r"rank 0 alone .*\(sharded.py:\d+\)"),
        ("always reads", "reads .grad between"),
    ):
        ours, theirs = case(name)
        assert_same(ours, theirs)
        assert re.search(words, ours.said), ours.said


def test_all_ranks_give_blocks_back_when_one_ranks_memory_grows(case):
    ours, theirs = case("longer batch")
    assert_same(ours, theirs)
    assert "from here on, since the script's own memory has grown" in ours.said
    assert 0 < kept_bytes(ours) <= 3 * sharded.BLOCK_BYTES
