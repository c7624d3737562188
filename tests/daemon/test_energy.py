"""Joules, cost, and what is left to know after the machine went down."""

import datetime
import time

import pytest

from rigd.model.energy import Mark
from rigd.policy.power import energy
from support.harness import assert_refused, cards_toml, eventually

pytestmark = pytest.mark.virtual

PRICE = '[energy]\nprice_per_kwh = 0.3\ncurrency = "EUR"\n'
CIRCUIT = (
    '[[circuit]]\nname = "garage"\nvolts = 120\namps = 20\nother_watts = 90\ngpus = ["01:00.0", "02:00.0"]\n'
)


def run_time_s(job):
    return job["ended_unix_s"] - job["started_unix_s"]


@pytest.mark.parametrize("unsupported", [pytest.param("[]", marks=pytest.mark.real), '["energy"]'])
def test_a_job_is_charged_its_draw_by_the_counter_or_without_one(start, unsupported):
    rig = start(cards_toml(3, extra=f"unsupported = {unsupported}"), PRICE)
    assert rig.ctl("run", "--gpus", 2, "--launcher", "none", "--", "sleep", 2).returncode == 0
    job = rig.job(1)
    assert job["energy_j"] == pytest.approx(2 * 25 * run_time_s(job), rel=0.1)
    assert job["cost"] == pytest.approx(job["energy_j"] / 3.6e6 * 0.3, abs=1e-6)
    assert job["energy_complete"]
    assert "EUR" in rig.ctl("show", 1).stdout


def test_the_counter_covers_a_daemon_that_was_away_and_a_reset_costs_nothing(start):
    rig = start(cards_toml(1))
    job_id = rig.hold("go")
    eventually(lambda: rig.job(job_id)["energy_j"])
    rig.stop(kill=True)
    time.sleep(1)
    rig.start()
    rig.hardware.reload_driver()
    before_j = rig.job(job_id)["energy_j"]
    eventually(lambda: rig.job(job_id)["energy_j"] > before_j + 30)
    rig.stop(kill=True)
    rig.write("go", "")
    time.sleep(2)  # this is after the job, and not its to pay for
    job = rig.start().json("wait", job_id)
    assert job["energy_j"] == pytest.approx(25 * run_time_s(job), rel=0.1)


def test_a_card_without_a_meter_is_unknown_and_not_zero(start):
    rig = start(cards_toml(1, extra='unsupported = ["energy", "power"]'), PRICE)
    job = rig.json("run", "--launcher", "none", "--", "sleep", 1)
    assert (job["energy_j"], job["cost"], job["energy_complete"]) == (None, None, False)


def test_the_days_add_up_across_a_restart(start):
    rig = start(cards_toml(2), PRICE + CIRCUIT)
    ready = time.monotonic()
    time.sleep(20)
    rig.stop()
    rig.start()
    time.sleep(20)
    days = rig.json("power", "energy")["days"]
    cards_j, wall_j = (sum(day[key] for day in days) * 3.6e6 for key in ("energy_kwh", "wall_kwh"))
    assert cards_j == pytest.approx(50 * (time.monotonic() - ready), abs=50)
    assert wall_j / cards_j == pytest.approx((50 / 0.9 + 90) / 50, rel=0.1)
    assert days[-1]["cost"] == pytest.approx(days[-1]["energy_kwh"] * 0.3, abs=1e-6)
    assert days[-1]["day"] in rig.ctl("power", "energy").stdout


@pytest.mark.parametrize(
    ("after", "expected_j"),
    [
        (Mark(12, 1500, 200), 500),
        (Mark(12, 40, 200), 300),  # the driver was reloaded
        (Mark(12, 1000, 200), 300),  # the counter is stuck
        (Mark(12, 4e15, 200), 300),
        (Mark(3610, 900_000, 200), 899_000),
        (Mark(3610, 40, 200), None),
        (Mark(12, None, None), None),
    ],
)
def test_the_counter_is_believed_only_where_it_makes_sense(after, expected_j):
    assert energy.span(Mark(10, 1000, 100), after).energy_j == expected_j


