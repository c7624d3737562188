"""`rigctl report`, the filters of `rigctl events`, and the times of jobs."""

import json
import re
import time

import pytest

from rigd.daemon import report as reports
from support.dates import DatedRig
from support.harness import assert_refused, cards_toml, eventually

pytestmark = pytest.mark.virtual

CONFIG = """
[power]
limit = 300
[energy]
price_per_kwh = 0.3
currency = "EUR"
[[circuit]]
name = "garage"
volts = 230
amps = 16
"""


@pytest.fixture
def rig(start):
    return start(cards_toml(2), CONFIG)


def test_a_quiet_night_takes_a_few_lines(rig):
    time.sleep(400)
    lines = rig.ctl("report", "--since", "6m").stdout.splitlines()
    assert lines[1:] == [
        "Jobs: none ended.",
        "Faults: none. Reboots: none.",
        "Peak temperature by card: 0: 29 C   1: 30 C",
        "Throttled: no card.",
        "Circuit garage: peak 56 of 2,944 W (2%).",
        lines[-1],
    ]
    assert re.fullmatch(
        r"Energy: 0.00(49|50) kWh at the cards; about 0.005\d kWh at the wall, .* EUR.", lines[-1]
    )
    assert "No readings for 23 h 53 min" in rig.ctl("report").stdout


def test_a_bad_night_has_its_jobs_faults_reboot_peaks_and_energy(rig, stranger):
    rig.ended(rig.submit("true", name="before"))
    time.sleep(300)
    began_unix_s = time.time()
    rig.occupy(1, stranger.pid)
    rig.ended(rig.submit("sleep 20; exit 3", name="bad\x1b[2J"))
    rig.sim("hot", 1, 20)
    time.sleep(30)
    rig.sim("clear")
    stranger.kill()
    rig.ended(rig.submit("true", name="good"))
    rig.reboot().hold("end")
    time.sleep(30)
    since = f"{time.time() - began_unix_s:.0f}s"
    report, shown = rig.json("report", "--since", since), rig.ctl("report", "--since", since).stdout
    assert [(job["id"], job["state"]) for job in report["jobs"]] == [(2, "failed"), (3, "succeeded")]
    assert [(card["peak_temperature_c"], card["peak_power_w"]) for card in report["gpus"]] == [
        (29, 25),
        (85, 296),
    ]
    assert report["gpus"][1]["throttled_s"] == pytest.approx(30, abs=2)
    assert report["energy_j"] == pytest.approx(50 * report["recorded_s"] + 271 * 51, rel=0.05)
    assert report["wall_cost"] == pytest.approx(report["energy_j"] / 0.9 / 3.6e6 * 0.3, rel=0.001)
    for words in (
        "Jobs: 1 succeeded, 1 failed. Now 1 running.",
        "bad\\x1b[2J",
        "failed after 20 s: the command exited with code 3",
        "is slowed by heat, at 85 C",
        "Rebooted after a clean shutdown",
        "Throttled: card 1 for",
        "Circuit garage: peak 357 of 2,944 W (12%).",
    ):
        assert words in shown


def test_the_energy_agrees_with_the_bill_at_scheduled_and_corrected_prices(start):
    now = 1.8e9 + 1000  # The virtual clock starts here.
    first, last = (time.strftime("%H:%M", time.localtime(now + later_s)) for later_s in (120, 240))
    rig = start(cards_toml(2), f'{CONFIG}[[schedule]]\nfrom = "{first}"\nto = "{last}"\nprice_per_kwh = 3\n')
    time.sleep(400)
    bill, report = rig.json("energy")["total"], rig.json("report")
    assert report["energy_j"] / 3.6e6 == pytest.approx(bill["energy_kwh"], rel=0.005)
    assert report["cost"] == pytest.approx(bill["cost"], rel=0.005)
    assert report["cost"] == pytest.approx(bill["energy_kwh"] * (0.3 * 280 + 3 * 120) / 400, rel=0.02)
    rig.json("energy", "--days", 2, "--reprice", 10)
    assert rig.json("report")["cost"] == pytest.approx(bill["energy_kwh"] * 10, rel=0.01)


def test_energy_from_a_long_time_without_a_daemon_is_not_put_into_the_last_minute(rig):
    rig.stop()
    time.sleep(7200)
    rig.start()
    time.sleep(60)
    assert rig.json("report", "--since", "10m")["energy_j"] == pytest.approx(50 * 60, rel=0.05)


