"""Unedited scripts through the daemon: what is observed, advised, remembered and caught."""

import json
import re

import pytest

from rigd.costmodel.batchplan import Plan
from rigd.model.jobs import Request
from rigd.policy.jobs import observation
from rigd.runtime.reports import Observation
from support.harness import SCRIPTS, assert_refused, eventually, pair_toml

pytestmark = pytest.mark.preload("torch")

PLAIN = (SCRIPTS / "plain.py", "--gpus", 2)


def for_steps(count):
    return PLAIN[0].read_text().replace("range(12)", f"range({count})")


def test_a_script_is_observed_advised_and_then_run_as_advised(start):
    rig = start(pair_toml("gen3 x1"))
    result = rig.ctl("run", *PLAIN, "--max-accum", 3, "--", "plain")
    assert result.stdout.count("finished") == 2, result.stdout + result.stderr
    job = rig.job(1)
    seen = job["observed"]
    assert (job["plan"]["accum"], seen["gradient_bytes"], seen["slowest_rank"]) == (None, 4 * 257 * 256, 1)
    assert seen["lost_s"] > 0.3 * seen["step_s"]
    assert re.search(r"--accum 3 would give \d\.\d x the samples a second", result.stderr)
    assert re.search(
        r"--fast would reach the same loss about \d\.\d x as fast(.|\n)*--accum 3", result.stderr
    )
    assert "lost to all-reduce" in rig.ctl("show", 1).stdout

    tuning = json.loads(rig.ctl("power", "tune", "-d", "--json", *PLAIN, "--", "plain").stdout)
    assert "so each cap takes" in "".join(rig.json("cancel", tuning["id"])["notes"])

    advised = (*PLAIN, "--accum", "auto", "--max-accum", 3, "--efficiency", 0.9)
    plan = rig.json("plan", *advised, "--", "plain")
    assert (plan["accum"], plan["busbw_source"]) == (3, "measured")
    wrap = "sh -c 'echo wrapped {rank}; exec \"$@\"' sh"
    job = rig.json("run", *advised, "--profile", "--wrap", wrap, "--compress", "bf16", "--", "plain")
    assert (job["plan"]["accum"], job["observed"]["passes"], job["observed"]["syncs"]) == (3, 3, 1)
    assert "[rank1]: wrapped 1" in rig.output(3)
    trace = json.loads((rig.folder / "rigd-profile-3/rank1.json").read_text())
    assert {"rigd: forward", "rigd: backward and all-reduce"} <= {
        event["name"] for event in trace["traceEvents"]
    }


NOISY = """
    import sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2**15, 1, bias=False))
    optimizer, k = torch.optim.SGD(model.parameters(), lr=0.1), int(sys.argv[1])
    for step in range(80):
        for left in reversed(range(k)):
            model.require_backward_grad_sync = not left
            model(1 + (30 if step else 0.1) * torch.randn(2**15)).div(k).backward()  # The noise comes late.
        optimizer.step()
        optimizer.zero_grad()
    print("finished", k, optimizer.param_groups[0]["lr"])
    dist.barrier()
"""


@pytest.mark.slow
def test_a_k_that_is_set_once_follows_the_noise_of_a_whole_run(start):
    rig = start(pair_toml("gen3 x1"))
    job = (rig.write("train.py", NOISY), "--gpus", 2, "--max-accum", 3, "--", "{accum}")
    result = rig.ctl("run", *job)
    assert (result.returncode, result.stdout.count("finished 1 0.1")) == (0, 2), result.stdout
    assert "the next new one takes k = 3" in result.stderr
    second = rig.json("run", "-d", *job)
    assert second["plan"]["accum"] == 3


