"""The stored readings, through the daemon."""

import re
import sqlite3
import time
from contextlib import closing

import pytest

from rigd.daemon.history import recorder
from rigd.daemon.store import historytables, store
from rigd.policy.history.tiers import TIERS, Tier
from support.harness import cards_toml, eventually
from support.virtual_rig import Clock

pytestmark = pytest.mark.virtual

CIRCUIT = '[power]\nlimit = 300\n[[circuit]]\nname = "garage"\nvolts = 230\namps = 16\n'
BUSY_W = 296
YEAR_S = 365 * 86_400


@pytest.fixture
def rig(start):
    return start(cards_toml(2), CIRCUIT)


def history(rig, seconds, **query):
    return rig.client.call("GET", "history", seconds=seconds, **query)


def runs(values):
    """Returns each value that differs from the one before."""
    return [value for position, value in enumerate(values) if not position or value != values[position - 1]]


def count_rows(rig, step_s):
    with closing(sqlite3.connect(rig.state / "rigd.db")) as database:
        return database.execute(f"SELECT count(*) FROM history_{step_s}").fetchone()[0]


def move_date(monkeypatch, by_s):
    monkeypatch.setattr(time, "time", lambda: 1.8e9 + Clock.now + Clock.suspended_s + by_s)


@pytest.mark.parametrize("loaded_s", range(30, 41, 2))
def test_a_power_cut_loses_at_most_15_s_of_load_and_the_downtime_is_a_gap(rig, stranger, loaded_s):
    rig.occupy(0, stranger.pid)
    time.sleep(loaded_s)
    rig.stop(kill=True)
    stranger.kill()
    rig.hardware.power_cycle()
    time.sleep(100)
    answer = history(rig.start(), 200)
    draws_w = answer["gpus"][0]["power_w"]
    assert loaded_s - 15 <= draws_w.count(BUSY_W) <= loaded_s
    assert runs(draws_w)[-3:] == [BUSY_W, None, 25]
    assert 100 <= draws_w[::-1].index(BUSY_W) <= 116
    assert [(each["was_outage"], 100 <= each["down_s"] <= 115) for each in answer["reboots"]] == [
        (True, True)
    ]


def test_every_tier_has_the_same_means_peaks_and_counts_across_a_restart_and_a_reboot(rig, stranger):
    rig.occupy(0, stranger.pid)
    rig.sim("replays", 1, 3)
    time.sleep(100)
    rig.sim("clear")
    stranger.kill()
    rig.stop(), rig.start()
    time.sleep(50)
    rig.reboot()
    time.sleep(75)
    fine = history(rig, 1800)
    known_w = [each for each in fine["gpus"][0]["power_w"] if each is not None]
    errors = sum(filter(None, fine["gpus"][1]["link_errors"]))
    assert errors == pytest.approx(300, abs=10)
    for seconds, interval_s in (
        (3600, 10),
        (36_000, 60),
        (86_400, 600),
        (30 * 86_400, 3600),
        (YEAR_S, 86_400),
    ):
        answer = history(rig, seconds)
        first, second = answer["gpus"]
        assert answer["interval_s"] == interval_s
        assert max(filter(None, first["peak_power_w"])) == BUSY_W
        assert sum(filter(None, second["link_errors"])) == errors
        assert max(filter(None, answer["circuits"][0]["peak_draw_w"])) == pytest.approx(
            (BUSY_W + 25) / 0.9, abs=0.2
        )
    mean_w = rig.json("report")["gpus"][0]["mean_power_w"]
    assert mean_w == pytest.approx(sum(known_w) / len(known_w), abs=1)


def test_a_resting_rig_leaves_no_gap_but_a_suspend_and_a_silent_card_do(rig):
    time.sleep(200)
    Clock.suspended_s += 60
    time.sleep(20)
    rig.sim("hung", 1)
    time.sleep(20)
    rig.sim("clear")
    time.sleep(10)
    first, second = (card["power_w"] for card in history(rig, 290)["gpus"])
    assert (runs(first), first.count(None)) == (
        [25, None, 25],
        pytest.approx(62, abs=3),
    )  # until the next pass
    assert runs(second) == [25, None, 25, None, 25]


