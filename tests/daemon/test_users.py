"""A root daemon and its users. These need root, and a Python that other users can run."""

import grp
import json
import os
import subprocess
import sys
import sysconfig

import pytest

from support.harness import ROOT, assert_refused, eventually, run, until
from support.terminal import Terminal

ALICE, BOB = 61001, 61002
ADMINS = grp.getgrall()[-1]  # any group will do, and a test should not create one


def rigctl_for_others():
    for python in (sys.executable, "/usr/bin/python3"):
        command = [python, "-m", "rigd.cli"]
        try:
            if run(*command, "--help", user=ALICE, group=ALICE, extra_groups=[], cwd=ROOT).returncode == 0:
                return command
        except (OSError, subprocess.SubprocessError):
            continue
    return None


RIGCTL = os.geteuid() == 0 and rigctl_for_others()
pytestmark = pytest.mark.skipif(not RIGCTL, reason="needs root, and a Python that others can run")


@pytest.fixture
def shared_rig(start, folder):
    rig = start(config=f'[access]\nadmin_group = "{ADMINS.gr_name}"')
    for path in (folder, rig.folder):
        path.chmod(0o755)
    rig.socket.chmod(0o666)  # in place of the group rigd
    return rig


def as_user(rig, uid, *words, groups=(), **env):
    env = rig.env(PYTHONPATH=f"{ROOT}:{sysconfig.get_path('purelib')}", **env)
    return run(*RIGCTL, *words, env=env, cwd=rig.folder, user=uid, group=uid, extra_groups=groups)


def test_the_socket_is_closed_to_strangers(rig, folder):
    for path in (folder, rig.folder):
        path.chmod(0o755)
    assert_refused(as_user(rig, ALICE, "status"), 1, "group rigd")


def test_a_job_runs_as_its_user_and_is_theirs_alone(shared_rig):
    rig = shared_rig
    failure = "echo 'Traceback (most recent call last):'; echo KeyError: hush; exit 1"
    script = f"id -u; id -G; {until('go')}; {failure}"
    as_user(
        rig, ALICE, "run", "-d", "--launcher", "none", "--", "sh", "-c", script, groups=[61009], KEY="hush"
    )
    eventually(lambda: as_user(rig, ALICE, "logs", 1).stdout == f"{ALICE}\n{ALICE} 61009\n")
    for words in (("logs", 1), ("cancel", 1), ("hold", 1), ("release", 1), ("retry", 1), ("priority", 1, 5)):
        assert_refused(as_user(rig, BOB, *words), 1, f"belongs to {ALICE}")
    for words in (
        ("power", "set", 200),
        ("reload",),
        ("gpu", "drain", 0),
        ("gpu", "identify", 0),
        ("sim", "lost", 0),
    ):
        assert_refused(as_user(rig, BOB, *words), 1, "sudo")
    while_running = as_user(rig, BOB, "status", "--json").stdout
    rig.write("go", "")
    assert "KeyError: hush" in as_user(rig, ALICE, "wait", 1).stdout
    views = [
        as_user(rig, BOB, *words, "--json").stdout
        for words in (["show", 1], ["wait", 1], ["jobs"], ["events"], ["report"])
    ]
    assert [
        view for view in (*views, while_running, rig.log) if "hush" in view or str(ALICE) not in view
    ] == []
    assert "exited with code 1" in as_user(rig, BOB, "show", 1).stdout
    for secret in ("rigd.db", "rigd.db-wal", "jobs/1/launch.json", "jobs/1/job.log"):
        assert "denied" in run("cat", rig.state / secret, user=BOB, group=BOB, extra_groups=[]).stderr
    assert rig.true_limits_w() == [350] * 4


def test_a_command_line_is_shown_only_to_its_user_and_to_root(shared_rig):
    rig = shared_rig
    with subprocess.Popen(["sleep", "170.4242"], user=ALICE, group=ALICE) as process:
        try:
            rig.occupy(0, process.pid)
            eventually(lambda: "sleep 170.4242" in rig.ctl("ps").stdout)
            assert "sleep 170.4242" in as_user(rig, ALICE, "ps").stdout
            for groups in ([], [ADMINS.gr_gid]):
                shown, record = (
                    as_user(rig, BOB, "ps", *more, groups=groups).stdout for more in ([], ["--json"])
                )
                assert ("[sleep]" in shown, str(ALICE) in shown, "170.4242" in shown + record) == (
                    True,
                    True,
                    False,
                )
        finally:
            process.kill()


