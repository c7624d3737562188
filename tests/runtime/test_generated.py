"""Each flag on generated training loops, through the daemon, against hand-written loops under torchrun.

GENERATED_SEEDS=100-999 tries others.
"""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from support.harness import SCRIPTS, pair_toml, run

pytestmark = [pytest.mark.slow, pytest.mark.preload("torch"), pytest.mark.xdist_group("generated")]

FIRST, LAST = map(int, os.environ.get("GENERATED_SEEDS", "0-59").split("-"))
SEEDS = range(FIRST, LAST + 1)
LOOPS = SCRIPTS / "generated.py"


def results(folder):
    return {(seed, rank): torch.load(folder / f"{seed}.{rank}.pt") for seed in SEEDS for rank in (0, 1)}


@pytest.fixture(scope="module")
def by_hand():
    folder, known = Path(tempfile.mkdtemp(prefix="rigd-test-")), {}

    def with_k(k):
        if k not in known:
            done = run(
                "torchrun", "--standalone", "--nproc-per-node=2", LOOPS, folder / str(k), k, FIRST, LAST
            )
            assert done.returncode == 0, done.stdout[-2000:] + done.stderr
            known[k] = results(folder / str(k))
        return known[k]

    yield with_k
    shutil.rmtree(folder)


@pytest.fixture
def under_rigd(start):
    rig = start(pair_toml("gen4 x16"))

    def with_flags(*flags):
        # Without the simulator's delays and its hook, DDP runs its own all-reduce, as on real cards.
        command = ("env", "-u", "RIGD_SIM_DIR", "python", LOOPS, "out", 1, FIRST, LAST)
        done = rig.ctl("run", "--gpus", 2, *flags, "--", *command)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr
        assert "not safe" not in done.stdout and rig.job(1)["attempt"] == 1
        return results(rig.folder / "out")

    return with_flags


def collectives(found):
    return sum(result["collectives"] for result in found.values())


def assert_same(ours, theirs, atol):
    for case, result in ours.items():
        assert theirs[case]["update"].norm() > 0.001, case
        assert result["scale"] == theirs[case]["scale"], case
        torch.testing.assert_close(
            result["state"],
            theirs[case]["state"],
            atol=atol,
            rtol=0,
            msg=lambda said, case=case: f"{case}: {said}",
        )


def test_without_a_flag_every_bit_and_every_collective_is_torchruns(under_rigd, by_hand):
    ours = under_rigd()
    assert_same(ours, by_hand(1), atol=0)
    assert collectives(ours) == collectives(by_hand(1))


def test_fix_sync_trains_the_same_with_fewer_collectives(under_rigd, by_hand):
    ours = under_rigd("--fix-sync")
    assert_same(ours, by_hand(1), atol=1e-10)
    assert collectives(ours) < collectives(by_hand(1))


@pytest.mark.parametrize("more", [(), ("--fix-sync",)], ids=["alone", "with fix-sync"])
def test_accum_trains_as_the_loop_written_by_hand(under_rigd, by_hand, more):
    ours = under_rigd("--accum", 3, *more)
    assert_same(ours, by_hand(3), atol=1e-10)
    assert collectives(ours) < 0.7 * collectives(by_hand(1))


def test_compression_only_rounds_and_the_ranks_stay_identical(under_rigd, by_hand):
    ours = under_rigd("--compress", "fp16", "--fix-sync")
    for (seed, _), result in ours.items():
        exact = by_hand(1)[seed, 0]["update"]
        assert torch.equal(result["update"], ours[seed, 0]["update"]), seed
        assert 0 < (result["update"] - exact).norm() < 0.02 * exact.norm(), seed
