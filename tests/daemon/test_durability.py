"""Crashes, full disks and damage lose no job, and start none twice."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest

from rigd.daemon.store import schema
from rigd.daemon.store.store import Store
from support import kill_trial
from support.harness import BIN, Rig, alive, assert_refused, cards_toml, eventually, run, until


def test_no_job_is_lost_doubled_or_misreported_when_the_daemon_is_killed_at_random(folder):
    counts, faults = kill_trial.trial(kills=8, seed=1, folder=folder)
    assert faults == []
    assert counts["jobs running at a kill"] and counts["jobs succeeded"]


@pytest.mark.parametrize(
    ("changes", "ledger", "fault"),
    [
        ({}, "a start\na end", None),
        ({"id": 2}, "a start\na end", "lost"),
        ({"state": "lost"}, "", "lost"),
        ({}, "a start\na start\na end", "doubled"),
        ({}, "a start\na clash\na end", "doubled"),
        ({"exit_code": 4}, "a start\na end", "misreported"),
        ({}, "a start", "misreported"),
        ({"state": "cancelled", "exit_code": 130}, "", "misreported"),
    ],
)
def test_that_audit_sees_each_fault(changes, ledger, fault):
    job = {"id": 1, "name": "a", "state": "failed", "exit_code": 3, "reason": "", "gpus": ["x"], **changes}
    faults = kill_trial.audit([kill_trial.Sent("a", 3, 1)], [job], ledger)
    assert [found.partition(":")[0] for found in faults] == [fault] * bool(fault)


def test_a_supervisor_that_comes_too_late_does_not_start_the_job(start):
    rig = start(cards_toml(1))
    job = rig.submit("echo ran >> runs")
    rig.ended(job)
    rig.stop()
    # Back to the moment after the daemon had recorded the start, and before the supervisor took it.
    folder = rig.state / "jobs/1"
    (folder / "launch.json").rename(folder / "ticket-late.json")
    draft = (folder / "outcome.json").rename(folder / "outcome.draft")
    draft.write_text(" " * draft.stat().st_size)
    (rig.folder / "runs").unlink()
    with closing(sqlite3.connect(rig.state / "rigd.db")) as database, database:
        database.execute(
            "UPDATE jobs SET ended = 0, job = json_set(job, '$.state', 'running', '$.exit_code', NULL)"
        )
    assert rig.start().ended(job)["state"] == "succeeded"
    assert run(BIN / "python", "-m", "rigd.runtime.supervisor", folder, "late").returncode == 0
    assert ((rig.folder / "runs").read_text(), rig.job(job)["attempt"]) == ("ran\n", 1)


def test_a_submission_whose_answer_is_lost_makes_one_job(rig):
    def relay(listener):
        for answered in (False, True):
            with listener.accept()[0] as caller, socket.socket(socket.AF_UNIX) as daemon:
                request = b""
                while not request.endswith(b"}"):
                    request += caller.recv(2**16)
                daemon.connect(str(rig.socket))
                daemon.sendall(request)
                caller.sendall(daemon.makefile("rb").read() * answered)

    with socket.create_server(str(rig.folder / "flaky"), family=socket.AF_UNIX) as listener:
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        result = rig.ctl("--socket", "flaky", "run", "-d", "--launcher", "none", "--", "true")
    assert (result.returncode, result.stdout, len(rig.states())) == (0, "1\n", 1)


def test_waiters_sit_out_a_restart_and_a_cancel_outlasts_it(start):
    rig = start(config="[jobs]\ncancel_grace_s = 100")
    job = rig.submit(f"trap '{until('saved')}; echo saved; exit' TERM; echo up; while :; do sleep 0.05; done")
    with rig.spawn("wait", job) as waiter, rig.spawn("logs", "-f", job) as follower:
        assert follower.stdout.readline() == "up\n"
        with rig.spawn("cancel", job) as canceller:
            eventually(lambda: rig.job(job)["cancelling"])
            rig.stop(kill=True)
            rig.start()
            assert rig.column("job_id").count(job) == 1
            rig.write("saved", "")
            assert "was cancelled" in canceller.stdout.read()
        assert follower.stdout.read().endswith("\nsaved\n")
    assert (waiter.returncode, follower.returncode) == (130, 0)


def test_what_a_killed_supervisor_leaves_is_ended_before_the_cards_are_free(rig, stranger):
    job = rig.submit("(setsid sleep 100 & echo $!); exec sleep 100", "all")
    grandchild = int(eventually(lambda: rig.output(job)))
    (supervisor,) = rig.supervisors()
    following = rig.submit(
        f'test ! -s /proc/{grandchild}/cmdline -a -z "$(cat /proc/{grandchild}/cmdline)"', "all"
    )
    rig.stop(kill=True)
    supervisor.kill()
    assert alive(grandchild)
    assert (rig.start().ended(job)["state"], rig.ended(following)["state"]) == ("lost", "succeeded")
    assert alive(stranger.pid)


def test_a_job_that_is_stopped_from_outside_is_held_or_retried(rig):
    jobs = [rig.submit("echo up; [ $RIGD_ATTEMPT = 2 ] || sleep 100", retries=retries) for retries in (0, 1)]
    eventually(lambda: all(map(rig.output, jobs)))
    for supervisor in rig.supervisors():
        supervisor.terminate()
    eventually(lambda: rig.states() == ["held", "succeeded"])
    assert "as at a shutdown; `rigctl retry 1`" in rig.job(1)["reason"]
    assert rig.ended(rig.json("release", 1)["id"])["state"] == "succeeded"


def test_a_running_job_keeps_its_own_copy_of_rigd(rig):
    job = rig.submit(f"echo $PYTHONPATH; {until('go')}")
    first = eventually(lambda: rig.output(job)).partition(":")[0]
    assert not os.path.islink(f"{first}/rigd")
    rig.reboot()  # the job lives on, and as after an upgrade there is a new copy
    assert len(list((rig.state / "lib").iterdir())) == 2
    rig.release("go", job)
    rig.stop()
    rig.start()
    assert not os.path.exists(first)


@pytest.fixture
def small_disk(folder):
    """A tmpfs in a mount namespace of its own, reached through the process that holds it."""
    script = f"mount -t tmpfs -o size=12m none {folder} && echo mounted && exec cat"
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script], stdin=-1, stdout=-1, stderr=-1) as holder:
        if holder.stdout.readline() != b"mounted\n":
            pytest.skip("needs a mount namespace")
        yield holder.pid


@pytest.fixture
def cramped(folder, tmp_path, small_disk):
    """A rig whose state is on the small disk. Its `filler` is a file there."""
    rig = Rig(tmp_path, cards_toml(2), "")
    rig.state = Path(f"/proc/{small_disk}/root{folder}")
    rig.filler = rig.state / "filler"
    options = "--sim", tmp_path / "rig.toml", "--config", tmp_path / "rigd.toml", "--socket", rig.socket
    command = "nsenter", "-m", "-t", small_disk, BIN / "rigd", "--state-dir", folder, *options

    def start():
        rig.process = subprocess.Popen(list(map(str, command)))
        eventually(rig._answers)

    rig.start = start
    start()
    yield rig
    rig.stop()


def test_a_full_disk_refuses_new_jobs_and_costs_no_old_one(cramped):
    rig = cramped
    ending = rig.submit(f"{until('go')}; seq 9999; exit 7")
    endless, waiting = rig.submit("sleep 100"), rig.submit("echo once")
    run("sh", "-c", f"cat /dev/zero > {rig.filler}")
    result = eventually(
        lambda: (r := rig.ctl("run", "-d", "--hold", "--launcher", "none", "--", "true")).returncode and r
    )
    assert_refused(result, 125, "disk", "full")
    rig.write("go", "")
    assert rig.ctl("wait", ending).returncode == 7
    assert "of its output could not be written" in rig.ctl("show", ending).stdout
    assert rig.output(ending).endswith("could not be written]\n")
    drained = rig.ctl("gpu", "drain", 1)
    assert (drained.returncode, "is not stored yet" in drained.stdout, bool(rig.column("hold")[1])) == (
        0,
        True,
        True,
    )
    rig.json("gpu", "undrain", 1)
    assert rig.json("cancel", endless)["state"] == "cancelled"
    eventually(lambda: "its start cannot be recorded" in rig.job(waiting)["reason"])
    eventually(lambda: "disk is full" in rig.ctl("status").stdout)
    rig.filler.unlink()
    assert (rig.ended(waiting)["state"], rig.output(waiting)) == ("succeeded", "once\n")
    eventually(lambda: not rig.status()["warnings"])
    assert rig.states()[:3] == ["failed", "cancelled", "succeeded"]


def test_a_boot_on_a_full_disk_caps_the_cards_and_goes_on_when_there_is_room(cramped):
    rig = cramped
    rig.json("power", "set", 240)
    held = rig.submit("true", hold=True)
    rig.stop()
    shutil.rmtree(rig.state / "lib")  # Otherwise the copy of the last boot would make room.
    run("sh", "-c", f"cat /dev/zero > {rig.filler}")
    rig.hardware.power_cycle()
    rig.start()
    assert (rig.true_limits_w(), rig.blamed("state")["severity"]) == ([240, 240], "fail")
    rig.change(0, limit_w=350)
    eventually(lambda: rig.true_limits_w() == [240, 240])
    rig.json("power", "set", 200)
    rig.filler.unlink()
    eventually(lambda: not rig.findings())
    assert rig.ended(rig.json("release", held)["id"])["state"] == "succeeded"
    rig.stop()
    rig.hardware.power_cycle()
    rig.start()
    assert rig.true_limits_w() == [200, 200]


def test_an_older_database_is_migrated_whole(folder):
    job = {"id": 7, "state": "failed", "name": "a", "user": "u", "uid": 1, "command": ["a"], "cwd": "/"}
    job |= {"submitted_unix_s": 1, "ended_unix_s": 2}
    with closing(sqlite3.connect(folder / "rigd.db")) as database, database:
        database.executescript("".join(schema.MIGRATIONS[:2]) + "PRAGMA user_version = 2")
        database.execute("INSERT INTO jobs VALUES (7, 1, ?, '')", (json.dumps(job),))
    with closing(Store(folder / "rigd.db")) as store:
        assert (store.job(7).state, store.last_job_id, list(store.expired_jobs(9, 86_400))) == (
            "failed",
            7,
            [7],
        )


def test_old_jobs_are_pruned_with_their_logs_and_nothing_else(rig):
    precious = rig.write("precious", "")
    for _ in range(4):
        rig.ended(rig.submit(f'ln -s {rig.folder} "$RIGD_JOB_FOLDER/link"'))
    held = rig.submit("true", after=[2], hold=True)
    rig.configure("[jobs]\nkeep_ended = 1")
    rig.json("reload")
    assert [job["id"] for job in rig.json("jobs")["jobs"]] == [2, 4, held]
    assert_refused(rig.ctl("logs", 1), 2, "pruned")
    rig.json("cancel", held)
    rig.configure("[jobs]\nkeep_days = 1e-9")
    rig.json("reload")
    assert (rig.states(), list((rig.state / "jobs").iterdir()), precious.exists()) == ([], [], True)
    rig.stop()
    assert rig.start().submit("true") == held + 1
