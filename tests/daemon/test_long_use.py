"""What a year of use brings: crowds of jobs, deleted files, backups, wrong dates and stopped processes."""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import time
from contextlib import ExitStack, closing

import psutil
import pytest

from rigd.daemon.store import eventtable, steadyclock, store
from rigd.errors import BadInput
from rigd.model.events import Event, EventFilter
from support.dates import DatedRig
from support.harness import BIN, alive, assert_refused, cards_toml, eventually, until

TRUE = ("--launcher", "none", "--", "true")


def sweep(rig, count, **fields):
    return rig.submit("echo {n}", sweep={"n": list(map(str, range(count)))}, **fields)


def job_ids(rig):
    return [job["id"] for job in rig.client.call("GET", "jobs")["jobs"]]


def edit_database(rig, statement):
    with closing(sqlite3.connect(rig.state / "rigd.db")) as database, database:
        database.execute(statement)


def test_jobs_that_never_ran_push_out_none_that_did(start):
    rig = start(config="[jobs]\nkeep_ended = 5")
    rig.ended(real := rig.submit("echo precious"))
    sweep(rig, 40, hold=True)
    assert len(rig.json("cancel", "2-41")["jobs"]) == 40
    rig.json("reload")
    assert (job_ids(rig), rig.output(real)) == ([real, *range(37, 42)], "precious\n")
    assert [event["message"] for event in rig.events("job")][-1].startswith("jobs 2-41: cancelled")


@pytest.mark.parametrize("gpus", [(), ("0000:01:00.0",)], ids=["waiting", "started"])
def test_events_of_jobs_push_out_no_others(monkeypatch, gpus):
    monkeypatch.setattr(eventtable, "EVENTS_KEPT", 10)
    with closing(store.Store(None)) as kept:
        kept.run(eventtable.save, Event(0, "health", "precious", (), None, 0, 0))
        for job_id in range(300):
            kept.run(eventtable.save, Event(0, "job", "cancelled", gpus, job_id, 0, 0))
        events = kept.run(eventtable.find, 0, 1000, EventFilter())
    assert (events[0].message, len(events) < 100) == ("precious", True)


def test_what_is_stored_can_be_read_back_and_one_bad_row_hides_no_other(rig):
    rig.submit("echo {tag}", name="{tag}", sweep={"tag": ["", "b"]}, hold=True)
    with pytest.raises(BadInput, match="name is empty"):
        rig.submit("true", name="")
    ended = [rig.ended(rig.submit("true"))["id"] for _ in range(2)]
    following = rig.submit("true", after=[2])
    rig.stop()
    edit_database(rig, "UPDATE jobs SET job_order = json_set(job_order, '$.request.name', '') WHERE id = 1")
    edit_database(rig, "UPDATE jobs SET job_order = '{' WHERE id = 2")
    edit_database(rig, f"UPDATE jobs SET job = 'x' WHERE id = {ended[0]}")
    edit_database(rig, "UPDATE events SET event = '[]' WHERE id = 1")
    edit_database(rig, "UPDATE records SET record = '7' WHERE name = 'results'")
    assert rig.start().ended(following)["state"] == "cancelled"
    assert rig.states() == ["held", "lost", "lost", "succeeded", "cancelled"]
    assert "cannot read job 2, the record `results`" in rig.blamed("state")["message"]
    assert [rig.ctl(verb).returncode for verb in ("jobs", "events")] == [0, 0]
    assert rig.ended(rig.json("release", 1)["id"])["state"] == "succeeded"


@pytest.mark.parametrize("pattern", ["jobs", "lib", "lib/*/rigd/base"])
def test_folders_that_were_deleted_are_made_again(rig, pattern):
    sweep(rig, 5, hold=True)
    doomed = next(rig.state.glob(pattern))
    subprocess.run(["rm", "-rf", doomed])  # It complains if rigd has begun to make the folder again.
    rig.json("release", "1-5")
    assert rig.ctl("wait", "1-5").returncode == 0


