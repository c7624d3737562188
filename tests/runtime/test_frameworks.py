"""--accum through the real Accelerate, transformers and Lightning."""

import re
import shutil

import pytest
import torch

from support.harness import SCRIPTS, pair_toml

preload = pytest.mark.preload
pytestmark = [pytest.mark.slow, preload("accelerate"), pytest.mark.xdist_group("frameworks")]

JOB = (SCRIPTS / "framework.py", "--gpus", 2)


@pytest.mark.parametrize(
    ("framework", "final_rate"),
    [
        ("accelerate", 0.01),
        pytest.param("transformers", 0, marks=preload("transformers")),
        pytest.param("lightning", 0.01, marks=preload("lightning")),
    ],
)
def test_auto_keeps_the_frameworks_own_k_and_then_sizes_it_from_that_run(start, framework, final_rate):
    rig = start(pair_toml("gen3 x1"))
    auto = ("--accum", "auto", "--max-accum", 3, "--efficiency", 0.9999)
    first = rig.ctl("run", *JOB, *auto, "--", framework, 1, "driven.pt")
    assert "`rigctl plan framework.py --measure`" in first.stdout and rig.job(1)["observed"]["passes"] == 1
    shutil.rmtree(rig.folder / "driven.pt.checkpoints", ignore_errors=True)
    driven = rig.ctl("run", *JOB, *auto, "--fast", "--compress", "int4", "--", framework, 1, "driven.pt")
    assert driven.returncode == 0, driven.stdout + driven.stderr
    assert "3 passes, and 1 of them synced" in driven.stdout
    plan = rig.job(2)["plan"]  # So small a model goes through the hook exactly.
    assert (rig.job(2)["attempt"], plan["accum"], plan["compress"]) == (1, 3, "int4")
    assert rig.ctl("run", *JOB, "--no-observe", "--", framework, 3, "own.pt").returncode == 0
    ours, theirs = (torch.load(rig.folder / name) for name in ("driven.pt", "own.pt"))
    torch.testing.assert_close(ours["weights"], theirs["weights"], atol=1e-6, rtol=0)
    assert ours["rate"] == pytest.approx(final_rate)


def test_accelerate_is_stopped_where_the_script_plans_by_k_and_its_loop_does_not_follow(rig):
    result = rig.ctl("run", *JOB, "--accum", 3, "--", "accelerate, forgetful", 1, "driven.pt")
    assert (result.returncode, (rig.folder / "driven.pt").exists()) == (125, False)
    assert "with accelerator.accumulate(model)" in rig.job(1)["reason"]


BY_HAND = """
    import sys, time, torch
    from accelerate import Accelerator
    own, told = int(sys.argv[1]), sys.argv[2] == "told"
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=own if told else 1)
    if sys.argv[2] == "reads":
        print("It accumulates", accelerator.gradient_accumulation_steps)
    torch.manual_seed(0)
    net = torch.nn.Linear(8, 1)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1))
    torch.manual_seed(1 + accelerator.process_index)
    for number in range(1, 13):
        accelerator.backward((model(torch.randn(4, 8)) - 1).square().mean() / (1 if told else own))
        if number % own == 0:
            accelerator.clip_grad_norm_(model.parameters(), 1.5)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"result {net.weight.sum():.5f}")
    accelerator.wait_for_everyone()
    time.sleep(0.3)
"""