def test_a_flood_of_jobs_hides_no_failure(rig, monkeypatch):
    monkeypatch.setattr(reports, "MOST_JOBS", 10)
    rig.ended(rig.submit("exit 1", name="early"))
    rig.submit("true {n}", sweep={"n": list(map(str, range(40)))}, hold=True)
    rig.ctl("cancel", "2-41")
    shown = rig.ctl("report").stdout
    assert all(words in shown for words in ("1 failed, 40 cancelled", "early", "and 33 more"))
    assert [event["message"] for event in rig.json("events", "--job", 17)["events"]] == [
        "jobs 2-41: cancelled: cancelled while it was held"
    ]


def test_events_are_filtered_by_time_card_job_and_kind(rig, monkeypatch):
    def found(*words):
        return [(event["kind"], event["job_id"]) for event in rig.json("events", *words)["events"]]

    for _ in range(30):
        rig.ended(rig.submit("true", "0,"))
    time.sleep(600)
    rig.ended(rig.submit("true", "1,"))
    rig.json("gpu", "drain", 0)
    assert found("--since", "5m") == [("job", 31), ("job", 31), ("card", None)]
    assert found("--since", "5m", "--card", 0) == found("--kind", "Card,health") == [("card", None)]
    assert found("--job", 3) == [("job", 3)] * 2
    assert found("--gpus", 1, "--kind", "job", "-n", 1) == [("job", 31)]
    monkeypatch.setattr("rigd.cli.verbs.events.PAGE", 31)
    assert (len(found("--kind", "job")), len(found("--kind", "job", "--since", "1h"))) == (50, 62)
    assert "no event matches" in rig.ctl("events", "--job", 99).stderr
    assert_refused(rig.ctl("events", "--kind", "helth"), 2, "'helth'", "health")
    assert_refused(rig.ctl("events", "--gpus", 7), 2, "no card 7")
    assert_refused(rig.ctl("report", "--since", "12"), 2, "like 12h")


def test_jobs_and_show_give_the_start_and_the_end(rig):
    job = rig.ended(rig.submit("sleep 130"))
    started, ended = (time.localtime(job[key]) for key in ("started_unix_s", "ended_unix_s"))
    assert re.search(
        f"{time.strftime('%H:%M', started)} +{time.strftime('%H:%M', ended)}", rig.ctl("jobs").stdout
    )
    shown = rig.ctl("show", 1).stdout
    assert (
        f"Started:   {time.strftime('%F %T', started)}\nEnded:     {time.strftime('%F %T', ended)}" in shown
    )


@pytest.mark.real
def test_following_keeps_to_the_filter(rig):
    rig.json("gpu", "drain", 1)
    with rig.spawn("events", "-f", "--json", "--kind", "card", "--gpus", 1) as follower:
        assert "drained" in follower.stdout.readline()
        rig.json("gpu", "drain", 0), rig.json("power", "set", 200), rig.json("gpu", "undrain", 1)
        assert "back in use" in follower.stdout.readline()
        follower.kill()


@pytest.mark.real
def test_the_report_is_sent_once_a_day_without_private_parts(folder):
    def set_date(day, hour):
        rig.move_date(day * 86_400 + hour * 3600 - time.time() % 86_400)

    def sent():
        return [json.loads(line) for line in (folder / "sent").read_text().splitlines()]

    notify = f'[[notify]]\ncommand = ["sh", "-c", "cat >> {folder}/sent"]\nuser = "root"\non = ["report"]\n'
    rig = DatedRig(folder, cards_toml(1), f'{notify}[report]\nat = "7 am"\n')
    rig.write("sent", "")
    set_date(0, 6)
    try:
        rig.start().ended(
            rig.submit("echo 'Traceback (most recent call last):'; echo KeyError: hush; exit 1")
        )
        rig.await_passes(1)
        assert sent() == [] and "hush" in rig.ctl("report").stdout
        set_date(0, 7.5)
        (report,) = eventually(sent)
        assert (report["kind"], "\nJobs: 1 failed.\n" in report["message"]) == ("report", True)
        assert "hush" not in report["message"]
        rig.await_passes(1), rig.stop(), rig.start().await_passes(1)
        assert len(sent()) == 1
        set_date(1, 15)
        eventually(lambda: len(sent()) == 2)
    finally:
        rig.close()
