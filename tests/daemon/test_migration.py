"""The conversion of what 0.1.0 stored, whether or not 9e34468 has opened the database since."""

import json
import os
import shutil
import signal
import sqlite3
import sys
import time
from contextlib import closing

import pytest

from rigd.daemon.store import eventtable, schema
from rigd.daemon.store.powerfile import PowerFile
from rigd.daemon.store.rowtext import DamagedRecord
from rigd.daemon.store.store import Store
from rigd.model.cabling import Spot
from rigd.model.events import EventFilter
from rigd.model.health import Ledger
from rigd.model.powermemory import PowerMemory
from rigd.policy.cabling.moves import has_moved
from support.harness import ROOT, run

RELEASED = ROOT / "tests" / "released"
FIRST = "GPU-3240b8ed-8c5b-5771-af08-281cc0ae9776"
SECOND = "GPU-ef8ea9a9-2043-5e52-8708-300077fd64ae"


class State:
    """A copy of a released state folder."""

    def __init__(self, folder, release):
        self.folder = shutil.copytree(RELEASED / release / "state", folder / "state")
        self.path = self.folder / "rigd.db"

    def execute(self, statement, *values):
        with closing(sqlite3.connect(self.path)) as database, database:
            return database.execute(statement, values).fetchall()

    def dump(self):
        with closing(sqlite3.connect(self.path)) as database:
            return [*database.execute("PRAGMA user_version"), *database.iterdump()]

    def record(self, name):
        return json.loads(self.execute("SELECT record FROM records WHERE name = ?", name)[0][0])

    def save(self, name, record):
        self.execute("REPLACE INTO records VALUES (?, ?)", name, json.dumps(record))

    def change_job(self, job_id, **fields):
        job = json.loads(self.execute("SELECT job FROM jobs WHERE id = ?", job_id)[0][0]) | fields
        self.execute("UPDATE jobs SET job = ? WHERE id = ?", json.dumps(job), job_id)
        return job

    def open(self):
        return closing(Store(self.path))

    def power(self):
        """Returns what a daemon that starts now goes by."""
        file = PowerFile(self.folder)
        with self.open() as store:
            file.merge(store.record(PowerMemory))
        return file.memory


@pytest.fixture(params=[3, 4], ids=["schema 3", "schema 4"])
def old(request, folder):
    """The rows of 0.1.0."""
    state = State(folder, "0.1.0")
    if request.param == 4:
        with closing(sqlite3.connect(state.path)) as database:
            database.executescript(schema.MIGRATIONS[3] + "PRAGMA user_version = 4")
    return state


def limits(memory):
    return {card: str(limit) for card, limit in memory.limits.items()}


def test_a_database_of_9e34468_keeps_every_row(folder):
    state = State(folder, "9e34468")
    before, events = set(state.dump()), state.execute("SELECT id, event FROM events")
    with state.open():
        pass
    changed = [line for line in before ^ set(state.dump()) if "INSERT" in line]
    assert [line for line in changed if 'INTO "events"' not in line] == []  # Events have gained columns.
    assert state.execute("SELECT id, event FROM events") == events


