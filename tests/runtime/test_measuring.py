"""{accum} and `plan --measure`: a script runs once, and the reported batch is the one that was counted."""

import json
import re
import signal

import pytest

from support.harness import EXAMPLE, assert_refused, eventually, pair_toml

pytestmark = [pytest.mark.slow, pytest.mark.preload("torch")]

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


def test_a_run_that_was_cut_short_keeps_its_k_in_case_it_resumes(rig):
    script = rig.write(
        "train.py", LOOP.format("    def after(step): step < 12 or sys.exit(dist.barrier() or 3)")
    )
    job = (script, *AUTO, "--", "{accum}")
    assert rig.ctl("run", *job).returncode == 3
    assert rig.json("plan", *job)["accum_reason"] == "as in job 1"


def test_measure_reads_the_gradients_noise_which_bounds_k(rig):
    for noise, accum in ((0.1, 1), (30, 3)):
        source = LOOP.format("    torch.manual_seed(dist.get_rank())").replace(
            "Linear(8, 1)", "Linear(2**15, 1)"
        )
        source = source.replace(
            "model(torch.randn(4, 8)).square().mean()", f"model(1 + {noise} * torch.randn(2**15))"
        )
        job = (rig.write(f"train{noise}.py", source), "--gpus", 2, "--max-accum", 3)
        assert rig.json("plan", *job, "--measure", "--", "{accum}")["accum"] == accum


def test_measure_stops_a_script_with_rigd_train_too(rig):
    plan = rig.json("plan", EXAMPLE, "--gpus", 2, "--accum", 1, "--measure", "--", "--steps", 10**6)
    assert plan["job"]["state"] == "succeeded" and "measured by job 1" in "".join(plan["reasons"])


def test_measure_takes_what_a_short_script_gives(rig):
    script = rig.write("train.py", LOOP.format("").replace("first + 40", "first + 10"))
    done = rig.ctl("plan", script, *AUTO, "--measure", "--", "{accum}")
    assert results(done) and "Accumulation: k = 3" in done.stdout


@pytest.mark.parametrize(
    ("code", "exit_code", "words"), [("exit 7", 7, "job 1 failed"), ("true", 1, "has measured nothing")]
)
def test_measure_prints_no_plan_for_a_script_that_it_could_not_measure(rig, code, exit_code, words):
    done = rig.ctl("plan", "--measure", "--json", "--", "sh", "-c", code)
    assert (done.returncode, json.loads(done.stdout).keys()) == (exit_code, {"simulated", "job"})
    assert words in done.stderr


def test_measure_needs_a_script_and_ctrl_c_cancels_its_job(rig):
    assert_refused(rig.ctl("plan", "--measure", "--params", "1M", "--step-ms", 1), 2, "needs a script")
    assert_refused(rig.ctl("plan", "--measure", "-d", "--", "true"), 2, "Leave out -d")
    waiting = rig.spawn("plan", "--measure", "--", "sleep", 100)
    eventually(lambda: "measuring" in rig.ctl("jobs").stdout)
    waiting.send_signal(signal.SIGINT)
    assert (waiting.wait(30), rig.job(1)["state"]) == (130, "cancelled")


def test_a_job_that_an_earlier_release_halts_after_measuring_is_no_success(rig):
    job = rig.ended(rig.submit("printf m > $RIGD_JOB_FOLDER/control; sleep 100"))
    assert (job["state"], job["exit_code"]) == ("failed", 125) and "has not trained" in job["reason"]


def test_a_script_that_divides_it_among_its_ranks_is_measured_sized_and_retried_as_such(rig):
    script = rig.write("train.py", LOOP.format(DIVIDES))
    failed = rig.ctl("run", script, *AUTO, "--", "{accum}")
    assert failed.returncode == 1 and "add --accum 2" in failed.stderr
    plan = rig.json("plan", script, "--gpus", 2, "--accum", 2, "--measure", "--", "{accum}")
    assert (plan["accum"], plan["accum_argument"]) == (1, 2)
    done = rig.ctl("run", script, *AUTO, "--micro-batch", 4, "--", "{accum}")
    plan = rig.job(3)["plan"]
    assert (results(done)[0][:8], plan["accum"], plan["global_batch"], plan["accum_argument"]) == (
        "batch 24",
        3,
        24,
        6,
    )
    assert rig.json("plan", script, *AUTO, "--micro-batch", 4, "--", "{accum}")["accum_argument"] == 6
    rig.json("retry", 3)
    assert rig.ended(3)["plan"]["global_batch"] == 24 and "batch 24" in rig.output(3)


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
