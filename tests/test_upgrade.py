"""What a released version stored opens whole. A folder in tests/released is never edited."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import Rig

RELEASED = sorted(Path(__file__).with_name("released").iterdir())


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
        assert rig.true_limits_w() == then["limits_w"] and rig.column("state") == then["states"]
        assert "measured by job" in " ".join(rig.client.call("POST", "plan", then["plan"])["reasons"])
        rig.client.call("POST", f"jobs/{then['held']}/release")
        assert rig.ended(then["held"])["state"] == "succeeded" and rig.output(then["held"]) == "kept\n"
        assert rig.submit("true") == then["held"] + 1
    finally:
        rig.close()
