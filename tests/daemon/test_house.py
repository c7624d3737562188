"""Schedules, lasting clock locks and the bill."""

import csv
import datetime
import io
import json
import time

import pytest

from support.dates import DatedRig
from support.harness import assert_refused, cards_toml, eventually, until

NIGHT = """
[energy]
price_per_kwh = 0.30
[[schedule]]
from = "10 pm"
to = 07:00:00
limit = 160
start_jobs = false
price_per_kwh = "$0.10"
"""


def set_date(rig, date):
    rig.move_date(datetime.datetime.fromisoformat(f"{date}+00:00").timestamp() - time.time())


@pytest.fixture
def dated(folder):
    rig = DatedRig(folder, cards_toml(3), NIGHT)
    set_date(rig, "2027-01-04 12:00")
    yield rig.start()
    rig.close()


def test_a_night_lies_over_the_owners_caps_and_holds_jobs_until_the_morning(dated):
    rig = dated
    rig.change(2, limit_w=300)
    rig.ctl("power", "set", 240, "--gpus", 0), rig.ctl("power", "set", 120, "--gpus", 1)
    assert "until Mon 22:00, nothing is in force" in rig.ctl("status").stdout
    set_date(rig, "2027-01-04 23:00")
    eventually(lambda: rig.true_limits_w() == [160, 120, 160])
    assert all(
        "until Tue 07:00, caps are at most 160 W, no job" in rig.ctl(verb).stdout
        for verb in ("status", "power")
    )
    waiting, urgent = rig.submit("true"), rig.submit("true")
    assert "until Tue 07:00" in rig.job(waiting)["reason"]
    rig.ctl("release", urgent, "--now")
    assert (rig.ended(urgent)["state"], rig.job(waiting)["state"]) == ("succeeded", "queued")
    rig.stop(kill=True)
    set_date(rig, "2027-01-05 06:00")
    assert (rig.start().true_limits_w(), rig.job(waiting)["state"]) == ([160, 120, 160], "queued")
    set_date(rig, "2027-01-05 07:00")
    assert rig.ended(waiting)["state"] == "succeeded"
    eventually(lambda: rig.true_limits_w() == [240, 120, 300])


def test_energy_keeps_the_price_of_its_time_and_adds_up_in_every_grouping(dated):
    rig, jobs = dated, []
    for date, name in (("2027-01-31 23:00", "=1+1"), ("2027-02-01 12:00", 'a,"b"')):
        set_date(rig, date)
        rig.json("energy")
        jobs.append(rig.ended(rig.submit("sleep 1.5", name=name, now=True)))
    assert [job["cost"] / job["energy_j"] * 3.6e6 for job in jobs] == pytest.approx([0.1, 0.3], rel=0.02)
    rig.configure("[energy]\nprice_per_kwh = 9\n[jobs]\nkeep_ended = 1")
    rig.ctl("reload")
    bills = {by: rig.json("energy", "--by", by) for by in ("day", "month", "user", "job")}
    for bill in bills.values():
        assert sum(row["energy_kwh"] for row in bill["rows"]) == pytest.approx(
            bill["total"]["energy_kwh"], abs=3e-6
        )
    assert [row["label"] for row in bills["month"]["rows"]] == ["2027-01", "2027-02"]
    night = next(row for row in bills["day"]["rows"] if row["label"] == "2027-01-31")
    assert night["cost"] < 0.2 * night["energy_kwh"]
    assert bills["user"]["rows"][0]["energy_kwh"] == pytest.approx(
        sum(job["energy_j"] for job in jobs) / 3.6e6, abs=1e-6
    )
    rows = list(csv.DictReader(io.StringIO(rig.ctl("energy", "--by", "job", "--csv").stdout)))
    assert [(row["job"], row["name"]) for row in rows[:2]] == [("1", "'=1+1"), ("2", 'a,"b"')]
    shown = rig.ctl("energy", "--month", "2027-2").stdout
    assert "total" in shown and "leaves out the host's" in shown and "2027-01" not in shown


def test_clock_locks_last_as_caps_do(start):
    rig = start(cards_toml(2), '[[gpu]]\nid = "02:00.0"\nclock_mhz = "1.2 GHz"')
    assert rig.ctl("power", "set", "--clock", 1500).returncode == 0
    assert (rig.reboot().true_clocks_mhz(), rig.true_limits_w()) == ([1500, 1200], [350, 350])
    job = rig.submit(until("go"), "all", clock_mhz=1400)
    assert rig.true_clocks_mhz() == [1400, 1200]
    rig.release("go", job)
    assert rig.true_clocks_mhz() == [1500, 1200]
    rig.ctl("power", "reset")
    assert rig.true_clocks_mhz() == [None, 1200]


