"""Notifications through a real daemon and a real command."""

import json

import pytest

from support.harness import assert_refused, cards_toml, eventually

# It fails until the file `online` exists.
NOTIFY = '[[notify]]\ncommand = ["sh", "-c", "cd {}; {}test -e online && cat >> sent"]\nuser = "root"\n'


@pytest.fixture
def sent(folder):
    """Returns the messages that have been delivered."""
    (folder / "sent").touch()
    return lambda: [json.loads(line)["message"] for line in (folder / "sent").read_text().splitlines()]


def test_failed_jobs_are_sent_and_a_broken_command_shows_until_it_works(rig, folder):
    assert_refused(rig.ctl("notify", "test"), 1, "no [[notify]]")
    sent = folder / "in" / "sent"
    rig.configure(f'[[notify]]\ncommand = ["sh", "-c", "cat >> {sent}"]\nuser = "root"')
    rig.ctl("reload")
    done = rig.ctl("notify", "test")
    assert (done.returncode, "sh failed: it exited with code 2" in done.stdout) == (1, True)
    assert "1 notification through sh failed" in rig.ctl("status").stdout and rig.blamed("notify")
    sent.parent.mkdir()
    assert (rig.ctl("notify", "test").returncode, rig.findings()) == (0, [])
    rig.ended(rig.submit("true")), rig.ended(rig.submit("exit 3", name="run7"))
    eventually(lambda: "job 2: failed" in sent.read_text())
    assert "run7" in sent.read_text() and "job 1" not in sent.read_text()


def test_the_alert_for_a_power_cut_waits_for_the_network_across_a_restart(start, folder, sent):
    rig = start(cards_toml(1), NOTIFY.format(folder, ""))
    rig.stop(kill=True)
    rig.hardware.power_cycle()
    rig.start().blamed("notify")
    rig.stop(kill=True)
    rig.start().blamed("notify")
    (folder / "online").touch()
    eventually(lambda: sent() and not rig.findings())
    rig.stop()
    rig.start().ended(rig.submit("exit 1"))
    eventually(lambda: len(sent()) > 1)
    assert [message.split()[:3] for message in sent()] == [
        ["The", "machine", "went"],
        ["job", "1:", "failed:"],
    ]


def test_a_corrected_command_gets_what_the_broken_one_could_not_send(start, folder, sent):
    rig = start(cards_toml(1), '[[notify]]\ncommand = ["/nowhere"]\n')
    rig.ended(rig.submit("exit 3"))
    (folder / "online").touch()
    rig.configure(NOTIFY.format(folder, ""))
    rig.ctl("reload")
    assert "job 1: failed" in eventually(sent)[0]


@pytest.mark.slow
def test_a_failing_sweep_is_summarised_and_pushes_out_no_quarantine(start, folder, sent):
    (folder / "online").touch()
    rig = start(cards_toml(8), NOTIFY.format(folder, "sleep 0.5; "))
    rig.submit("exit {n}", sweep={"n": [str(n) for n in range(1, 41)]})
    rig.ended(10)
    rig.sim("xid", "0-5", 119)
    eventually(lambda: "35 jobs failed: jobs " in "".join(sent()), 120)
    assert (sum("quarantined" in message for message in sent()), len(sent())) == (6, 12)
    assert "n=" not in "".join(sent())


def test_ended_gives_the_name_run_time_and_cause(start, folder, sent):
    (folder / "online").touch()
    rig = start(cards_toml(1), NOTIFY.format(folder, "") + 'on = ["ended"]')
    rig.submit("sleep 1", name="good"), rig.submit("exit 3", name="bad")
    eventually(lambda: len(sent()) == 2)
    assert sent()[0].startswith("job 1: succeeded (good of ") and ", ran 1." in sent()[0]
    assert "code 3 (bad of " in sent()[1]


@pytest.mark.parametrize("later_code", [0, 1])
def test_a_service_that_keeps_ending_is_reported_once_although_it_first_ended_well(
    start, folder, sent, later_code
):
    (folder / "online").touch()
    rig = start(cards_toml(1), NOTIFY.format(folder, ""))
    job = rig.submit(f"[ $RIGD_ATTEMPT = 1 ] || exit {later_code}", kind="service", name="chat")
    eventually(lambda: rig.job(job)["attempt"] > 4 - later_code)
    assert len(sent()) == 1 and "chat of" in sent()[0]
