"""What a released version stored opens whole. A folder in tests/released is never edited."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from rigd.client import records
from support.harness import BIN, ROOT, SCRIPTS, Rig, cards_toml, environment, eventually, run

RELEASED = sorted((ROOT / "tests" / "released").iterdir())
CHECKPOINTS = [path for release in RELEASED for path in sorted(release.glob("resume/*.pt"))]


def assert_kept(then, now, place):
    """Later versions may add keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_kept(value, now[key], f"{place}.{key}")
    elif isinstance(then, list):
        assert len(now) >= len(then), place
        for number, value in enumerate(then):
            assert_kept(value, now[number], f"{place}[{number}]")
    else:
        assert now == then, place


@pytest.mark.skipif(os.geteuid() != 0, reason="its jobs are root's")
@pytest.mark.parametrize("stored", RELEASED, ids=lambda path: path.name)
def test_a_state_folder_of_a_released_version_opens_whole(folder, stored):
    rig = Rig(
        Path(tempfile.mkdtemp(dir=folder)),
        (stored / "rig.toml").read_text(),
        (stored / "rigd.toml").read_text(),
    )
    shutil.copytree(stored / "state", rig.state)
    then = json.loads((stored / "answers.json").read_text())
    rig.start()
    try:
        for route, answer in then["routes"].items():
            assert_kept(answer, rig.client.call("GET", route), route)
        assert {job_id: rig.output(job_id) for job_id in then["logs"]} == then["logs"]
        for job_id in then["logs"]:  # Fields that were added since then have their defaults.
            assert rig.job(job_id)["plan"].keys() == records.Plan.__annotations__.keys()
            assert rig.job(job_id)["run_s"] > 0
            assert rig.ctl("show", job_id).returncode == 0
        assert rig.true_limits_w() == then["limits_w"] and rig.column("state") == then["states"]
        assert "measured by job" in " ".join(rig.client.call("POST", "plan", then["plan"])["reasons"])
        rig.client.call("POST", f"jobs/{then['held']}/release")
        assert rig.ended(then["held"])["state"] == "succeeded" and rig.output(then["held"]) == "kept\n"
        assert rig.submit("true") == then["held"] + 1
    finally:
        rig.close()


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="its jobs are root's")
def test_released_jobs_with_accum_in_their_arguments_run_again(folder):
    """Job 2 has had a measuring run, and job 5 was held before its own."""
    stored = ROOT / "tests" / "released" / "9e34468"
    rig = Rig(folder, (stored / "rig.toml").read_text(), (stored / "rigd.toml").read_text())
    shutil.copytree(stored / "state", rig.state)
    with closing(sqlite3.connect(rig.state / "rigd.db")) as database, database:
        for then, now in (('"/opt/venv/bin/python"', '"echo"'), ('"/srv"', json.dumps(str(folder)))):
            database.execute("UPDATE jobs SET job_order = replace(job_order, ?, ?)", (then, now))
    rig.start()
    try:
        kept_accum = rig.job(2)["plan"]["accum"]
        rig.client.call("POST", "jobs/2/retry")
        assert rig.ended(2)["state"] == "succeeded" and f"accum.py {kept_accum}\n" in rig.output(2)
        rig.client.call("POST", "jobs/5/release")
        assert rig.ended(5)["state"] == "succeeded" and re.search(r"accum\.py [0-9]+\n", rig.output(5))
    finally:
        rig.close()


@pytest.mark.slow
@pytest.mark.preload("torch")
@pytest.mark.parametrize("stored", CHECKPOINTS, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_a_released_checkpoint_resumes_as_it_did_under_that_release(start, stored):
    """The JSON file has the steps, samples and weights with which the release itself went on."""
    rig, then = start(cards_toml(2)), json.loads(stored.with_suffix(".json").read_text())
    shutil.copy(stored, rig.folder / "saved.pt")
    options = ["--accum", "auto"] if stored.stem == "plain" else []
    done = rig.ctl(
        "run", SCRIPTS / "resumed.py", "--gpus", 2, *options, "--", stored.stem, "saved.pt", len(then)
    )
    assert done.returncode == 0, done.stdout + done.stderr
    now = json.loads((rig.folder / "saved.pt.json").read_text())
    assert now == [pytest.approx(step, rel=1e-4) for step in then]


TRAINS_UNTIL_TOLD = """
    import os, subprocess, sys, time, torch

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    print("waiting")
    while not os.path.exists("go"):
        time.sleep(0.05)
    for _ in range(30):
        optimizer.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    # Its environment has the released version's folders on the path, and the new job inherits that.
    inner = ["rigctl", "run", "--launcher", "none", "--", sys.executable, "-c", "print('inner')"]
    subprocess.run(inner, check=True)
    sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["ae93f7b", "9e34468"])
def test_a_job_of_the_released_daemon_runs_on_reports_and_ends_under_this_one(folder, commit):
    archive = run("git", "-C", ROOT, "archive", "--output", folder / "old.tar", commit)
    if archive.returncode:
        pytest.skip("needs the project's history")
    shutil.unpack_archive(folder / "old.tar", folder / "old")
    rig, old = Rig(folder, cards_toml(2), ""), {"PYTHONPATH": str(folder / "old")}
    options = "--sim", "rig.toml", "--config", "rigd.toml", "--state-dir", rig.state, "--socket", rig.socket
    rig.process = subprocess.Popen([BIN / "rigd", *options], cwd=folder, env=environment(**old))
    try:
        eventually(rig._answers)
        (package,) = (rig.state / "lib").iterdir()
        assert not (package / "rigd/daemon/store/from_0_1_0.py").exists()  # So it is the released daemon.
        rig.write("train.py", TRAINS_UNTIL_TOLD)
        job = rig.json("run", "-d", "train.py", "--power", 200, env=old)["id"]
        eventually(lambda: "waiting" in rig.output(job), 120)
        rig.stop()
        (unused := rig.state / "lib" / ("0" * 16)).mkdir()
        assert (rig.start().job(job)["state"], sorted(rig.true_limits_w())) == ("running", [200, 350])
        assert (rig.job(job)["package"], package.exists(), unused.exists()) == (package.name, True, False)
        rig.write("go", "")
        assert rig.ctl("wait", job).returncode == 7
        assert (rig.job(job)["observed"]["steps"] > 20, rig.true_limits_w()) == (True, [350, 350])
        ended = rig.job(job)
        assert ended["run_s"] == pytest.approx(ended["ended_unix_s"] - ended["started_unix_s"], abs=0.5)
        assert rig.output(job + 1) == "inner\n"
    finally:
        rig.close()