def test_the_limit_is_kept_as_it_was_with_the_job_and_the_fault(rig, stranger):
    job_id = rig.hold("end", "0,")
    time.sleep(10)
    rig.json("power", "set", 200)
    time.sleep(10)
    rig.sim("brake", 0)
    time.sleep(10)
    first, second = history(rig, 28)["gpus"]
    assert (runs(first["limit_w"]), set(first["job_id"])) == ([300, 200], {job_id})
    assert (sum(first["faults"]), sum(second["faults"]), set(second["job_id"])) == (1, 0, {None})
    assert sum(first["throttled_s"]) == pytest.approx(9, abs=1)


def test_readings_and_events_follow_a_card_to_another_slot(start, stranger):
    rig = start(cards_toml(2))
    rig.occupy(0, stranger.pid)
    rig.json("gpu", "drain", 0)
    time.sleep(20)
    stranger.kill()
    rig.sim("swap", "0,1")
    rig.stop(), rig.start()
    assert [card["peak_power_w"] for card in rig.json("report")["gpus"]] == [25, 345]
    assert [len(rig.json("events", "--kind", "card", "--gpus", n)["events"]) for n in (0, 1)] == [0, 1]


@pytest.mark.parametrize("error_s", [10 * YEAR_S, -50 * YEAR_S, -100])
def test_a_wrong_clock_neither_deletes_nor_overwrites_anything(rig, stranger, monkeypatch, error_s):
    rig.occupy(0, stranger.pid)
    time.sleep(60)
    stranger.kill()
    rig.stop()
    rig.hardware.power_cycle()
    time.sleep(300)
    with monkeypatch.context() as changes:
        move_date(changes, error_s)
        rig.start()
        time.sleep(700)  # This is long enough for old rows to be pruned.
        assert set(history(rig, 600)["gpus"][0]["power_w"]) == {25}
    draws_w = history(rig, 1200)["gpus"][0]["power_w"]
    assert draws_w.count(BUSY_W) == pytest.approx(60, abs=2)
    assert draws_w[::-1].index(BUSY_W) == pytest.approx(1000, abs=3)
    assert [each["down_s"] for each in rig.json("report")["reboots"]] == [pytest.approx(300, abs=2)]


def test_old_detail_is_pruned_and_a_coarser_tier_answers_for_that_time(rig, stranger, monkeypatch):
    monkeypatch.setattr(recorder, "TIERS", (Tier(1, 100), *TIERS[1:]))
    rig.occupy(0, stranger.pid)
    began_unix_s = time.time()
    time.sleep(650)
    assert count_rows(rig, 1) < 200
    answer = history(rig, 120, until_unix_s=began_unix_s + 200)
    assert (answer["interval_s"], set(answer["gpus"][0]["power_w"])) == (10, {BUSY_W})
    assert answer["start_unix_s"] == pytest.approx(began_unix_s + 80, abs=10)


def test_the_last_minutes_have_every_second_after_hours_without_a_daemon(rig):
    time.sleep(100)
    rig.stop()
    time.sleep(3 * 3600)
    rig.start()
    time.sleep(70)
    assert history(rig, 1800)["interval_s"] == 1