@pytest.mark.parametrize(
    ("lasting", "day_w"),
    [("[power]\nlimit = 240\n", 240), ('[[circuit]]\nname = "a"\nvolts = 100\namps = 12.5\n', 300)],
)
def test_a_cap_that_is_removed_in_the_night_returns_in_the_morning_as_it_was(dated, lasting, day_w):
    rig = dated
    for date, config in (("04 12:00", lasting + NIGHT), ("04 23:00", lasting + NIGHT), ("04 23:30", NIGHT)):
        set_date(rig, f"2027-01-{date}")
        rig.configure(config)
        rig.ctl("reload")
    assert rig.true_limits_w() == [160] * 3
    set_date(rig, "2027-01-05 07:00")
    eventually(lambda: rig.true_limits_w() == [day_w] * 3)


@pytest.mark.parametrize("restart_at", ["2027-01-04 23:30", "2027-01-05 08:00"])
def test_the_days_limit_returns_although_the_night_could_not_be_stored(dated, restart_at):
    rig, file = dated, dated.state / "power.json"
    rig.change(2, limit_w=300)
    eventually(lambda: 300 in json.loads(file.read_text())["usual_limits_w"].values())
    rig.fill_disk()
    set_date(rig, "2027-01-04 23:00")
    eventually(lambda: rig.true_limits_w() == [160] * 3)
    rig.stop(kill=True)
    set_date(rig, restart_at)
    rig.start()
    set_date(rig, "2027-01-05 08:00")
    eventually(lambda: rig.true_limits_w() == [350, 350, 300])


def test_the_bill_on_a_full_disk_is_whole_and_says_what_is_not_stored(rig):
    job = rig.hold("go")
    before = eventually(lambda: rig.json("energy", "--by", "job")["rows"][:-1])[0]["energy_kwh"]
    with rig.fill_disk():
        eventually(lambda: rig.job(job)["energy_j"] > before * 3.6e6 + 50)
        bill = rig.json("energy", "--by", "job")
    assert bill["total"]["energy_kwh"] > bill["rows"][0]["energy_kwh"] > before + 40 / 3.6e6
    assert "cannot be stored" in bill["notes"][-1]


def test_a_csv_says_what_has_no_price_and_has_no_formula_after_a_semicolon(start):
    rig = start(cards_toml(1))
    rig.ended(rig.submit("sleep 1.5", name='a;=1+1;b; "@c'))
    rig.configure('[[schedule]]\nfrom = "0:00"\nto = "24:00"\nprice_per_kwh = 0.1')
    rig.ctl("reload")
    done = rig.ctl("energy", "--by", "job", "--csv")
    row = next(csv.DictReader(io.StringIO(done.stdout)))
    assert row["name"] == "a;'=1+1;b;' \"@c"
    assert row["unpriced_kwh"] == row["energy_kwh"] and "the costs leave them out" in done.stderr


def test_a_price_with_a_typo_can_be_corrected(start):
    def price():
        total = rig.json("energy")["total"]
        return total["cost"] / total["energy_kwh"]

    rig = start(cards_toml(4))
    rig.ended(rig.submit("sleep 3", "all"))
    rig.configure("[energy]\nprice_per_kwh = 30")
    rig.ctl("reload")
    job = rig.ended(rig.submit("sleep 1", "all"))
    assert price() == pytest.approx(30, rel=0.02)
    rig.configure("[energy]\nprice_per_kwh = 3")
    rig.ctl("reload")
    first = rig.json("energy", "--by", "job")["rows"][0]
    assert first["cost"] / first["energy_kwh"] == pytest.approx(3, rel=0.02) and price() > 4
    assert_refused(rig.ctl("energy", "--reprice", 3), 2, "--days or --month")
    assert rig.ctl("energy", "--days", 2, "--reprice", "3").returncode == 0
    assert price() == pytest.approx(3, rel=0.02)
    assert rig.job(job["id"])["cost"] == pytest.approx(job["cost"] / 10, rel=0.02)


def test_a_lost_card_leaves_its_circuit_in_the_total_and_its_link_blank(start):
    rig = start(cards_toml(2), '[[circuit]]\nname = "a"\nvolts = 230\namps = 16')
    rig.sim("lost", 1)
    eventually(lambda: rig.column("state")[1] == "lost")
    assert "at least 28 W" in rig.ctl("status").stdout
    row = next(line for line in rig.ctl("topo").stdout.splitlines() if "lost" in line)
    assert row.count("Gen4 x4") == 1 and "7.9" not in row