@pytest.mark.parametrize("pattern", ["jobs", "jobs/*/*"])
@pytest.mark.parametrize("daemon", ["runs", "is away", "restarts later"])
def test_running_jobs_outlive_their_folders(rig, pattern, daemon):
    ending = rig.submit(f"echo before; {until('end')}; exit 7")
    lasting = rig.submit(f"echo before; {until('go')}; echo after; sleep 999")
    eventually(lambda: rig.output(ending) and rig.output(lasting))
    if daemon == "is away":
        rig.stop(kill=True)
    subprocess.run(f"rm -rf {pattern}", shell=True, cwd=rig.state)
    rig.write("end", "")
    if daemon == "restarts later":
        rig.stop(kill=True)
    if daemon != "runs":
        rig.start()
    assert rig.ended(ending)["exit_code"] == 7
    eventually((rig.state / f"jobs/{lasting}/control").exists)
    rig.write("go", "")
    eventually(lambda: rig.output(lasting).endswith("after\n"))
    assert "of output missing here, as its file was deleted" in rig.output(lasting)
    assert rig.json("cancel", lasting)["exit_code"] == 130


def test_a_job_that_ended_unseen_keeps_its_exit_code_when_its_folder_is_deleted(rig):
    job = rig.submit(f"{until('go')}; exit 7")
    (supervisor,) = rig.supervisors()
    rig.stop(kill=True)
    rig.write("go", "")
    eventually(lambda: not alive(supervisor.pid))
    shutil.rmtree(rig.state / "jobs")
    assert rig.start().ended(job)["exit_code"] == 7


@pytest.mark.parametrize(
    "before", ["os.chdir(folder)", "home = Home(", "launch = home.take(", "home.record("]
)
@pytest.mark.parametrize("daemon", ["runs", "is away"])
def test_a_job_whose_folder_is_deleted_as_it_starts_runs_once(rig, before, daemon):
    main = next(rig.state.glob("lib/*/rigd/runtime/supervisor/__main__.py"))
    pause = f"os.system('cd {rig.folder}; touch paused; {until('go')}'); "
    main.write_text(main.read_text().replace(before, pause + before))
    job = rig.submit("echo ran >> ledger; exit 7")
    eventually((rig.folder / "paused").exists)
    if daemon == "is away":
        rig.stop(kill=True)
    subprocess.run(["rm", "-rf", rig.state / "jobs"])
    rig.write("go", "")
    if daemon == "is away":
        rig.start()
    assert (rig.ended(job)["exit_code"], (rig.folder / "ledger").read_text()) == (7, "ran\n")


def test_a_stopped_supervisor_outlives_its_folder_and_a_killed_one_is_lost(rig):
    stopped, killed = rig.submit(f"{until('go')}; exit 7"), rig.submit("sleep 999")
    first, second = sorted(rig.supervisors(), key=lambda supervisor: supervisor.cmdline())
    rig.stop(kill=True)
    first.suspend()
    second.kill()
    shutil.rmtree(rig.state / "jobs")
    rig.write("go", "")
    assert (rig.start().ended(stopped)["exit_code"], rig.ended(killed)["state"]) == (7, "lost")


def test_a_shell_whose_folder_is_deleted_before_rigctl_comes_still_gets_its_input(rig):
    blocker = rig.submit(until("go"), gpus="all")
    command = [BIN / "rigctl", "shell"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=rig.env(SHELL="/bin/sh")) as shell:
        eventually(lambda: len(rig.states()) == 2)
        shell.send_signal(signal.SIGSTOP)
        try:
            rig.release("go", blocker)
            eventually((rig.state / "jobs/2/terminal").exists)
            subprocess.run(["rm", "-rf", rig.state / "jobs"])
        finally:
            shell.send_signal(signal.SIGCONT)
        shell.communicate(b"exit 42\n", timeout=60)
    assert shell.returncode == 42


def test_a_supervisor_needs_no_more_of_the_package_once_it_runs(rig):
    job = rig.submit(f"echo up; {until('go')}", gpus=2, launcher="ddp")
    eventually(lambda: rig.output(job))
    (supervisor,) = rig.supervisors()
    rig.stop(kill=True)
    shutil.rmtree(rig.state / "lib")
    woken = supervisor.num_ctx_switches().voluntary
    eventually(
        lambda: supervisor.num_ctx_switches().voluntary > woken + 15
    )  # Its loop turns ten times a second.
    rig.write("go", "")
    assert rig.start().ended(job)["state"] == "succeeded"


def test_a_fault_of_the_host_holds_the_queue_and_fails_no_job(rig):
    sweep(rig, 2, hold=True)
    (rig.state / "jobs").rmdir()
    (rig.state / "jobs").touch()
    rig.json("release", 1)
    eventually(lambda: "its start cannot be recorded" in rig.job(1)["reason"])
    supervisor = next(rig.state.glob("lib/*/rigd/runtime/supervisor/__main__.py"))
    sound = supervisor.read_text()
    supervisor.write_text("raise SystemExit('no supervisor today')")
    (rig.state / "jobs").unlink()
    eventually(lambda: "could not start: no supervisor today" in (rig.job(1)["reason"] or ""))
    supervisor.write_text(sound)
    rig.json("release", 2)
    assert (rig.ctl("wait", "1-2").returncode, rig.job(1)["attempt"]) == (0, 1)