def test_damage_inside_the_history_is_reported_and_stops_no_job(rig):
    time.sleep(100)
    rig.stop()
    with closing(sqlite3.connect(rig.state / "rigd.db")) as database:
        (page,) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'history_10'").fetchone()
    with open(rig.state / "rigd.db", "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    assert rig.start().ended(rig.submit("true"))["state"] == "succeeded"
    time.sleep(200)
    (event,) = rig.events("health")
    assert "history of the readings" in event["message"] and "damaged" in rig.blamed("state")["advice"]


def test_the_history_stops_growing_on_a_disk_that_is_nearly_full(rig, stranger, monkeypatch):
    monkeypatch.setattr(recorder, "LEAST_ROWS", 10)
    rig.occupy(0, stranger.pid)
    time.sleep(200)
    monkeypatch.setattr(store, "SPARE_BYTES", 2**62)
    before = count_rows(rig, 1), count_rows(rig, 10)
    time.sleep(100)
    assert (count_rows(rig, 1), count_rows(rig, 10)) == before
    assert set(history(rig, 150)["gpus"][0]["power_w"]) == {BUSY_W}


def test_readings_wait_out_a_locked_database_while_the_caps_hold(rig, stranger):
    rig.occupy(0, stranger.pid)
    with closing(sqlite3.connect(rig.state / "rigd.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        time.sleep(300)
        rig.change(0, limit_w=350)
        eventually(lambda: rig.true_limits_w()[0] == 300, 2)
        assert "the history of the readings" in rig.blamed("state")["message"]
    time.sleep(20)
    rig.stop(kill=True)
    assert None not in history(rig.start(), 3600)["gpus"][0]["power_w"][-31:-2]


def test_a_damaged_frame_is_a_gap(rig):
    time.sleep(130)
    rig.stop()
    with closing(sqlite3.connect(rig.state / "rigd.db")) as database, database:
        database.execute("UPDATE history_10 SET frame = x'00' WHERE id = ?", (historytables.END_S + 50,))
    assert runs(history(rig.start(), 3600)["gpus"][0]["power_w"]) == [None, 25, None, 25]


def test_a_power_cut_is_a_finding_with_the_readings_before_it(rig, stranger):
    time.sleep(70)
    job_id = rig.hold("end", 2)
    rig.occupy(0, stranger.pid)
    time.sleep(25)
    rig.cut_power()
    time.sleep(7200)
    evidence = rig.start().blamed("outage")["evidence"]
    assert "earlier: circuit garage 56 of 2,944 W, all cards 50 of" in evidence[0]
    assert re.match("last reading, at .*: circuit garage 357 of 2,944 W, all cards 321 of 600 W", evidence[2])
    assert rig.events("outage")[0]["finding"]["evidence"] == evidence
    time.sleep(5)
    assert (rig.events("health"), len(rig.events("reboot"))) == ([], 1)
    rig.ctl("cancel", job_id)
    eventually(lambda: not rig.findings())


@pytest.mark.parametrize("idle_s", [70, 74, 78])
def test_the_surge_that_trips_a_breaker_is_on_disk_at_once(rig, stranger, idle_s):
    rig.hold("end", 2)
    time.sleep(idle_s)
    rig.occupy(0, stranger.pid)
    time.sleep(1.2)
    rig.stop(kill=True)
    stranger.kill()
    rig.hardware.power_cycle()
    assert rig.start().json("report")["gpus"][0]["peak_power_w"] == BUSY_W


def test_a_swinging_draw_is_not_written_every_second(rig, stranger, monkeypatch):
    rig.hold("end", 2)
    saved_at, save = [], store.Store.save_vitals
    monkeypatch.setattr(store.Store, "save_vitals", lambda *all: (saved_at.append(time.time()), save(*all)))
    for second in range(200):
        rig.hardware.attach(rig.hardware.boards[0], stranger.pid, 8000, 97 if second % 2 else 10)
        time.sleep(1)
    assert saved_at[10] - saved_at[0] < 12  # The first changes are stored at once.
    assert 9 <= sum(at > time.time() - 100 for at in saved_at) <= 14


def test_a_lost_card_keeps_the_readings_before_it_across_a_reboot(rig, stranger):
    rig.occupy(1, stranger.pid)
    time.sleep(70)
    rig.sim("hot", 1, 20)
    rig.sim("replays", 1, 1)
    time.sleep(5)
    rig.sim("xid", 1, 79)
    time.sleep(70)
    *_, minute, _, last, peaks = rig.reboot().findings("fail")[0]["evidence"]
    assert minute.startswith("1 min earlier: 296 of 300 W, 65 C, fan 65%, load 97%")
    assert re.match("last reading, at .*: 296 of 300 W, 85 C", last)
    assert "85 C" in peaks and "link errors" in peaks and "throttled for" in peaks


def test_a_reboot_is_no_drift_unless_another_tool_has_set_a_limit(start):
    rig = start(cards_toml(2), "[power]\nlimit = 240")
    before = len(rig.events("drift"))
    rig.reboot()
    assert (len(rig.events("reboot")), len(rig.events("drift")), rig.true_limits_w()) == (
        1,
        before,
        [240] * 2,
    )
    rig.stop(kill=True), rig.start(), rig.stop()
    assert len(rig.start().events("reboot")) == 1
    rig.stop(), rig.hardware.power_cycle(), rig.change(1, limit_w=300)
    assert [event["gpus"] for event in rig.start().events("drift")[before:]] == [["0000:02:00.0"]]
