"""What a released version stored opens whole. A folder in tests/released is never edited."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from rigd.client import records
from support.harness import BIN, ROOT, Rig, cards_toml, environment, eventually, run

RELEASED = sorted((ROOT / "tests" / "released").iterdir())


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
            assert rig.ctl("show", job_id).returncode == 0
        assert rig.true_limits_w() == then["limits_w"] and rig.column("state") == then["states"]
        assert "measured by job" in " ".join(rig.client.call("POST", "plan", then["plan"])["reasons"])
        rig.client.call("POST", f"jobs/{then['held']}/release")
        assert rig.ended(then["held"])["state"] == "succeeded" and rig.output(then["held"]) == "kept\n"
        assert rig.submit("true") == then["held"] + 1
    finally:
        rig.close()


RELEASED_COMMIT = "ae93f7b"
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
def test_a_job_of_the_released_daemon_runs_on_reports_and_ends_under_this_one(folder):
    archive = run("git", "-C", ROOT, "archive", "--output", folder / "old.tar", RELEASED_COMMIT)
    if archive.returncode:
        pytest.skip("needs the project's history")
    shutil.unpack_archive(folder / "old.tar", folder / "old")
    rig, old = Rig(folder, cards_toml(2), ""), {"PYTHONPATH": str(folder / "old")}
    options = "--sim", "rig.toml", "--config", "rigd.toml", "--state-dir", rig.state, "--socket", rig.socket
    rig.process = subprocess.Popen([BIN / "rigd", *options], cwd=folder, env=environment(**old))
    try:
        eventually(rig._answers)
        assert not (rig.state / "power.json").exists()  # So it is the released one.
        rig.write("train.py", TRAINS_UNTIL_TOLD)
        job = rig.json("run", "-d", "train.py", "--power", 200, env=old)["id"]
        eventually(lambda: "waiting" in rig.output(job), 120)
        rig.stop()
        assert (rig.start().job(job)["state"], sorted(rig.true_limits_w())) == ("running", [200, 350])
        rig.write("go", "")
        assert rig.ctl("wait", job).returncode == 7
        assert (rig.job(job)["observed"]["steps"] > 20, rig.true_limits_w()) == (True, [350, 350])
        assert rig.output(job + 1) == "inner\n"
    finally:
        rig.close()
