"""A root daemon and its users. These need root, and a Python that other users can run."""

import os
import subprocess

import pytest

from harness import BIN, assert_refused, run

ALICE, BOB = 61001, 61002


def others_can_run_rigctl():
    try:
        return (
            run(BIN / "rigctl", "--help", user=ALICE, group=ALICE, extra_groups=[], cwd="/").returncode == 0
        )
    except (PermissionError, subprocess.SubprocessError):
        return False


pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not others_can_run_rigctl(), reason="needs root, and a Python that others can run"
)


@pytest.fixture
def shared_rig(rig, folder):
    for path in (folder, rig.folder):
        path.chmod(0o755)
    rig.socket.chmod(0o666)  # in place of the group rigd, which a test should not create
    return rig


def as_user(rig, uid, *words):
    return rig.ctl(*words, user=uid, group=uid, extra_groups=[])


def test_the_socket_is_closed_to_strangers(rig, folder):
    for path in (folder, rig.folder):
        path.chmod(0o755)
    assert_refused(as_user(rig, ALICE, "status"), 1, "group rigd")


def test_a_job_runs_as_its_user_and_is_theirs_alone(shared_rig):
    rig = shared_rig
    result = as_user(rig, ALICE, "run", "--launcher", "none", "--", "sh", "-c", "id -u; id -G")
    assert result.stdout == f"{ALICE}\n{ALICE}\n"
    assert as_user(rig, BOB, "show", 1).returncode == 0
    for words in (("logs", 1), ("cancel", 1)):
        assert_refused(as_user(rig, BOB, *words), 1, f"belongs to {ALICE}")
    assert_refused(as_user(rig, BOB, "power", "set", 200), 1, "sudo")
    for secret in ("rigd.db", "rigd.db-wal", "jobs/1/launch.json"):
        assert "denied" in run("cat", rig.state / secret, user=BOB, group=BOB, extra_groups=[]).stderr
    assert rig.true_limits_w() == [350] * 4


def test_root_does_not_follow_a_link_in_a_jobs_folder(shared_rig):
    rig = shared_rig
    secret = rig.write("secret", "root's own")
    secret.chmod(0o600)
    log = rig.state / "jobs/1/job.log"
    assert as_user(rig, ALICE, "run", "--launcher", "none", "--", "ln", "-sf", secret, log).returncode == 0
    assert log.is_symlink()
    assert as_user(rig, ALICE, "logs", 1).stdout == ""


def test_a_probe_runs_as_nobody_and_only_root_tends_cards(shared_rig):
    rig = shared_rig
    for words in (("gpu", "drain", 0), ("gpu", "identify", 0), ("sim", "lost", 0)):
        assert_refused(as_user(rig, ALICE, *words), 1, "sudo")
    rig.json("gpu", "drain", 3)
    assert_refused(as_user(rig, ALICE, "bench", "--gpus", 3), 1, "only root")
    result = as_user(rig, ALICE, "bench", "--gpus", "0-1")
    assert result.returncode == 0, result.stderr
    assert "All-reduce on cards 0-1" in result.stdout
    assert "run as root" not in rig.ctl("health").stdout