@pytest.mark.parametrize("pattern", ["rigd.db", "rigd.db-wal", "*.*"])
def test_a_database_that_is_deleted_meanwhile_is_written_again(rig, pattern):
    rig.submit("true", hold=True)
    rig.json("power", "set", 200)
    for file in rig.state.glob(pattern):
        file.unlink()
    rig.submit("true", hold=True)
    eventually(lambda: "written again" in str(rig.events("recovered")))
    rig.submit("true", hold=True)
    rig.stop(kill=True)
    rig.hardware.power_cycle()
    assert (rig.start().states(), rig.true_limits_w()) == (["held"] * 3, [200] * 4)
    assert (rig.state / "rigd.db").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("how", ["backup", "vacuum", "copy"])
def test_a_backup_is_restored_whole_after_a_crash(rig, how):
    database, backup = rig.state / "rigd.db", rig.folder / "backup.db"
    sweep(rig, 3, hold=True)
    with closing(sqlite3.connect(database)) as source, closing(sqlite3.connect(backup)) as target:
        if how == "backup":
            source.backup(target)
        elif how == "vacuum":
            source.execute("VACUUM INTO ?", (str(backup),))
    rig.stop()
    if how == "copy":
        shutil.copy(database, backup)
    sweep(rig.start(), 200, hold=True, env={"FILLER": "x" * 5000})
    rig.stop(kill=True)
    assert len(rig.start().states()) == 203  # A log that does belong to the file is played into it.
    rig.json("cancel", "1-100")
    rig.stop(kill=True)
    shutil.copy(backup, database)
    assert (rig.start().states(), rig.findings(), rig.submit("true")) == (["held"] * 3, [], 204)


def test_a_retry_keeps_the_order_of_jobs_that_follow_each_other(rig):
    first = rig.submit(f"[ $RIGD_ATTEMPT = 1 ] || {until('go')}")
    second = rig.ended(rig.submit("true", after=[first]))["id"]
    again = rig.json("retry", f"{first}-{second}")["jobs"][1]
    assert (again["state"], again["after"], again["reason"]) == (
        "queued",
        [first],
        "waiting for job 1 to succeed",
    )
    rig.release("go", second)


def test_the_jobs_to_follow_are_the_same_after_a_restart(rig):
    sweep(rig, 9, hold=True)
    job = rig.submit("true", after=[1, 2, 3, 5, 7, 8])
    rig.stop(kill=True)
    rig.start()
    assert rig.job(job)["after"] == [1, 2, 3, 5, 7, 8]
    rig.ctl("cancel", 4, 6, 9)
    rig.ctl("release", "1-3", 5, "7-8")
    assert rig.ctl("wait", job).returncode == 0


def test_a_long_chain_is_cancelled_with_its_first_job(rig):
    last = first = rig.submit("true", hold=True)
    for _ in range(150):
        last = rig.submit("true", after=[last])
    result = rig.ctl("cancel", first, 999)
    assert (result.returncode, "there is no job 999" in result.stderr) == (2, True)
    assert rig.ended(last)["reason"] == f"job {last - 1}, which it was to follow, did not succeed"
    assert len(rig.events("job")) == 2


def test_a_cancel_of_more_jobs_than_one_transaction_takes_starts_none_of_them(rig):
    rig.submit("sleep 999", gpus="all")
    for _ in range(6):
        sweep(rig, 1000)
    answer = rig.client.call("POST", "jobs/cancel", {"ids": list(range(1, 6003))})
    assert [each["id"] for each in answer["refused"]] == [6002]
    assert {(job["state"], job["started_unix_s"]) for job in answer["jobs"][1:]} == {("cancelled", None)}
    assert len(answer["jobs"]) == 6001


def test_the_shells_own_braces_are_left_alone(rig):
    command = "lr=shell accum=a world_size=w; echo {lr} ${lr} ${accum} ${world_size} {world_size}"
    assert (
        rig.ctl("run", "--sweep", "lr=1", "--launcher", "none", "--", "sh", "-c", command).stdout
        == "1 shell a w 1\n"
    )
    assert_refused(
        rig.ctl("run", "--sweep", "lr=1", "--", "sh", "-c", "echo ${lr}"), 2, "variable of the shell"
    )


