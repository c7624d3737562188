"""{accum} and `plan --measure`: a script runs once, and the reported batch is the one that was counted."""

import json
import re

import pytest

from support.harness import pair_toml

pytestmark = pytest.mark.slow

AUTO = ("--gpus", 2, "--max-accum", 3, "--efficiency", 0.9999)
LOOP = """
    import os, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    k, first, leads = int(sys.argv[1]), 0, dist.get_rank() == 0
    size = dist.get_world_size()
    def after(step): pass
{}
    for step in range(first, first + 40):
        for _ in range(k):
            (model(torch.randn(4, 8)).square().mean() / k).backward()
        optimizer.step()
        optimizer.zero_grad()
        after(step + 1)
    print(f"batch {{size * k * 4}}, from step {{first}} to {{model.module.weight.sum():.6f}}")
    dist.barrier()
    time.sleep(0.3)
"""
DIVIDES = """
    assert k % dist.get_world_size() == 0
    k //= dist.get_world_size()
"""
WRITES = """
    if leads:
        print("started with", k, file=open("starts", "a"), flush=True)
"""


@pytest.fixture
def rig(start):
    return start(pair_toml("gen3 x1"))


def results(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return re.findall(r"^batch .*", done.stdout, re.MULTILINE)


def test_a_script_runs_once_with_1_and_says_how_to_size_it(rig):
    script = rig.write("train.py", LOOP.format(WRITES))
    done = rig.ctl("run", script, *AUTO, "--", "{accum}")
    assert results(done)[0].startswith("batch 8,") and "`rigctl plan train.py --measure`" in done.stdout
    assert (rig.job(1)["attempt"], rig.job(1)["plan"]["accum"]) == (1, 1)
    assert (rig.folder / "starts").read_text() == "started with 1\n"


def test_measure_runs_a_few_steps_undoes_nothing_and_sizes_the_next_run(rig):
    job = (rig.write("train.py", LOOP.format(WRITES)), *AUTO)
    done = rig.ctl("plan", *job, "--measure", "--json", "--", "{accum}")
    plan = json.loads(done.stdout)
    assert (plan["accum"], plan["job"]["state"], plan["job"]["observed"]["steps"]) == (3, "succeeded", 25)
    assert "Nothing is undone" in done.stderr and "batch 8," not in done.stderr
    assert results(rig.ctl("run", *job, "--", "{accum}"))[0].startswith("batch 24,")
    assert (rig.folder / "starts").read_text() == "started with 1\nstarted with 3\n"


def test_a_script_that_divides_it_among_its_ranks_is_measured_sized_and_retried_as_such(rig):
    script = rig.write("train.py", LOOP.format(DIVIDES))
    assert rig.ctl("plan", script, "--gpus", 2, "--accum", 2, "--measure", "--", "{accum}").returncode == 0
    done = rig.ctl("run", script, *AUTO, "--micro-batch", 4, "--", "{accum}")
    plan = rig.job(2)["plan"]
    assert (results(done)[0][:8], plan["accum"], plan["global_batch"], plan["accum_argument"]) == (
        "batch 24",
        3,
        24,
        6,
    )
    assert rig.json("plan", script, *AUTO, "--micro-batch", 4, "--", "{accum}")["accum_argument"] == 6
    rig.json("retry", 2)
    assert rig.ended(2)["plan"]["global_batch"] == 24 and "batch 24" in rig.output(2)


def test_a_given_k_is_filled_in_as_it_is_and_the_batch_is_reported_as_counted(rig):
    script = rig.write("train.py", LOOP.format(DIVIDES))
    done = rig.ctl(
        "run", script, "--gpus", 2, "--global-batch", 32, "--micro-batch", 4, "--no-observe", "--", "{accum}"
    )
    assert (results(done)[0][:8], rig.job(1)["plan"]["global_batch"]) == ("batch 16", 16)
    assert "give --accum 8" in done.stdout


def test_exec_runs_a_script_once_too(rig):
    script = rig.write("train.py", LOOP.format(WRITES))
    done = rig.ctl("exec", "--json", script, *AUTO, "--", "{accum}", env={"CUDA_VISIBLE_DEVICES": "0,1"})
    job = json.loads(done.stdout)
    assert (job["exit_code"], job["attempt"], job["plan"]["accum"]) == (0, 1, 1), done.stderr
    assert (rig.folder / "starts").read_text() == "started with 1\n"


def test_a_job_that_never_reaches_the_number_in_accum_does_not_succeed(rig):
    source = (
        LOOP.format("")
        .replace("first + 40", "first + 6")
        .replace("range(k):", "range(3):")
        .replace("optimizer.step()", "k > 18 or optimizer.step()")
    )
    script = rig.write("train.py", source)
    assert rig.ctl("run", script, "--gpus", 2, "--accum", 19, "--", "{accum}").returncode == 125
    assert "never updated" in rig.job(1)["reason"]
