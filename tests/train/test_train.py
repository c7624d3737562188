"""Compares rigd.train with one process that takes each global batch whole."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from rigd.costmodel.batchplan import Sizing
from rigd.costmodel.steptime import Timing
from rigd.errors import BadInput
from rigd.train.progress import Progress
from scripts import scenarios
from support.harness import SCRIPTS, Rig, run

# The module's tests share a few runs, so they stay on one worker.
pytestmark = [pytest.mark.preload("torch"), pytest.mark.xdist_group("train")]

SCRIPT = SCRIPTS / "scenarios.py"
FAST_RIG = (
    "card = [\n"
    + "".join(f'{{ bus_id = "0{n}:00.0", model = "RTX 3060", link = "gen4 x16" }},\n' for n in (1, 2, 3))
    + "]"
)
SAMPLES = {"even": 48, "distributed sampler": 48, "fewer batches than ranks": 6}
NAMES = [
    *SAMPLES,
    "short last step",
    "tokens",
    "shuffled",
    "own generator",
    "workers",
    "iterable",
    "uneven shards",
    "unused parameters",
    "scaler",
    "global batch",
    "auto",
    "mixed cards",
    "mixed cards, iterable",
]


def results_of(result, folder, stage, ranks):
    assert result.returncode == 0, result.stdout + result.stderr
    return [torch.load(folder / f"{stage}.{rank}.pt") for rank in range(ranks)]


@pytest.fixture(scope="module")
def runs():
    """Runs three ranks under rigd, resumes their checkpoint on two under torchrun, and runs plain python."""
    folder = Path(tempfile.mkdtemp(prefix="rigd-test-"))
    rig = Rig(folder, FAST_RIG, "").start()
    try:
        found = {
            "rigd": results_of(rig.ctl("run", SCRIPT, "--gpus", "all", "--", "fresh"), folder, "fresh", 3)
        }
    finally:
        rig.close()
    torchrun = run("torchrun", "--standalone", "--nproc-per-node=2", SCRIPT, "resumed", cwd=folder)
    found["torchrun"] = results_of(torchrun, folder, "resumed", 2)
    found["python"] = results_of(run("python", SCRIPT, "fresh", cwd=folder), folder, "fresh", 1)
    shutil.rmtree(folder)
    return found


def global_batches(ranks, name):
    """Returns the sample ids in each step, over all ranks."""
    steps = zip(*(rank[name]["steps"] for rank in ranks), strict=True)
    return [sorted(sample for own in step for sample in own["ids"]) for step in steps]


def assert_weights_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize("launcher", ["rigd", "python"])
@pytest.mark.parametrize("name", NAMES)
def test_weights_equal_one_process_on_the_same_global_batch(runs, launcher, name):
    ranks, data = runs[launcher], scenarios.dataset(SAMPLES.get(name, 53))
    result = ranks[0][name]
    model, optimizer = scenarios.build(spare=name == "unused parameters")
    epochs = [[], []]
    for ids, step in zip(global_batches(ranks, name), result["steps"], strict=True):
        optimizer.zero_grad()
        loss = scenarios.mean_loss(model, data[ids], result["by_tokens"])
        loss.backward()
        scenarios.update(model, optimizer)
        assert (step["loss"], step["samples"]) == (pytest.approx(loss.item(), abs=1e-5), len(ids))
        epochs[step["epoch"]] += ids
    for rank in ranks:
        assert_weights_equal(rank[name]["weights"], model.state_dict())
    assert [sorted(ids) for ids in epochs] == [list(range(len(data)))] * 2  # every sample, once an epoch
    assert (model[0].weight - scenarios.build()[0][0].weight).abs().max() > 1e-3


@pytest.mark.parametrize("name", NAMES)
def test_exactly_one_gradient_sync_for_each_optimizer_step(runs, name):
    for rank in runs["rigd"]:
        syncs = [step["syncs"] for step in rank[name]["steps"]]
        assert syncs == [2 + 1] + [1] * (len(syncs) - 1)  # two warm-up passes come before the first step


def test_steps_hold_k_micro_batches_a_rank_and_the_last_is_short(runs):
    assert global_batches(runs["rigd"], "short last step") == [list(range(48)), list(range(48, 53))] * 2
    assert [step["ends_epoch"] for step in runs["rigd"][0]["short last step"]["steps"]] == [False, True] * 2
    assert runs["rigd"][2]["short last step"]["steps"][1]["ids"] == []


@pytest.mark.parametrize("name", ["mixed cards", "mixed cards, iterable"])
def test_a_slow_card_takes_fewer_micro_batches(runs, name):
    counts = [len(rank[name]["steps"][0]["ids"]) // scenarios.MICRO_BATCH for rank in runs["rigd"]]
    assert (counts[1], sum(counts)) == (1, 9)
    assert "the ranks take {}, {}, {} of".format(*counts) in "".join(runs["rigd"][0][name]["reasons"])


def test_the_ranks_agree_on_k(runs):
    assert len({rank["auto"]["accum"] for rank in runs["rigd"]}) == 1
    assert [
        (r[0]["global batch"]["accum"], r[0]["global batch"]["global_batch"])
        for r in (runs["rigd"], runs["python"])
    ] == [(2, 24), (6, 24)]
    assert runs["python"][0]["auto"]["accum"] == 1


def test_each_epoch_is_shuffled_anew(runs):
    for name in ("shuffled", "own generator", "workers", "iterable", "distributed sampler"):
        batches = global_batches(runs["rigd"], name)
        assert batches[0] != batches[len(batches) // 2], name


def test_the_trial_disturbs_neither_weights_buffers_attributes_nor_random_state(runs):
    (weights, draws), (plain_weights, plain_draws) = runs["python"][0]["noisy"]
    torch.testing.assert_close(weights, plain_weights, atol=0, rtol=0)
    assert draws == plain_draws


@pytest.mark.parametrize(("name", "accum"), [("same", 3), ("smaller micro-batches", 6)])
def test_a_resumed_run_keeps_its_batch_and_its_place_on_fewer_cards(runs, name, accum):
    result = runs["torchrun"][0][name]
    assert (result["accum"], result["global_batch"]) == (accum, 24)
    assert [step["number"] for step in result["steps"]] == [5, 6]
    assert global_batches(runs["torchrun"], name) == global_batches(runs["rigd"], "shuffled")[4:]
    assert_weights_equal(result["weights"], runs["rigd"][0]["shuffled"]["weights"])


def test_a_resume_restores_a_samplers_own_generator(runs):
    whole, resumed = runs["python"][0]["own generator resumed"]
    assert [step["ids"] for step in resumed["steps"]] == [step["ids"] for step in whole["steps"][9:]]
    assert_weights_equal(resumed["weights"], whole["weights"])


def test_asking_for_another_k_on_resume_is_obeyed_and_announced(runs):
    result = runs["torchrun"][0]["asked"]
    assert result["global_batch"] == 8
    assert "changes the checkpoint's 6 micro-batches a step" in "".join(result["reasons"])


def test_a_retry_keeps_the_earlier_attempts_batch_over_all_else():
    timing, asked = Timing(1, 1, 1, 1), Sizing(accum=5, micro_batch=8)
    assert Progress(0, window=6).choose(asked, 3, timing, (16, 128)).accum == 16 / 3
    assert Progress(0).choose(Sizing(micro_batch=4), 2, timing, (16, 128)).accum == 16
    with pytest.raises(BadInput, match="no multiple of 24"):
        Progress(0).choose(Sizing(micro_batch=24), 2, timing, (16, 128))


def test_what_cannot_be_exact_is_refused_on_every_rank(runs):
    for rank in runs["rigd"]:
        shuffles, batch, micro_batch, empty = rank["refusals"]
        assert "shuffle differently" in shuffles
        assert "Use 48 or 60" in batch
        assert "batch_size is 4" in micro_batch
        assert "no batches" in empty