def test_fast_is_planned_run_shown_and_measured(start):
    rig = start(pair_toml("gen3 x1"))
    what_if = ("--gpus", 2, "--params", "350M", "--step-ms", 120, "--accum", "off")
    plain, fast = (rig.json("plan", *what_if, env={"RIGD_FAST": word}) for word in ("0", " Yes"))
    assert (plain["compress"], fast["compress"]) == (None, "int4") and plain["step_s"] > 4 * fast["step_s"]
    assert rig.json("plan", *what_if, "--no-fast", env={"RIGD_FAST": "1"}) == plain
    assert_refused(rig.ctl("plan", *what_if, env={"RIGD_FAST": "very"}), 2, "RIGD_FAST", "1 or 0")
    short = rig.ctl("run", rig.write("short.py", for_steps(3)), "--gpus", 2, "--fast", "--", "plain")
    assert "Too few iterations were timed" in short.stderr and rig.job(1)["fast_speedup"] is None
    result = rig.ctl("run", rig.write("long.py", for_steps(40)), "--gpus", 2, "--fast", "--", "plain")
    job = rig.job(2)
    assert job["plan"]["compress"] and job["plan"]["step_s"] and job["plan"]["accum"] is None, result.stdout
    assert (
        job["fast_speedup"] > 1 and f"With --fast it ran {job['fast_speedup']:.1f} x as fast" in result.stderr
    )
    assert f"Compress:  {job['plan']['compress']}" in rig.ctl("show", 2).stdout


@pytest.mark.preload(None)
def test_a_stalled_job_is_flagged_with_its_stacks_and_a_traceback_has_no_frame_of_rigds(start):
    rig = start(config="[jobs]\nstall_s = 2")
    rig.write("sitecustomize.py", "import os; 'RANK' in os.environ and print('their own')")
    source = (SCRIPTS / "plain.py").read_text().replace("while rank and", "while")
    job = rig.json(
        "run", "-d", rig.write("stuck.py", source), "--gpus", 2, "--", "hang", env={"PYTHONPATH": "."}
    )["id"]
    eventually(
        lambda: (
            (found := rig.job(job))["observed"] and all((found["stall"] or {}).get("stacks", {0: 0}).values())
        ),
        100,
    )
    shown = rig.ctl("show", job).stdout
    assert "stalled" in shown and "Ranks 0-1:" in shown and "# stuck here" in shown
    assert "has made no step" in rig.ctl("status").stdout and len(rig.events("stall")) == 1
    rig.write("go", "")
    assert rig.ended(job)["exit_code"] == 1
    files = re.findall(r'File "(.*)"', rig.output(job))
    # torch's own path has a /rigd/ too, where the venv lies in a checkout of that name.
    ours = [file for file in files if "/rigd/" in file.rpartition("site-packages")[2]]
    assert files[0].endswith("stuck.py") and ours == []
    assert "their own" in rig.output(job)


def test_a_script_without_ddp_is_warned(rig):
    said = rig.ctl("run", rig.write("alone.py", ""), "--gpus", 2, "--accum", 4).stderr
    assert "--accum 4 had no effect" in said
    assert rig.job(1)["plan"]["accum"] is None


@pytest.mark.parametrize(
    ("how", "parallelism", "words"),
    [
        ("fsdp", "fsdp", "263.2 kB sent by a card"),
        ("copies", "copies", "ran as 2 separate copies"),
    ],
)
@pytest.mark.slow
def test_other_parallelism_keeps_its_arithmetic_and_is_told_its_cost(rig, how, parallelism, words):
    result = rig.ctl("run", *PLAIN, "--accum", 4, "--", how)
    job = rig.job(1)
    assert "Accumulation is left as it is" in result.stdout, result.stdout
    seen = job["observed"]
    assert (seen["layout"], seen["steps"], job["plan"]["accum"]) == (parallelism, 12, None)
    assert re.search(words, result.stderr)


def test_a_missing_no_sync_is_noticed_by_counting():
    times = {"step_s": 1.0, "backward_s": 0.1, "waited_s": 0.8, "passes": 4, "syncs": 4}
    each = Observation(2, 9, None, 1, None, 0, None, None, "ddp", 1000, **times)
    seen = observation.summarise({0: each, 1: each})
    advice = observation.advise(
        seen, each, observation.timing(seen, each, Request(), Plan()), Request(), None
    )
    assert advice[1].startswith("--fast would reach the same loss about 4.4 x as fast")
    assert "sync once in a step, not 4 times and send gradients as int4" in advice[1]
    assert advice[2].startswith("--fix-sync would give 2.5 x the samples a second. It syncs 4 times")
