"""Jobs without DDP through the daemon: --fast on FSDP2, its memory, and what the others are told."""

import json
import re

import pytest

from support.harness import ROOT, SCRIPTS, assert_refused, cards_toml, pair_toml

preload = pytest.mark.preload
pytestmark = [pytest.mark.slow, preload("torch")]

SPLIT = SCRIPTS / "split.py"
LAYER_BYTES, LAYERS, PASSES = 4 * 257 * 256, 2, 2
HALF_BYTES = LAYERS * LAYER_BYTES // 2  # what each of two ranks sends when the model is gathered or scattered


def succeeded(rig, *words):
    done = rig.ctl("run", *words)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_example_is_advised_fast_and_then_trains_sooner_on_three_cards(start):
    rig = start(cards_toml(3))
    example = (ROOT / "examples" / "sharded.py").read_text().replace("= 40, 4,", "= 40, 2,")
    job = (rig.write("sharded.py", example), "--gpus", 3)
    plain, fast = succeeded(rig, *job), succeeded(rig, *job, "--fast")
    assert re.search(r"--fast would reach the same loss about [\d.]+ x as fast", plain.stderr)
    theirs, ours = (float(re.search(r"step 40  loss (\S+)", each.stdout)[1]) for each in (plain, fast))
    assert ours == pytest.approx(theirs, rel=0.005)
    assert re.search(r"With --fast it ran [\d.]+ x as fast", fast.stderr) and "estimated" not in fast.stderr
    before, after = rig.job(1), rig.job(2)
    assert after["plan"]["kept_bytes"] > 0 and after["plan"]["compress"] in ("bf16", "int8", "int4")
    assert after["observed"]["sent_bytes"] < before["observed"]["sent_bytes"] / 3
    assert re.search(r"Gathered: +[\d.]+ MB on each card", rig.ctl("show", 2).stdout)


@pytest.mark.parametrize(
    ("how", "layout", "sent_bytes", "advice"),
    [
        ("fsdp2", "fsdp", 3 * PASSES * HALF_BYTES, "--fast would reach the same loss"),
        ("lean", "fsdp", PASSES * HALF_BYTES, "--fast would reach the same loss"),
        ("fsdp1", "fsdp", 3 * PASSES * HALF_BYTES, "with this change: MixedPrecision with"),
        ("manual", "manual", 2 * PASSES * HALF_BYTES, "reducing the gradients only after a step's last pass"),
        ("tensor", "model_parallel", PASSES * 64 * 256 * 4, None),
    ],
)
def test_the_collectives_that_a_job_makes_are_counted(start, how, layout, sent_bytes, advice):
    rig = start(pair_toml("gen3 x4"))
    done = succeeded(rig, SPLIT, "--gpus", 2, "--", how)
    seen = rig.job(1)["observed"]
    assert (seen["layout"], seen["sent_bytes"]) == (layout, pytest.approx(sent_bytes, rel=0.01))
    assert 0 < seen["lost_s"] < seen["step_s"] and "sent by a card" in done.stderr
    assert advice in done.stderr if advice else "estimated" not in done.stderr


def test_fast_says_that_it_leaves_the_first_fsdp_alone(rig):
    assert "and not with FSDP1" in succeeded(rig, SPLIT, "--gpus", 2, "--fast", "--", "fsdp1").stdout


def test_fast_tunes_a_script_whose_optimizer_state_is_sharded(rig):
    assert "Compression: " in succeeded(rig, SPLIT, "--gpus", 2, "--fast", "--", "zero").stdout


def test_the_limit_and_the_share_bound_what_is_kept(start):
    rig = start(pair_toml("gen3 x4"))
    assert_refused(rig.ctl("run", SPLIT, "--keep-gathered", "1G"), 2, "Add --fast")
    exact = (SPLIT, "--gpus", 2, "--fast", "--compress", "off")
    succeeded(rig, *exact, "--", "fsdp2")
    succeeded(rig, *exact, "--keep-gathered", "0.3M", "--", "fsdp2")
    succeeded(rig, *exact, "--share", "1G", "--", "fsdp2", "0:330")
    kept = [rig.job(number)["plan"]["kept_bytes"] for number in (1, 2, 3)]
    assert kept == [2 * LAYERS * LAYER_BYTES, LAYER_BYTES, 0]


def test_a_job_that_runs_out_of_memory_says_what_was_kept_and_its_retry_keeps_nothing(start):
    rig = start(pair_toml("gen3 x4"))
    job = (SPLIT, "--gpus", 2, "--fast", "--compress", "off", "--share", "1G", "--", "fsdp2", "19:1100")
    assert rig.ctl("run", *job).returncode == 1
    assert re.search(r"while --fast kept [\d.]+ MB of the model gathered", rig.job(1)["reason"])
    again = rig.ended(rig.json("retry", 1)["id"])
    assert again["plan"]["kept_bytes"] == 0 and "out of memory" in again["error"]
    assert "kept" not in again["reason"]


@preload("transformers")
def test_trainer_trains_to_the_same_loss(start):
    rig = start(pair_toml("gen3 x4"))
    job = (ROOT / "benchmarks" / "workloads" / "sharded_trainer.py", "--gpus", 2)
    runs = [succeeded(rig, *job, *more).stdout for more in ([], ["--fast", "--compress", "off"])]
    theirs, ours = (json.loads(re.search(r'^{"loss.*', each, re.MULTILINE)[0])["loss"] for each in runs)
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert rig.job(2)["observed"]["sent_bytes"] < rig.job(1)["observed"]["sent_bytes"] / 2


LIGHTNING = """
    import lightning, torch
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Module(lightning.LightningModule):
        def configure_model(self):
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(2)), torch.nn.Tanh())
            for module in (*self.net[:2], self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return (self.net(batch) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    torch.manual_seed(0)
    trainer = lightning.Trainer(
        max_epochs=1, accumulate_grad_batches=2, accelerator="cpu", devices=2, logger=False,
        strategy=ModelParallelStrategy(2, 1), enable_checkpointing=False, enable_progress_bar=False,
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.randn(2 * 4 * 39, 256), 4))
    trainer.print(f"result {module.net[0].weight.full_tensor().norm():.4f}")
    trainer.strategy.barrier()
"""


@preload("lightning")
def test_lightning_trains_to_the_same_weights_with_a_short_last_step(start):
    rig = start(pair_toml("gen3 x4"))
    job = (rig.write("train.py", LIGHTNING), "--gpus", 2)
    runs = [succeeded(rig, *job, *more).stdout for more in ([], ["--fast", "--compress", "off"])]
    theirs, ours = (re.search("^result .*", each, re.MULTILINE)[0] for each in runs)
    assert ours == theirs and rig.job(2)["plan"]["kept_bytes"] > 0