def test_a_stretch_is_split_at_local_midnight():
    evening = datetime.datetime(2026, 3, 1, 23, 0).timestamp()
    assert list(energy.by_day(evening, evening + 5400)) == [("2026-03-01", 3600), ("2026-03-02", 1800)]


@pytest.mark.real
def test_after_a_power_cut_the_jobs_are_held_and_the_last_draw_is_told(start, stranger):
    rig = start(cards_toml(3), "[power]\nlimit = 300\n" + CIRCUIT)
    done = rig.shell("true")
    rig.ctl("wait", done)
    culprit, other = rig.hold("go", "0-1", "--clock", 2000), rig.hold("go", "2,")
    rig.occupy(0, stranger.pid)
    eventually(lambda: rig.column("power_w")[0] > 290)
    rig.json("power", "set", "300")  # returns after the pass that saw that draw
    rig.cut_power()
    stranger.kill()
    rig.start()

    outage = rig.status()["last_outage"]
    assert outage["job_ids"] == [culprit, other]
    assert outage["last_draw"]["circuits"][0]["draw_w"] == pytest.approx((296 + 50) / 0.9 + 90, abs=1)
    for shown in (rig.ctl("status").stdout, rig.ctl("events").stdout):
        assert "while jobs 2-3 were running" in shown
        assert "circuit garage 474 W of 1,920 W" in shown
    assert rig.true_limits_w() == [100, 100, 100]  # The third is on no circuit.

    rig.stop()
    rig.start()
    assert [job["state"] for job in rig.json("jobs")["jobs"]] == ["succeeded", "held", "held"]
    assert len(rig.events("outage")) == 1
    assert rig.ctl("logs", culprit, "-f").stdout == "waiting\n"
    assert_refused(rig.ctl("retry", culprit, "--power", "0"), 2, "--power")

    retried = rig.json("retry", culprit, "--power", 150)
    assert (retried["id"], retried["state"], retried["attempt"]) == (culprit, "running", 2)
    assert (rig.true_limits_w(), rig.true_clocks_mhz()) == ([150, 150, 100], [2000, 2000, None])
    rig.release("go", culprit)
    assert rig.ctl("logs", culprit).stdout == "waiting\nreleased\n"
    assert rig.ctl("logs", culprit, "--attempt", 1).stdout == "waiting\n"
    assert rig.json("cancel", other)["state"] == "cancelled"
    assert rig.status()["warnings"] == []


def test_after_a_power_cut_what_would_draw_the_same_is_held_until_it_is_released(start):
    rig = start(cards_toml(4), "[power]\nlimit = 300")
    culprit = rig.hold("go", "all")
    twins = [rig.shell("true", "all") for _ in range(2)]
    lighter = rig.shell("true", "all", "--power", 150)
    singles = [rig.hold("more") for _ in range(4)]
    rig.cut_power()
    assert rig.start().ended(lighter)["state"] == "succeeded"
    # Two cards at 300 W stay under three quarters of four, and three would not.
    eventually(lambda: [rig.job(job)["state"] for job in singles] == ["running"] * 2 + ["held"] * 2)
    rig.json("cancel", culprit, *singles)
    rig.stop()
    rig.start()
    assert [rig.job(job)["state"] for job in twins] == ["held"] * 2
    assert f"when the machine went down; `rigctl release {twins[0]}`" in rig.job(twins[0])["reason"]
    for job in (rig.json("release", twins[0])["id"], rig.shell("true", "all")):
        assert rig.ended(job)["state"] == "succeeded"
    assert rig.job(twins[1])["state"] == "held"


def test_a_smaller_job_is_held_too_if_it_would_fill_the_same_circuit(start):
    rig = start("rack26", "[power]\nlimit = 400")
    rig.hold("go", "all")
    job = rig.shell("true", "0-5")
    rig.cut_power()
    assert "would load circuit rack-a" in rig.start().job(job)["reason"]


def test_neither_a_clean_reboot_nor_a_killed_daemon_is_an_outage(rig):
    rig.stop()
    rig.hardware.power_cycle()
    rig.start().stop(kill=True)
    assert rig.start().status()["last_outage"] is None
    rig.cut_power()
    assert "while no job was running" in rig.start().status()["warnings"][0]