def result(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return re.search("^result .*", done.stdout, re.MULTILINE)[0]


def test_k_replaces_what_an_accelerate_script_accumulates_by_hand(rig):
    job = ("run", rig.write("train.py", BY_HAND), "--gpus", 2)
    expected = result(rig.ctl(*job, "--", 4, "silent"))
    for own, how, flags in (
        (4, "silent", ("--accum", 4)),
        (2, "told", ("--accum", 4)),
        (1, "reads", ("--global-batch", 32)),
    ):
        done = rig.ctl(*job, *flags, "--micro-batch", 4, "--", own, how)
        assert result(done) == expected and "Global batch: 32 samples" in done.stdout, (own, how)
    assert rig.ctl(*job, "--accum", 4, "--", 3, "silent").returncode == 125
    assert "Give --accum 3 or 6" in rig.job(5)["reason"]


def test_a_frameworks_job_that_never_reaches_k_does_not_succeed(rig):
    source = BY_HAND.replace(
        "    for number in range(1, 13):",
        "    for number in range(1, 13):\n      with accelerator.accumulate(model):",
    )
    assert rig.ctl("run", rig.write("train.py", source), "--accum", 13, "--", 1, "silent").returncode == 125
    assert "never updated" in rig.job(1)["reason"]


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("lightning", ("--launcher", "none")),
        ("lightning, spawning", ("--launcher", "none")),
    ],
)
@preload("lightning")
def test_lightning_has_one_k_when_it_starts_its_own_ranks(rig, framework, options):
    done = rig.ctl(
        "run", *JOB, *options, "--global-batch", 24, "--micro-batch", 4, "--", framework, 1, "driven.pt"
    )
    assert done.returncode == 0 and "3 passes, and 1 of them synced" in done.stdout, done.stdout
    assert rig.job(1)["plan"]["global_batch"] == 24
    assert rig.ctl("run", *JOB, "--", "lightning", 3, "own.pt").returncode == 0
    ours, theirs = (torch.load(rig.folder / name) for name in ("driven.pt", "own.pt"))
    torch.testing.assert_close(ours["weights"], theirs["weights"], atol=1e-6, rtol=0)


STAGED = """
    import sys, time, torch
    from accelerate import Accelerator
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    net = torch.nn.Linear(8, 1)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1))
    torch.manual_seed(1 + accelerator.process_index)
    for number in range(12):
        with accelerator.accumulate(model):
            output, how = model(torch.randn(4, 8)), number % 4 if sys.argv[1] == "varied" else 0
            detached = output.detach().requires_grad_() if how > 1 else output
            loss = (detached - 1).square().mean()
            loss.backward() if how == 1 else accelerator.backward(loss)
            if how == 2:
                accelerator.backward(output, gradient=detached.grad)
            elif how == 3:
                output.backward(detached.grad)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"result {net.weight.sum():.5f}")
    accelerator.wait_for_everyone()
    time.sleep(0.3)
"""


def test_under_accelerate_every_way_to_call_backward_is_divided_once(rig):
    job = ("run", rig.write("train.py", STAGED), "--gpus", 2, "--accum", 3, "--")
    assert result(rig.ctl(*job, "varied")) == result(rig.ctl(*job, "plain"))


NOISY = """
    import torch
    from accelerate import Accelerator
    accelerator = Accelerator(cpu=True)
    net = torch.nn.Linear(2**16, 1, bias=False)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1))
    torch.manual_seed(accelerator.process_index)
    for _ in range(26):
        with accelerator.accumulate(model):
            accelerator.backward(model(1 + 30 * torch.randn(2**16)).sum())
            before, size = net.weight.detach().clone(), net.weight.grad.norm()
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"result {(net.weight - before).norm() / size:.3f} {optimizer.param_groups[0]['lr']}")
    accelerator.wait_for_everyone()
"""


def test_a_frameworks_rate_follows_the_k_that_its_noise_permits_also_in_a_retry(start):
    rig = start(pair_toml("gen3 x1"))
    job = (rig.write("train.py", NOISY), "--gpus", 2, "--accum", "auto", "--max-accum", 2)
    assert rig.json("plan", *job, "--measure")["accum"] == 2
    done = rig.ctl("run", *job)
    plan = rig.job(2)["plan"]
    assert plan["accum"] == 2 and 1.6 < plan["rate_gain"] < 2, done.stdout
    assert result(done) == f"result {0.1 * plan['rate_gain']:.3f} 0.1" and "x for SGD" in done.stdout
    rig.json("retry", 2)
    assert rig.ended(2)["plan"]["rate_gain"] == plan["rate_gain"] and result(done) in rig.output(2)