def test_the_dashboard_signals_only_what_its_user_could_kill(shared_rig):
    rig = shared_rig
    env = rig.env(PYTHONPATH=f"{ROOT}:{ROOT / 'tui'}:{sysconfig.get_path('purelib')}")
    with subprocess.Popen(["sleep", "170"], user=ALICE, group=ALICE) as process:
        try:
            rig.occupy(0, process.pid)
            for uid, row, outcome in ((BOB, "[sleep]", "Ask them"), (ALICE, "sleep 170", "Sent SIGKILL")):
                assert process.poll() is None
                become = ["setpriv", "--reuid", uid, "--regid", uid, "--clear-groups"]
                with Terminal([*become, *RIGCTL, "top"], env) as terminal:
                    for keys, words in (("", "STATE"), ("7", row), ("X", "Send SIGKILL"), ("y", outcome)):
                        terminal.type(keys)
                        terminal.wait_for(words)
            assert process.wait(5) == -9
        finally:
            process.kill()


def test_a_members_check_leaves_a_drained_card_alone(shared_rig):
    shared_rig.json("gpu", "drain", "all")
    assert "only root and admins may probe it" in as_user(shared_rig, ALICE, "health", "--load").stderr
    assert shared_rig.client.call("GET", "bench")["links"] == []


def test_an_admin_tends_the_rig_and_others_jobs_but_reads_no_log(shared_rig):
    rig = shared_rig
    as_user(rig, ALICE, "run", "-d", "--launcher", "none", "--", "sh", "-c", "id -u; sleep 100")

    def as_admin(*words):
        return as_user(rig, BOB, *words, groups=[ADMINS.gr_gid])

    for words in (("power", "set", 200), ("gpu", "drain", 3), ("reload",), ("cancel", 1)):
        assert as_admin(*words).returncode == 0
    assert json.loads(as_admin("retry", 1, "--json").stdout)["command"] is None
    assert eventually(lambda: rig.output(1)) == f"{ALICE}\n"
    assert_refused(as_admin("retry", 1, "--", "x"), 1, "may add arguments")
    assert_refused(as_admin("logs", 1), 1, f"belongs to {ALICE}")
    assert_refused(as_user(rig, ALICE, "bench", "--gpus", 3), 1, "only root")


def test_root_does_not_follow_a_link_in_a_jobs_folder(shared_rig):
    rig = shared_rig
    secret = rig.write("secret", "root's own")
    secret.chmod(0o600)
    log = rig.state / "jobs/1/job.log"
    assert as_user(rig, ALICE, "run", "--launcher", "none", "--", "ln", "-sf", secret, log).returncode == 0
    assert log.is_symlink()
    assert as_user(rig, ALICE, "logs", 1).stdout == ""


@pytest.mark.skipif(RIGCTL and RIGCTL[0] != sys.executable, reason="needs a torch that others can import")
def test_a_probe_runs_as_nobody(shared_rig):
    result = as_user(shared_rig, ALICE, "bench", "--gpus", "0-1")
    assert result.returncode == 0, result.stderr
    assert "All-reduce on cards 0-1" in result.stdout
    assert "run as root" not in shared_rig.ctl("health").stdout


def submit_as(rig, uid, script, *options):
    done = as_user(rig, uid, "run", "-d", "--json", "--launcher", "none", *options, "--", "sh", "-c", script)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_member_overtakes_nobody_and_one_sweep_starves_nobody(shared_rig):
    rig = shared_rig
    blocker = rig.hold("go", "all")
    sweep = submit_as(rig, ALICE, "true {n}", "--gpus", "all", "--priority", 1000, "--sweep", "n=1,2,3,4,5")
    single, owners = submit_as(rig, BOB, "true", "--gpus", "all"), rig.submit("true", "all", priority=1)
    assert sweep["priority"] == 0 and "max_priority" in sweep["notes"][0]
    for words in (("priority", 2, 1), ("release", 2, "--now")):
        assert_refused(as_user(rig, ALICE, *words), 1, "only an admin")
    rig.release("go", blocker)
    started = sorted(range(2, 9), key=lambda job: rig.ended(job)["started_unix_s"])
    assert started == [owners, 2, single["id"], 3, 4, 5, 6]


