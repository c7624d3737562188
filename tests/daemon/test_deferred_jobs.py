"""Jobs that need no card, jobs with a start time, and when waiting jobs are expected to start."""

import argparse
import time
from datetime import datetime

import pytest

from rigd.cli import moments
from support.harness import assert_refused, eventually

pytestmark = pytest.mark.virtual


@pytest.mark.real
def test_a_step_without_a_card_runs_beside_a_full_rig(rig):
    training = rig.hold("end", "all")
    script = rig.write(
        "upload.py", "import os; print([os.environ.get(n) for n in ('CUDA_VISIBLE_DEVICES', 'RANK')])"
    )
    done = rig.ctl("run", script, "--gpus", "None", env={"RIGD_FAST": "1", "RIGD_ACCUM": "4"})
    assert (done.returncode, done.stdout, done.stderr) == (
        0,
        "['', None]\n",
        "rigctl: job 2 started without a card\n",
    )
    assert rig.ctl("run", script, "--gpus", "none", "--launcher", "ddp").stdout == "['', '0']\n"
    assert rig.ctl("shell", "--gpus", "none", input="exit 7").returncode == 7
    assert rig.json("retry", 2)["gpus"] == [] and rig.ended(2)["state"] == "succeeded"
    rig.release("end", training)


def test_only_so_many_run_at_once_and_they_hold_up_no_job_with_cards(start):
    rig = start(config="[jobs]\nmax_without_gpus = 2\nmemory_gib = 8")
    jobs = [rig.hold(f"end{number}", "none", "--mem", "3G") for number in range(3)]
    assert rig.ended(rig.submit("true", "all"))["state"] == "succeeded"
    assert rig.states()[:3] == ["running", "running", "queued"] and "max_without_gpus" in rig.job(3)["reason"]
    large = rig.hold("end3", "none", "--mem", "6G")
    rig.stop(kill=True)
    rig.start().release("end0", jobs[0])
    rig.release("end1", jobs[1])
    eventually(lambda: "host memory, behind job 3" in rig.job(large)["reason"])
    rig.release("end2", jobs[2])
    rig.release("end3", large)


def test_one_that_a_power_cut_has_held_runs_again_as_a_new_attempt(rig):
    job, waiting = rig.hold("end", "none"), rig.shell("true", "none", "--after", 1)
    rig.cut_power()
    assert rig.start().job(job)["state"] == "held"
    assert rig.json("release", job)["attempt"] == 2
    rig.release("end", job)
    assert rig.ended(waiting)["state"] == "succeeded"


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (("run", "--gpus", 0), "--gpus none"),
        (("run", "--gpus", "none", "--share", "2G"), "--share needs a card"),
        (("run", "--gpus", "none", "--power", 200), "--power needs a card"),
        (("plan", "--gpus", "none"), "no cards to plan for"),
        (("run", "--at", "25:00"), "like 22:00"),
        (("run", "--at", "2001-01-01 10:00"), "in the future"),
        (("run", "--service", "--on-stall", "fail"), "not for a service"),
    ],
)
def test_what_cannot_be_is_refused(rig, words, told):
    assert_refused(rig.ctl(*words, "--", "true"), 2, told)


def test_a_job_starts_at_its_time_across_a_reboot_and_holds_nobody_up(rig):
    at_unix_s = time.time() // 60 * 60 + 300
    at = time.strftime("%H:%M", time.localtime(at_unix_s))
    job, early = (rig.shell("true", "all", "--at", at) for _ in range(2))
    assert at in rig.job(job)["reason"] and rig.ended(rig.submit("true", "all"))["state"] == "succeeded"
    rig.json("release", early, "--now")
    assert rig.ended(early)["started_unix_s"] < at_unix_s
    assert rig.reboot().job(job)["expected_start_unix_s"] == at_unix_s
    assert 0 <= rig.ended(job)["started_unix_s"] - at_unix_s < 2


def test_waiting_jobs_get_a_start_as_far_as_the_jobs_ahead_have_an_end(rig):
    now = time.time()
    for gpus, limit in ((2, "1h"), (2, "3h"), (2, "1h")):
        rig.hold("end", gpus, "--time-limit", limit)
    follower, whole, last = rig.shell("true", "none", "--after", 3), rig.hold("end", "all"), rig.hold("end")
    time.sleep(2)
    starts = [rig.job(each)["expected_start_unix_s"] for each in (3, follower, whole, last)]
    assert [start and round((start - now) / 3600, 2) for start in starts] == [1, 2, 3, None]
    assert rig.json("hold", whole)["expected_start_unix_s"] is None


@pytest.mark.parametrize(
    ("now", "typed", "moment"),
    [
        ("2027-01-04T13:00+01:00", "22:00", "2027-01-04T22:00+01:00"),
        ("2027-01-04T23:00+01:00", " 10 PM ", "2027-01-05T22:00+01:00"),
        ("2027-01-04T22:00:20+01:00", "22:00", "2027-01-04T22:00+01:00"),
        ("2027-01-04T13:00+01:00", "13:00:30", "2027-01-04T13:00:30+01:00"),
        ("2027-01-04T13:00+01:00", "midnight", "2027-01-05T00:00+01:00"),
        ("2027-01-04T13:00+01:00", "24:00", "2027-01-05T00:00+01:00"),
        ("2027-01-04T13:00+01:00", "tomorrow at 14.30", "2027-01-05T14:30+01:00"),
        ("2027-01-04T13:00+01:00", "Mon 8am", "2027-01-11T08:00+01:00"),
        ("2027-01-04T13:00+01:00", "2027-07-01T06:00", "2027-07-01T06:00+02:00"),
        ("2027-01-04T13:00+01:00", "2027-01-05T06:00Z", "2027-01-05T07:00+01:00"),
        ("2027-03-27T23:00+01:00", "22:00", "2027-03-28T22:00+02:00"),
        ("2027-03-27T23:00+01:00", "02:30", "2027-03-28T03:30+02:00"),
        ("2027-10-30T23:00+02:00", "02:30", "2027-10-31T02:30+02:00"),
        ("2027-10-31T02:45+02:00", "02:30", "2027-10-31T02:30+01:00"),
        ("2027-01-04T13:00+01:00", "today 9:00", None),
        ("2027-01-04T13:00+01:00", "2027-02-30 9:00", None),
        ("2027-01-04T13:00+01:00", "2h", None),
        ("2027-01-04T13:00+01:00", "", None),
    ],
)
def test_a_time_is_the_next_one_on_the_local_clock(monkeypatch, request, now, typed, moment):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    request.addfinalizer(lambda: (monkeypatch.undo(), time.tzset()))
    now_unix_s = datetime.fromisoformat(now).timestamp()
    if moment:
        assert moments.start_unix_s(typed, now_unix_s) == datetime.fromisoformat(moment).timestamp()
    else:
        with pytest.raises(argparse.ArgumentTypeError):
            moments.start_unix_s(typed, now_unix_s)
