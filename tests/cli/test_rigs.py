"""Two daemons, each behind a real sshd in namespaces of its own."""

import json
import subprocess

import pytest

from support import tworigs
from support.harness import SCRIPTS, eventually, needs_tools
from support.terminal import Terminal

pytestmark = [needs_tools, pytest.mark.slow]
JOB = ("run", SCRIPTS / "ranks.py", "--hosts", "a,b", "--gpus", "all")


@pytest.fixture
def lab():
    with tworigs.lab() as built:
        yield built


def status(lab, rig):
    return json.loads(lab.run(rig, "rigctl", "status", "--json").stdout)


def lead(lab, *options):
    command = lab.on("a", "rigctl", *JOB, *options, "--", "last")
    leader = lab.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    eventually(lambda: "rank 2 of 3" in leader.stdout.readline(), 90)
    return leader


def all_idle(lab):
    return {card["state"] for rig in "ab" for card in status(lab, rig)["gpus"]} == {"idle"}


def test_the_dashboard_and_other_verbs_work_over_ssh(lab):
    assert [
        card["limit_w"] for card in json.loads(lab.rigctl("-H", "root@b", "power", "--json").stdout)["gpus"]
    ] == [280]
    with Terminal(lab.on("a", "rigctl", "-H", "b", "top"), lab.env) as terminal:
        terminal.wait_for("280")
        terminal.type("q")
        terminal.watch(1)
        assert terminal.process.wait(10) == 0


def test_a_shaped_link_is_measured_and_sizes_k(lab):
    plan = (
        "plan",
        "--json",
        "--hosts",
        "a,b",
        "--gpus",
        "all",
        "--params",
        "1M",
        "--step-ms",
        60,
        "--max-accum",
        999,
    )
    fast = json.loads(lab.rigctl(*plan).stdout)
    lab.shape(10e6)
    slow = json.loads(lab.rigctl(*plan).stdout)
    assert slow["busbw_gb_per_s"] <= 0.011 and slow["accum"] > 5 * fast["accum"]
    assert "Network: wire" in " ".join(slow["reasons"])


def test_measure_sizes_accum_for_later_runs_on_the_same_rigs_only(lab):
    lab.shape(10e6)
    options = (SCRIPTS / "workload.py", "--json", "--gpus", "all", "--efficiency", 0.9999, "--max-accum", 3)
    arguments = ("--", "--updates", 6, "--sync", "last", "--passes", "{accum}")
    done = lab.rigctl("plan", *options, "--hosts", "a,b", "--measure", *arguments)
    assert json.loads(done.stdout)["accum"] == 3, done.stderr
    assert json.loads(lab.rigctl("plan", *options, *arguments).stdout)["accum"] == 1
    job = json.loads(lab.rigctl("run", *options, "--hosts", "a,b", *arguments).stdout)
    assert [(part["attempt"], part["observed"]["passes"]) for part in job["parts"]] == [(1, 3)] * 2


def test_a_cut_link_stops_the_job_on_both_rigs_and_frees_the_cards(lab):
    leader = lead(lab)
    lab.cable(plugged=False)
    said = leader.communicate(timeout=90)[0]
    assert leader.returncode == 125 and "b has not answered" in said, said
    eventually(lambda: all_idle(lab))
    refused = lab.rigctl(*JOB, "--", "plain")
    assert refused.returncode == 3 and "b cannot be reached" in refused.stderr
    assert status(lab, "a")["queued_jobs"] == 0


def test_with_retries_it_starts_again_once_the_link_is_back(lab):
    leader = lead(lab, "--retries", 1)
    lab.cable(plugged=False)
    eventually(lambda: all_idle(lab), 90)
    lab.cable(plugged=True)
    said = leader.communicate(timeout=120)[0]
    assert leader.returncode == 0 and "Attempt 2 follows" in said and "rank 2 of 3" in said, said