def test_jobs_shows_the_latest_endings(rig):
    long = rig.submit(f"{until('go')}; exit 3", name="the-long-one")
    sweep(rig, 25, hold=True)
    rig.json("cancel", "2-26")
    rig.write("go", "")
    rig.ended(long)
    assert "the-long-one" in rig.ctl("jobs").stdout


def test_ctrl_c_ends_a_submission_to_a_frozen_daemon_and_no_job_runs(rig):
    os.kill(rig.process.pid, signal.SIGSTOP)
    try:
        with rig.spawn("run", "--launcher", "none", "--", "touch", "ran") as submitting:
            process = psutil.Process(submitting.pid)
            eventually(lambda: process.net_connections("unix") and process.status() == psutil.STATUS_SLEEPING)
            submitting.send_signal(signal.SIGINT)
            said = submitting.communicate(timeout=20)[0]
    finally:
        os.kill(rig.process.pid, signal.SIGCONT)
    assert (submitting.returncode, "the daemon does not answer" in said) == (130, True)
    assert (rig.ended(rig.submit("true"))["id"], (rig.folder / "ran").exists()) == (1, False)
    taken = rig.submit("true", hold=True, token="once")
    assert rig.client.call("POST", "jobs/withdraw", {"token": "once"})["jobs"][0]["id"] == taken
    assert rig.job(taken)["state"] == "cancelled"


def test_a_stopped_supervisor_holds_up_neither_a_time_limit_nor_a_cancel(rig):
    script = "trap 'echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    limited, cancelled = rig.submit(script, time_limit_s=2), rig.submit(script)
    eventually(lambda: rig.output(limited) and rig.output(cancelled))
    for supervisor in rig.supervisors():
        supervisor.suspend()
    assert (rig.json("cancel", cancelled)["exit_code"], rig.ended(limited)["exit_code"]) == (130, 124)
    assert rig.output(cancelled).endswith("saved\n")


@pytest.mark.slow
def test_a_supervisor_that_hangs_is_killed_with_its_job(start):
    rig = start(config="[jobs]\ncancel_grace_s = 0")
    supervisor = next(rig.state.glob("lib/*/rigd/runtime/supervisor/job.py"))
    supervisor.write_text(supervisor.read_text() + "\nSupervisor._decide = lambda *_: time.sleep(999)\n")
    job = rig.submit("sleep 999", time_limit_s=0.1)
    ended = eventually(lambda: (now := rig.job(job))["exit_code"] and now, 90)
    assert (ended["state"], ended["exit_code"], rig.column("state")) == ("timed_out", 124, ["idle"] * 4)


def test_waiting_never_locks_out_control(rig):
    job = rig.submit("sleep 999")
    with ExitStack() as stack:
        for _ in range(520):
            waiter = stack.enter_context(socket.socket(socket.AF_UNIX))
            waiter.connect(str(rig.socket))
            waiter.sendall(f"GET /v1/jobs/{job}/wait HTTP/1.0\r\n\r\n".encode())
        assert b" 429 " in waiter.recv(100)
        assert rig.ctl("power", "set", 200).returncode == 0
        assert rig.ctl("run", "--launcher", "none", "--", "echo", "through").stdout == "through\n"
        assert rig.json("cancel", job)["state"] == "cancelled"


def test_setting_the_date_changes_no_duration_and_deletes_nothing(folder):
    rig = DatedRig(folder, cards_toml(1), "[jobs]\nkeep_days = 1")
    rig.move_date(0)
    rig.start()
    try:
        job = rig.submit(until("go"))
        rig.move_date(-3600)
        time.sleep(3)
        rig.release("go", job)
        ended = rig.job(job)
        assert 3 <= ended["run_s"] < 30 and ended["energy_j"] == pytest.approx(25 * ended["run_s"], rel=0.3)
        rig.move_date(5 * 365 * 86400)
        rig.json("reload")
        rig.stop()
        rig.start()
        assert job_ids(rig) == [job]
        assert rig.job(rig.submit("true"))["submitted_unix_s"] > time.time() + 86400
    finally:
        rig.stop()


def test_a_wrong_date_at_a_boot_ages_jobs_by_half_a_day_at_most():
    def later_s(date_moved_s):
        mark = steadyclock.ClockMark("earlier boot", 0, time.time() - date_moved_s, 1000)
        return round(steadyclock.SteadyClock("this boot", mark, 0).now_s() - 1000)

    assert [later_s(each) for each in (600, -(10**8), 10**8)] == [600, 0, 12 * 3600]