def test_the_word_accumulate_in_a_script_is_not_taken_for_accelerates(rig):
    job = ("run", "train.py", "--gpus", 2)
    rig.write("train.py", BY_HAND + "    import itertools; list(itertools.accumulate([1, 2]))\n")
    expected = result(rig.ctl(*job, "--", 4, "silent"))
    assert result(rig.ctl(*job, "--accum", 4, "--", 1, "silent")) == expected


TRAINER = """
    import dataclasses, sys, torch
    from transformers import Trainer, TrainingArguments
    @dataclasses.dataclass
    class GRPOConfig(TrainingArguments):
        steps_per_generation: int = 2
    class Net(torch.nn.Linear):
        def forward(self, inputs, labels):
            return {"loss": (super().forward(inputs) - labels).square().mean()}
    how = sys.argv[1]
    own = {"gradient_accumulation_steps": 2}
    if how == "num_steps":
        own = {"accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 2}}}
    kind = GRPOConfig if how == "grpo" else TrainingArguments
    settings = kind("out", use_cpu=True, ddp_backend="gloo", report_to=[], save_strategy="no", **own)
    trainer = Trainer(Net(4, 1), settings, train_dataset=[{"inputs": torch.ones(4), "labels": 1.0}] * 96)
    if how != "sharded":  # Accelerate shards only on cards.
        trainer.train()
    print(f"result k = {trainer.args.gradient_accumulation_steps}, {trainer.state.global_step} steps")
"""
SIZED = ("--accum", "auto", "--params", "1B", "--step-ms", 1, "--max-accum", 3)


@preload("transformers")
def test_a_trainer_with_num_steps_takes_k_there(rig):
    done = rig.ctl("run", rig.write("train.py", TRAINER), "--gpus", 2, "--accum", 3, "--", "num_steps")
    assert result(done) == "result k = 3, 6 steps" and "3 passes, and 1 of them synced" in done.stdout


@preload("transformers")
def test_a_trainer_that_accelerates_configuration_shards_keeps_its_own_k(rig):
    job = ("run", rig.write("train.py", TRAINER), "--gpus", 2, *SIZED, "--", "sharded")
    assert result(rig.ctl(*job)) == "result k = 3, 0 steps"
    assert result(rig.ctl(*job, env={"ACCELERATE_USE_FSDP": "true"})) == "result k = 2, 0 steps"


@preload("transformers")
def test_a_trainer_that_derives_other_settings_from_k_is_refused_or_left_alone(rig):
    job = ("run", rig.write("train.py", TRAINER), "--gpus", 2)
    assert rig.ctl(*job, "--accum", 3, "--", "grpo").returncode == 125
    assert "GRPOConfig has sized steps_per_generation" in rig.job(1)["reason"]
    done = rig.ctl(*job, *SIZED, "--", "grpo")
    assert result(done) == "result k = 2, 9 steps" and "Accumulation is left as it is" in done.stdout


@preload("lightning")
def test_lightnings_accumulation_scheduler_is_refused_or_left_alone(rig):
    scheduler = "callbacks=[lightning.pytorch.callbacks.GradientAccumulationScheduler({0: 2})], logger=False"
    job = ("run", rig.write("train.py", JOB[0].read_text().replace("logger=False", scheduler)), "--gpus", 2)
    assert rig.ctl(*job, "--accum", 3, "--", "lightning", 1, "driven.pt").returncode == 125
    assert "GradientAccumulationScheduler sets the accumulation" in rig.job(1)["reason"]
    done = rig.ctl(*job, *SIZED, "--", "lightning", 1, "driven.pt")
    assert done.returncode == 0 and "Accumulation is left as it is" in done.stdout, done.stdout
    assert rig.job(2)["observed"]["passes"] == 2
