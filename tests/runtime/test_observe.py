"""Unedited scripts through the daemon: what is observed, advised, remembered and caught."""

import json
import re

import pytest

from rigd.costmodel.steptime import Plan
from rigd.model.jobs import Request
from rigd.policy.jobs import observation
from rigd.runtime.reports import Observation
from support.harness import SCRIPTS, eventually, pair_toml

PLAIN = (SCRIPTS / "plain.py", "--gpus", 2)


def test_a_script_is_observed_advised_and_then_run_as_advised(start):
    rig = start(pair_toml("gen3 x1"))
    result = rig.ctl("run", *PLAIN, "--max-accum", 3, "--", "plain")
    assert result.stdout.count("finished") == 2, result.stdout + result.stderr
    job = rig.job(1)
    seen = job["observed"]
    assert (job["plan"]["accum"], seen["gradient_bytes"], seen["slowest_rank"]) == (None, 4 * 257 * 256, 1)
    assert seen["lost_s"] > 0.3 * seen["step_s"]
    assert re.search(r"--accum 3 would give \d\.\d x the samples a second", result.stderr)
    assert "lost to all-reduce" in rig.ctl("show", 1).stdout

    tuning = json.loads(rig.ctl("power", "tune", "-d", "--json", *PLAIN, "--", "plain").stdout)
    assert "so each cap takes" in "".join(rig.json("cancel", tuning["id"])["notes"])

    advised = (*PLAIN, "--accum", "auto", "--max-accum", 3)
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


@pytest.mark.slow
def test_accum_without_a_profile_gets_a_measuring_run_first(start):
    rig = start(pair_toml("gen3 x1"))
    result = rig.ctl("run", *PLAIN, "--max-accum", 3, "--", "plain", "{accum}")
    before, _, after = result.stdout.partition("Accumulation: k = 3")
    assert "a short measuring run" in before and "finished" not in before
    assert (result.returncode, after.count("finished 3")) == (0, 2)
    assert "as in job 1" in rig.ctl("plan", *PLAIN, "--max-accum", 3, "--", "plain", "{accum}").stdout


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
    assert "no sign of DDP" in said and "--accum 4 had no effect" in said
    assert rig.job(1)["plan"]["accum"] is None


@pytest.mark.parametrize(
    ("how", "parallelism", "words"),
    [
        ("fsdp", "fsdp", r"394.8 kB a card in each step, or [\d.]+ ms on"),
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
    each = Observation(2, 9, None, 1, False, None, 0, None, None, "ddp", 1000, 1000, **times)
    seen = observation.summarise({0: each, 1: each})
    advice = observation.advise(
        seen, observation.timing(seen, each, Request(), Plan()), Request(), None, None
    )
    assert advice[1].startswith("--fix-sync would give 2.5 x the samples a second. It syncs 4 times")
