"""Services, and a queue that stays alive beside jobs without an end."""

import os

import psutil
import pytest
from msgspec.structs import replace

from rigd.model.jobs import Caller, Order, Request, Want
from rigd.policy.jobs import kinds, records
from support.harness import alive, assert_refused, cards_toml, eventually, until

pytestmark = pytest.mark.virtual

SERVE = "echo start >> starts; exec sleep 999"


def service(rig, script=SERVE, gpus=1, **fields):
    return rig.submit(script, gpus, kind="service", **fields)


def running(rig, job_id, attempt=1):
    def is_there():
        job = rig.job(job_id)
        return (job["state"], job["attempt"]) == ("running", attempt) and job

    return eventually(is_there)


def starts(rig):
    return len((rig.folder / "starts").read_text().split()) if (rig.folder / "starts").exists() else 0


@pytest.mark.real
def test_a_service_starts_once_keeps_its_cards_through_growing_pauses_and_ends_only_by_cancel(rig):
    script = "echo start >> starts; echo why $RIGD_ATTEMPT; exit $((RIGD_ATTEMPT - 1))"
    job = rig.json("run", "-d", "--service", "--gpus", "all", "--", "sh", "-c", script)["id"]
    other = rig.submit("true")
    eventually(lambda: "waiting 4" in (rig.job(job)["reason"] or ""))
    first, second, third = rig.job(job)["earlier"]
    assert (
        second["started_unix_s"] - first["ended_unix_s"]
        >= 1
        <= third["started_unix_s"] - second["ended_unix_s"] - 1
    )
    assert (starts(rig), rig.ctl("logs", job).stdout, rig.job(other)["state"]) == (3, "why 3\n", "queued")
    assert_refused(rig.ctl("run", "--after", job, "--", "true"), 2, "is a service")
    assert rig.json("cancel", job)["state"] == "cancelled"
    assert (rig.ended(other)["state"], starts(rig)) == ("succeeded", 3)


def test_a_service_that_fails_for_ever_keeps_a_bounded_record():
    order = Order(Caller(0, 0, "root"), Request(command=("x",), kind="service"), Want(1))
    job, pauses_s = records.new(1, order, 0), []
    for run_s in (*[1] * 5000, 3600):
        ended = replace(job, started_unix_s=1, run_s=run_s)
        job, order = kinds.restarted(ended, order, was_cut_short=False)
        pauses_s.append(kinds.pause_s(job))
    assert (pauses_s[:4], pauses_s[-2:]) == ([1, 2, 4, 8], [300, 1])
    assert [each.attempt for each in job.earlier] == list(range(4992, 5002))


def go_down(rig, orderly):
    rig.stop(kill=not orderly)
    for process in psutil.process_iter(["cmdline"]):
        if any(word.startswith(f"{rig.state}/jobs/") for word in process.info["cmdline"] or ()):
            (process.terminate if orderly else process.kill)()
            eventually(lambda: not process.is_running() or process.status() == "zombie")  # noqa: B023
    rig.hardware.power_cycle()
    rig.start()


@pytest.mark.real
def test_a_service_comes_back_after_a_reboot_unless_it_keeps_taking_the_machine_down(rig):
    job = service(rig)
    for attempt, orderly in enumerate((True, False, False), 1):
        eventually(lambda: starts(rig) == attempt)  # noqa: B023
        go_down(rig, orderly)
    assert (rig.job(job)["state"], starts(rig)) == ("held", 3)
    assert rig.ctl("retry", job).returncode == 0
    running(rig, job, 4)


def test_all_and_free_leave_a_services_card_out_and_a_job_that_needs_it_holds_nobody_up(rig):
    job = service(rig, gpus="3,")
    done = rig.ctl("run", "--gpus", "all", "--launcher", "none", "--", "true")
    assert (
        done.returncode == 0 and "cards 0-2" in done.stderr and "is held by job 1, a service" in done.stderr
    )
    assert len(rig.json("plan", "--gpus", "all")["gpus"]) == 3
    big, small = rig.submit("true", 4), rig.submit(until("go"), "0,")
    free = rig.submit("true", "free")
    assert rig.ended(free)["gpu_indices"] == [1, 2]
    assert all(
        part in rig.job(big)["reason"] for part in ("job 1, a service", "rigctl cancel 1", "--gpus free")
    )
    rig.release("go", small)
    assert 'kind="service"' in b"".join(rig.client.stream("metrics")).decode()
    rig.ctl("cancel", job)
    assert rig.ended(big)["state"] == "succeeded"


def test_a_plain_job_that_shows_no_end_keeps_no_small_job_off_idle_cards_and_starves_nobody(start):
    rig = start(config="[jobs]\nbackfill_s = 1")
    server, big = rig.submit(until("server")), rig.submit("true", "all")
    small = running(rig, rig.submit(until("small")))["id"]
    assert "job 1, which has no end in sight" in rig.job(big)["reason"]
    rig.release("server", server)
    eventually(lambda: rig.job(small)["run_s"] > 2)
    later = rig.submit("true")
    assert "behind jobs 2-3" in rig.job(later)["reason"]
    rig.release("small", small)
    assert rig.ended(big)["ended_unix_s"] < rig.ended(later)["started_unix_s"]