def test_a_members_cards_and_kwh_are_limited_with_a_reason_and_hold_nobody_up(shared_rig):
    rig = shared_rig
    rig.configure("[access]\nmax_cards = 2")
    rig.ctl("reload")
    assert_refused(as_user(rig, ALICE, "run", "--gpus", 3, "--", "true"), 2, "max_cards")
    first, second = submit_as(rig, ALICE, until("go"), "--gpus", "all"), submit_as(rig, ALICE, "true")
    assert len(first["gpus"]) == 2 and "has 2 cards in use" in second["reason"]
    assert rig.ended(submit_as(rig, BOB, "true", "--gpus", 2)["id"])["state"] == "succeeded"
    rig.configure("[access]\nmax_monthly_kwh = 0.000001")
    eventually(lambda: (rig.job(first["id"])["energy_j"] or 0) > 4)
    rig.ctl("reload")
    rig.release("go", first["id"])
    assert "waiting for the next month" in rig.job(second["id"])["reason"]
    assert (
        rig.ended(rig.submit("sleep 1", "all"))["state"]
        == rig.ended(rig.submit("true"))["state"]
        == "succeeded"
    )


def test_a_members_retry_passes_the_checks_of_a_submission(shared_rig):
    rig = shared_rig
    service = submit_as(rig, ALICE, "sleep 999", "--service")["id"]
    raised, wide = (submit_as(rig, ALICE, "true", "--gpus", gpus, "--hold")["id"] for gpus in (1, 3))
    rig.json("priority", raised, 500)
    rig.json("cancel", service, raised, wide)
    rig.configure('[access]\nmax_cards = 2\n[[schedule]]\nfrom = "0:00"\nto = "24:00"\nstart_jobs = false')
    rig.ctl("reload")
    assert as_user(rig, ALICE, "retry", service, raised).returncode == 0
    assert ("by the schedule" in rig.job(service)["reason"], rig.job(raised)["priority"]) == (True, 0)
    assert_refused(as_user(rig, ALICE, "retry", wide), 2, "max_cards")


def test_all_takes_as_many_cards_as_a_member_may_have(shared_rig):
    def cards_for_all():
        return len(rig.ended(submit_as(rig, ALICE, "true", "--gpus", "all")["id"])["gpus"])

    rig = shared_rig
    rig.configure("[access]\nmax_cards = 2")
    rig.ctl("reload")
    owners = rig.submit("sleep 999", 3, kind="service")
    assert cards_for_all() == 1
    rig.ctl("cancel", owners), rig.ctl("gpu", "drain", "2-3")
    held = submit_as(rig, ALICE, "true", "--gpus", "all", "--hold")["id"]
    rig.ctl("gpu", "undrain", "2-3"), rig.ctl("release", held)
    assert len(rig.ended(held)["gpus"]) == 2
    submit_as(rig, ALICE, "sleep 999", "--service", "--preemptible", "--gpus", 2)
    assert cards_for_all() == 2


def test_the_values_of_a_sweep_and_a_services_error_are_private(shared_rig):
    rig = shared_rig
    sweep = submit_as(rig, ALICE, "sleep 1.5; exit 1 # {key}", "--sweep", "key=hush1,hush2")
    waiting = submit_as(rig, ALICE, "true {key}", "--name", "a-{key}", "--after", 1, "--sweep", "key=hush3")
    assert (sweep["name"], waiting["name"]) == ("sh key=hush1", "a-hush3")
    assert "hush3" in as_user(rig, ALICE, "jobs").stdout
    seen = as_user(rig, BOB, "jobs").stdout + as_user(rig, BOB, "status", "--json").stdout
    seen += b"".join(rig.client.stream("metrics")).decode()
    service = rig.submit("true", kind="service", cwd="/hush")
    rig.ended(2), eventually(lambda: rig.job(service)["earlier"])
    for words in (("jobs", "--json"), ("events",), ("energy", "--by", "job")):
        seen += as_user(rig, BOB, *words).stdout
    assert "a-{key}" in seen and "hush" not in seen
