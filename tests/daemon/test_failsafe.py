"""Caps hold whatever else is wrong, and rigd goes on by itself once that is mended."""

import asyncio
import json
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from rigd.daemon import status
from rigd.daemon.api import submission
from rigd.model.config import Config, PowerSettings
from rigd.model.jobs import Request
from rigd.model.values import PowerLimit
from support import virtual_rig
from support.harness import ROOT, Rig, assert_refused, cards_toml, eventually

RELEASED = ROOT / "tests" / "released" / "0.1.0"
CIRCUIT = '[[circuit]]\nname = "wall"\nvolts = 100\namps = 10\ngpus = ["01:00.0", "02:00.0"]\n'


def boot_after(rig, damage):
    rig.stop()
    rig.hardware.power_cycle()
    damage()
    rig.start()


def assert_a_drift_is_undone(rig, limits_w):
    assert rig.true_limits_w() == limits_w
    rig.change(0, limit_w=350)
    eventually(lambda: rig.true_limits_w() == limits_w)


@pytest.fixture
def heard(folder):
    path = folder / "heard"
    path.touch()
    return path


@pytest.fixture
def notify(heard):
    return f'[[notify]]\ncommand = ["tee", "-a", "{heard}"]\nuser = "root"\n'


@pytest.fixture
def capped(start, notify):
    rig = start(cards_toml(2), f"[power]\nlimit = 300\n{notify}")
    rig.json("power", "set", 240)
    return rig


def assert_told(rig, heard, check, words):
    finding = rig.blamed(check)
    assert (finding["severity"], words in finding["message"]) == ("fail", True)
    assert words in rig.ctl("status").stdout and rig.ctl("health").returncode == 1
    assert json.loads(eventually(heard.read_text).splitlines()[0])["finding"]["check"] == check


@pytest.mark.parametrize("typo", ["[power]\nlimt = 200", "[power", "\udcff", ""])
def test_a_typo_at_boot_leaves_the_last_good_caps_and_holds_the_queue(capped, notify, heard, typo):
    rig, file = capped, capped.folder / "rigd.toml"
    boot_after(rig, lambda: file.write_text(typo, errors="surrogateescape"))
    assert_a_drift_is_undone(rig, [240, 240])
    job = rig.submit("true")
    assert "the configuration has a mistake" in rig.job(job)["reason"]
    assert_told(rig, heard, "config", "rigd.toml")
    assert rig.job(job)["state"] == "queued"
    rig.configure(notify)
    assert (rig.ended(job)["state"], rig.findings()) == ("succeeded", [])


def test_the_last_good_budgets_hold_too_and_follow_renumbered_cards(start, stranger):
    rig = start(cards_toml(2), CIRCUIT.replace("amps = 10", "amps = 5"))
    rig.sim("renumber")
    boot_after(rig, (rig.folder / "rigd.toml").unlink)
    assert rig.true_limits_w() == [100, 100]
    rig.occupy(1, stranger.pid)
    eventually(lambda: rig.true_limits_w() == [100, 260])
    assert (rig.state / "power.json").stat().st_mode & 0o777 == 0o600


def test_a_damaged_database_is_left_untouched_and_ids_go_on_without_it(capped, heard):
    rig, database = capped, capped.state / "rigd.db"
    for _ in range(3):
        rig.submit("true", hold=True, env={"FILLER": "x" * 9000})
    rig.stop()
    sound = database.read_bytes()
    scrambled = sound[:4096] + b"\xff" * 4096 + sound[8192:]
    for content in (scrambled, sound[:-4096], b"", b"no database" * 99):
        rig.start()
        boot_after(rig, lambda content=content: database.write_bytes(content))
        assert rig.true_limits_w() == [240, 240]
        assert_refused(rig.ctl("jobs"), 1, "is damaged", "move rigd.db* aside")
        rig.stop()
        assert database.read_bytes() == content
    assert_a_drift_is_undone(rig.start(), [240, 240])
    assert_refused(rig.ctl("run", "--launcher", "none", "--", "true"), 125, "is damaged")
    assert_told(rig, heard, "state", "is damaged")
    rig.json("power", "set", 200)
    for file in rig.state.glob("rigd.db*"):
        shutil.move(file, rig.folder)
    eventually(lambda: not rig.findings())
    assert (rig.submit("true"), rig.true_limits_w()) == (4, [200, 200])
    assert "200 W" in rig.events("limit")[0]["message"]