@pytest.mark.real
def test_preemptible_services_step_aside_only_when_needed_and_return(rig):
    slow_to_stop = "trap 'sleep 2; exit' TERM; echo start >> starts; sleep 999 & wait"
    quick, slow = (
        service(rig, gpus="2,", preemptible=True),
        service(rig, slow_to_stop, "3,", preemptible=True),
    )
    eventually(lambda: starts(rig) == 2)
    assert rig.ended(rig.submit("true", 2))["gpu_indices"] == [0, 1]
    night = [rig.submit(until("dawn"), "all"), rig.submit("true", "all")]
    assert len(running(rig, night[0])["gpus"]) == 4
    assert rig.job(quick)["earlier"][0]["reason"] == f"it stepped aside for job {night[0]}"
    rig.write("dawn", "")
    running(rig, quick, 2), running(rig, slow, 2)
    assert rig.job(night[1])["state"] == "succeeded"
    eventually(lambda: starts(rig) == 4)
    rig.ended(rig.submit("true", 3))
    assert sorted(rig.job(each)["attempt"] for each in (quick, slow)) == [2, 3]


@pytest.mark.slow
def test_an_idle_service_lends_its_watts_and_gets_them_back(start):
    circuit = '[power]\nlimit = 450\n[[circuit]]\nname = "a"\nvolts = 100\namps = 8\n'
    rig = start(cards_toml(2), circuit)
    service(rig, gpus="0,"), rig.submit("sleep 999", "1,")
    eventually(lambda: len(set(rig.true_limits_w())) == 1 and rig.column("state") == ["busy"] * 2)
    even_w = rig.true_limits_w()[0]
    eventually(lambda: rig.true_limits_w()[0] < even_w < rig.true_limits_w()[1])
    assert sum(rig.true_limits_w()) <= 2 * even_w + 2
    rig.occupy(0, os.getpid())
    eventually(lambda: rig.true_limits_w() == [even_w] * 2)


@pytest.mark.real
def test_old_copies_of_the_package_go_while_a_service_runs(rig):
    job = running(rig, service(rig))
    rig.stop()
    (rig.state / "lib" / "0123456789abcdef").mkdir()
    rig.start()
    assert [path.name for path in (rig.state / "lib").iterdir()] == [job["package"]]


def test_a_service_on_every_card_steps_aside_for_free(rig):
    job = running(rig, service(rig, gpus="all", preemptible=True))["id"]
    assert len(rig.ended(rig.submit("true", "free"))["gpus"]) == 4
    running(rig, job, 2)


@pytest.mark.real
def test_a_service_on_any_card_leaves_a_named_card_to_its_service_after_a_reboot(start):
    rig = start(cards_toml(2))
    blocker, anywhere = rig.hold("go", "0,"), service(rig)
    rig.release("go", blocker)
    named = service(rig, gpus="0,")
    eventually(lambda: starts(rig) == 2)
    go_down(rig, orderly=True)
    assert [running(rig, job, 2)["gpu_indices"] for job in (anywhere, named)] == [[1], [0]]


@pytest.mark.real
def test_a_service_whose_folder_is_gone_says_so(rig):
    job = service(rig, cwd=str(rig.folder / "gone"))
    eventually(lambda: "No such file or directory" in (rig.job(job)["reason"] or ""))
    assert "gone" in rig.job(job)["earlier"][0]["reason"] and "gone" in rig.ctl("show", job).stdout
    assert "its folder cannot be entered" in next(e for e in rig.events("job") if e["is_failure"])["message"]


def test_a_service_outlasts_a_later_failure_of_the_job_that_it_followed(rig):
    first = rig.submit("mkdir once")
    job = service(rig, f"{until('crash')}; rm crash", after=[first])
    running(rig, job)
    rig.ctl("retry", first)
    assert rig.ended(first)["state"] == "failed"
    rig.write("crash", "")
    running(rig, job, 2)


@pytest.mark.real
def test_a_service_does_not_step_aside_for_a_job_that_a_full_disk_keeps_from_starting(start):
    rig = start(cards_toml(2))
    blocker, job = rig.hold("go", "0,"), service(rig, preemptible=True)
    big = rig.submit("true", 2)
    eventually(lambda: starts(rig) == 1)
    with rig.fill_disk():
        rig.release("go", blocker)
        eventually(lambda: "cannot be recorded" in rig.job(big)["reason"])
        rig.await_passes(4)
        assert (rig.job(job)["state"], rig.job(job)["stepping_aside_for"]) == ("running", None)
    assert rig.ended(big)["state"] == "succeeded"


@pytest.mark.real
def test_the_machine_is_kept_awake_while_a_job_runs(folder, monkeypatch, start):
    (folder / "systemd-inhibit").write_text(f'#!/bin/sh\necho $$ "$@" > {folder}/asked\nexec cat\n')
    (folder / "systemd-inhibit").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    rig, asked = start(), folder / "asked"
    assert not asked.exists()
    job = rig.hold("go")
    pid, *words = eventually(lambda: asked.exists() and asked.read_text()).split()
    assert "--what=sleep" in words and alive(int(pid))
    rig.release("go", job)
    eventually(lambda: not alive(int(pid)))