@pytest.mark.parametrize("release", ["0.1.0", "9e34468"])
def test_released_events_can_be_filtered_and_a_damaged_one_stops_no_upgrade(folder, release):
    state = State(folder, release)
    stored = [json.loads(text) for (text,) in state.execute("SELECT event FROM events ORDER BY id")]
    fault = {**stored[-1], "kind": "health", "message": "a fault", "job_id": None, "gpus": ["0000:09:00.0"]}
    state.execute("INSERT INTO events (event) VALUES (?), ('{')", json.dumps(fault))
    since_unix_s = stored[len(stored) // 2]["last_unix_s"]
    cases = {
        EventFilter(since_unix_s, kinds=("job",)): [
            each for each in stored if each["kind"] == "job" and each["last_unix_s"] >= since_unix_s
        ],
        EventFilter(job_id=2): [each for each in stored if each["job_id"] == 2],
        EventFilter(uuids=(FIRST,), bus_ids=("0000:09:00.0",), only_faults=True): [fault],
    }
    with state.open() as store:
        for wanted, expected in cases.items():
            found = store.run(eventtable.find, None, 1000, wanted)
            assert [event.message for event in found] == [each["message"] for each in expected] != []


def test_an_ended_job_gets_its_run_time_and_keeps_all_else(old):
    job = old.change_job(2, command=["\udcff"], from_a_fork=1)
    with old.open() as store:
        assert store.job(2).run_s == pytest.approx(job["ended_unix_s"] - job["started_unix_s"], abs=0.001)
        assert store.job(5).run_s is None  # It has never run.
    assert old.change_job(2).items() >= job.items()


@pytest.mark.skipif(os.geteuid() != 0, reason="its jobs are root's")
@pytest.mark.parametrize("launch", ["launch.json", "ticket-1.json", None])
@pytest.mark.parametrize("adopted", [{}, {"run_s": 90, "metered_monotonic_s": 5.0, "package": None}])
def test_a_running_job_gets_its_monotonic_times_and_its_package(old, launch, adopted):
    now = time.time()
    old.change_job(2, state="running", started_unix_s=now - 100, metered_unix_s=now - 10, ended_unix_s=None)
    old.change_job(2, **adopted)
    file = old.folder / "jobs/2/launch.json"
    file.rename(file.with_name(launch or "gone"))
    with old.open() as store:
        job = store.job(2)
    offset_s = time.time() - time.monotonic()
    assert job.started_monotonic_s == pytest.approx(now - 100 - offset_s, abs=0.5)
    metered_s = adopted.get("metered_monotonic_s", now - 10 - offset_s)
    assert job.metered_monotonic_s == pytest.approx(metered_s, abs=0.5)
    assert job.package == (launch and "25fbee539fc316e7")


def test_limits_loans_fans_and_places_move_to_the_power_record(old):
    old.save(
        "loans", {"boot_id": "b", "limits": {FIRST: {"limit_w": 310, "reason": "r"}}, "locked": [SECOND]}
    )
    old.save("ledger", old.record("ledger") | {"fans": [FIRST]})
    memory = old.power()
    assert (limits(memory), memory.fans) == ({SECOND: "220 W"}, {FIRST})
    assert (memory.loans.limits[FIRST].limit_w, memory.loans.locked) == (310, {SECOND})
    assert memory.cabling.cards[SECOND].spot == Spot(SECOND, "0000:02:00.0", "0000:00:02.0", 1)
    assert old.power() == memory


@pytest.mark.parametrize(
    ("file_revision", "copy_revision", "expected"),
    [(None, None, "220 W"), (1, None, "201 W"), (None, 1, "202 W"), (2, 1, "201 W"), (1, 2, "202 W")],
)
def test_the_newest_limits_hold(old, file_revision, copy_revision, expected):
    if file_revision:
        (old.folder / "power.json").write_text(
            json.dumps({"revision": file_revision, "limits": {SECOND: "201 W"}})
        )
    if copy_revision:
        old.save("power", {"revision": copy_revision, "limits": {SECOND: "202 W"}})
    assert limits(old.power()) == {SECOND: expected}


@pytest.mark.parametrize(
    ("check", "reason", "xid", "suspect"),
    [
        ("fatal_xid", "Xid 79, it has fallen off the bus", 79, "bus"),
        ("fatal_xid", "Xid 119, its firmware does not answer", 119, "driver"),
        ("lost", "a power cable is not connected", None, "power"),
        ("lost", "the driver no longer lists it", None, None),
    ],
)
def test_a_quarantine_gets_its_xid_and_suspect(old, check, reason, xid, suspect):
    ledger = old.record("ledger")
    hold = {"kind": "quarantined", "reason": reason, "since_unix_s": 1, "check": check}
    ledger["cards"][FIRST]["quarantine"] = hold
    old.save("ledger", ledger)
    with old.open() as store:
        found = store.record(Ledger).cards[FIRST].quarantine
    assert (found.reason, found.xid, found.suspect) == (reason, xid, suspect)


@pytest.mark.parametrize(
    ("bus_id", "then", "today"),
    [
        ("0000:03:01.0", "0000:00:1e.0", "0000:00:1e.0/01.0"),
        ("0000:03:01.0", "0000:00:1e.0/01.0", "0000:00:1e.0/01.0/01.0"),
        ("0000:00:05.0", "0000:00:05.0", "0000:00:05.0"),
    ],
)
def test_a_card_on_a_shared_bridge_has_not_moved(old, bus_id, then, today):
    ledger = old.record("ledger")
    ledger["cards"][FIRST]["place"], ledger["cards"][FIRST]["identity"]["bus_id"] = then, bus_id
    old.save("ledger", ledger)
    spot = old.power().cabling.cards[FIRST].spot
    assert not has_moved(spot, Spot(FIRST, bus_id, today, spot.order))
    assert old.record("ledger")["cards"][FIRST]["place"] == today


@pytest.mark.parametrize("file_lead", [None, 0, 3])
def test_a_card_that_9e34468_never_saw_gets_its_own_place_too(folder, file_lead):
    state = State(folder, "9e34468")
    power, file = state.record("power"), state.folder / "power.json"
    power["cabling"]["cards"][FIRST]["spot"] |= {"bus_id": "0000:09:01.0", "place": "0000:00:1e.0"}
    state.save("power", power)
    file.unlink()
    if file_lead is not None:
        file.write_text(json.dumps(power | {"revision": power["revision"] + file_lead, "limits": {}}))
    memory = state.power()
    assert memory.cabling.cards[FIRST].spot.place == "0000:00:1e.0/01.0"
    assert limits(memory) == ({SECOND: "220 W"} if file_lead is None else {})


def test_damaged_rows_are_left_as_they_are(old):
    old.execute('UPDATE jobs SET job = \'{"started_unix_s": "x"\' WHERE id = 1')
    old.execute("UPDATE jobs SET job = '[]' WHERE id = 3")
    old.execute("UPDATE records SET record = '{\"cards\": 7}' WHERE name = 'ledger'")
    assert limits(old.power()) == {SECOND: "220 W"}
    assert (old.record("ledger"), old.execute("SELECT job FROM jobs WHERE id = 3")) == (
        {"cards": 7},
        [("[]",)],
    )
    assert old.change_job(2)["run_s"] > 0


def test_a_migration_that_fails_changes_nothing(old):
    old.execute("INSERT INTO limits VALUES ('all', 'much')")
    before = old.dump()
    with pytest.raises(DamagedRecord):
        old.open()
    assert old.dump() == before


KILLED_BEFORE_THE_COMMIT = """
import os, pathlib, sys
from rigd.daemon.store import schema

def die(database, _):
    database.execute("PRAGMA cache_size = 1")  # The changes then spill into the journal.
    database.execute("UPDATE jobs SET job = job || ' '")
    os.kill(os.getpid(), 9)

schema.MIGRATIONS += (die,)
schema.connect(pathlib.Path(sys.argv[1]), True)
"""


def test_a_migration_that_is_killed_changes_nothing(old):
    before = old.dump()
    assert run(sys.executable, "-c", KILLED_BEFORE_THE_COMMIT, old.path).returncode == -signal.SIGKILL
    assert old.dump() == before
    assert limits(old.power()) == {SECOND: "220 W"}