def test_a_running_job_keeps_its_own_cap_while_the_database_is_away_and_is_found_again(capped, stranger):
    rig, database = capped, capped.state / "rigd.db"
    job = rig.hold("go", "0,", "--power", 150, "--clock", 1400)
    rig.occupy(0, stranger.pid)
    rig.stop()
    backup = database.read_bytes()
    with closing(sqlite3.connect(database)) as newer:
        newer.execute("PRAGMA user_version = 999")
    assert "schema version 999" in rig.start().blamed("state")["message"]
    assert (rig.true_limits_w(), rig.true_clocks_mhz()) == ([150, 240], [1400, None])
    database.write_bytes(backup)
    eventually(lambda: not rig.findings())
    assert (rig.job(job)["state"], rig.true_limits_w()) == ("running", [150, 240])
    rig.release("go", job)
    assert (rig.true_limits_w(), rig.true_clocks_mhz()) == ([240, 240], [None, None])


@pytest.mark.parametrize("content", [None, b"", b'{"limits": {"all": "much"}}', b"\xff"])
def test_the_database_has_a_copy_of_the_caps(capped, content):
    file = capped.state / "power.json"
    boot_after(capped, file.unlink if content is None else lambda: file.write_bytes(content))
    assert (capped.true_limits_w(), capped.findings()) == ([240, 240], [])
    assert json.loads(file.read_text())["limits"] == {"all": "240 W"}


def test_where_no_caps_can_be_known_the_cards_are_held_lowest_and_get_their_limits_back(start):
    rig = start(cards_toml(2))
    rig.json("power", "set", 240, "--gpus", 0)
    rig.stop()
    backup = (rig.state / "rigd.db").read_bytes()
    rig.hardware.power_cycle()
    for name in ("rigd.db", "power.json"):
        rig.write(f"state/{name}", "damaged")
    assert_a_drift_is_undone(rig.start(), [100, 100])
    assert "lowest limit" in rig.blamed("state")["cost"]
    rig.stop()
    rig.start()
    (rig.state / "rigd.db").write_bytes(backup)
    eventually(lambda: rig.true_limits_w() == [240, 350])


def test_a_released_configuration_that_is_now_refused_does_not_fail_open(folder):
    good = (RELEASED / "rigd.toml").read_text()
    rig = Rig(folder, (RELEASED / "rig.toml").read_text(), good.replace("amps = 20", "amps = 200"))
    shutil.copytree(RELEASED / "state", rig.state)
    rig.start()
    try:
        assert (rig.true_limits_w(), "200 A" in rig.blamed("config")["message"]) == ([100] * 4, True)
        rig.configure(good)
        eventually(lambda: rig.status()["circuits"] and not rig.findings("fail"))
    finally:
        rig.close()


@pytest.mark.parametrize("from_the_start", [False, True])
def test_another_programs_lock_holds_up_no_cap_and_no_read(capped, heard, from_the_start):
    rig = capped
    done = rig.ended(rig.submit("true"))["id"]
    with closing(sqlite3.connect(rig.state / "rigd.db", isolation_level=None)) as other:
        if from_the_start:
            boot_after(rig, lambda: other.execute("BEGIN IMMEDIATE"))
        else:
            other.execute("BEGIN IMMEDIATE")
        assert_a_drift_is_undone(rig, [240, 240])
        rig.json("power", "set", 200)
        assert (rig.true_limits_w(), rig.job(done)["state"]) == ([200, 200], "succeeded")
        assert_told(rig, heard, "state", "locked")
        assert_refused(rig.ctl("run", "--launcher", "none", "--", "true"), 125, "locked", "End the program")
        with rig.spawn("run", "--launcher", "none", "--", "true") as waiting:
            other.rollback()
            waiting.communicate()
        assert waiting.returncode == 0
    eventually(lambda: not rig.findings())
    assert ("200 W" in rig.events("limit")[-1]["message"], len(rig.events("drift")) >= 1) == (True, True)


def test_a_lasting_error_in_health_keeps_no_cap_from_holding_and_no_job_from_ending(folder):
    card = virtual_rig.Card(0, 100, 350, 350, 25, 350)
    world = virtual_rig.World([card], Config(PowerSettings(PowerLimit("240 W"))), folder, random.Random(0))

    async def play():
        await world.start_daemon()
        job, _ = await submission.submit(world.rig, virtual_rig.OWNER, Request("1", "none", ("job",)))
        world.rig.health.observe = lambda: 1 / 0
        card.limit_w = 350
        world.end_job(job.id)
        await asyncio.sleep(2)
        seen = card.limit_w, world.rig.jobs.get(job.id).state, status.report(world.rig)
        await world.stop_daemon(clean=True)
        return seen

    limit_w, state, report = virtual_rig.run(play())
    assert (limit_w, state, report.health) == (240, "succeeded", "fail")
    assert report.warnings[0].startswith("rigd fails at checking health: ZeroDivisionError")
