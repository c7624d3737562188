"""Reads and writes the records. Each method is one transaction."""

import json
import logging
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from rigd.daemon.store import schema
from rigd.model.cabling import Cabling, CardCabling, Spot
from rigd.model.energy import Caution, Outage, Vitals
from rigd.model.events import Event
from rigd.model.health import Ledger
from rigd.model.jobs import Caller, Job, Order, Profile, Request
from rigd.model.logbook import Logbook
from rigd.model.power import Loans
from rigd.model.powermemory import PowerMemory
from rigd.model.probes import Results
from rigd.model.tomlfile import parse_value
from rigd.model.tuning import Setpoint
from rigd.model.values import PowerLimit

T = TypeVar("T")
log = logging.getLogger("rigd")

PROFILES_PER_USER = 200
EVENTS_KEPT = 10_000
_RECORD_NAMES: dict[type, str] = {
    Caution: "caution",
    Ledger: "ledger",
    Loans: "loans",
    Logbook: "logbook",
    Outage: "outage",
    PowerMemory: "power",
    Results: "results",
    Vitals: "vitals",
}


# Through the standard library, whose JSON can carry arguments and paths that are not UTF-8.
def _dump(record: object) -> str:
    return json.dumps(msgspec.to_builtins(record, enc_hook=str))


def _load(stored: str, record: type[T]) -> T:
    try:
        return msgspec.convert(json.loads(stored), record, dec_hook=parse_value)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise DamagedRecord(f"a stored {record.__name__} cannot be read ({error})") from None


def _token(caller: Caller, request: Request) -> str | None:
    return request.token and f"{caller.uid} {request.token}"


class DamagedRecord(sqlite3.DatabaseError):
    pass


class Store:
    def __init__(self, path: Path | None) -> None:
        """Opens the database, or without a path makes an empty one in memory."""
        self.troubles: dict[str, str] = {}  # what could not be stored when last tried, and why
        # Beside the database, so that ids are not reused even after that was lost or restored.
        self._last_id_file = path.with_name("last-job-id") if path else Path(os.devnull)
        last_id = 0
        with suppress(OSError, ValueError):
            last_id = int(self._last_id_file.read_text())
        self._db = schema.connect(path, has_had_jobs=last_id > 0) if path else schema.in_memory()
        row = self._db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'").fetchone()
        self.last_job_id: int = max(last_id, row[0] if row else 0)
        self._saved: dict[type, bytes] = {}

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        """Notes a failed write and goes on, so that caps and quarantines hold even on a full disk."""
        try:
            yield
        except sqlite3.Error as error:
            if what not in self.troubles:
                log.warning("cannot store %s: %s", what, error)
            self.troubles[what] = str(error)
        else:
            self.troubles.pop(what, None)

    def forget_troubles_if_writable(self) -> None:
        """Clears the troubles once a write works, since some of the failed ones are never tried again."""
        if self.troubles:
            with suppress(sqlite3.Error):
                self._db.execute(f"PRAGMA user_version = {len(schema.MIGRATIONS)}")
                self.troubles = {}

    @property
    def is_locked(self) -> bool:
        """Returns True while another program is writing."""
        try:
            self._db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            return "locked" in str(error)
        self._db.rollback()
        return False

    def add_jobs(self, jobs: Sequence[tuple[Job, Order]]) -> None:
        """Stores all of these jobs or none. Their ids have to follow `last_job_id`."""
        with self._db:
            self._db.executemany(
                "INSERT INTO jobs VALUES (?, 0, ?, ?, NULL, ?)",
                (
                    (job.id, _dump(job), _dump(order), _token(order.caller, order.request))
                    for job, order in jobs
                ),
            )
        self.last_job_id = jobs[-1][0].id
        with (
            suppress(OSError),
            open(os.open(self._last_id_file, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file,
        ):
            file.write(f"{self.last_job_id:<20}")

    def submitted(self, caller: Caller, request: Request) -> list[int]:
        """Returns the ids of the jobs that this very request has made already."""
        rows = self._db.execute("SELECT id FROM jobs WHERE token = ? ORDER BY id", (_token(caller, request),))
        return [job_id for (job_id,) in rows]

    def save_job(self, job: Job, order: Order | None = None) -> None:
        with self._db:
            self._update_job(job)
            if order:
                self._db.execute("UPDATE jobs SET job_order = ? WHERE id = ?", (_dump(order), job.id))

    def save_jobs(self, jobs: Sequence[Job]) -> None:
        with self._db:
            for job in jobs:
                self._update_job(job)

    def _update_job(self, job: Job) -> None:
        self._db.execute(
            "UPDATE jobs SET ended = ?, ended_unix_s = ?, job = ? WHERE id = ?",
            (job.ended, job.ended_unix_s if job.ended else None, _dump(job), job.id),
        )

    def order(self, job_id: int) -> Order:
        return _load(
            self._db.execute("SELECT job_order FROM jobs WHERE id = ?", (job_id,)).fetchone()[0], Order
        )

    def expired_jobs(self, keep: int, before_unix_s: float) -> Iterator[int]:
        """Returns the jobs beyond the latest `keep` to have ended, and those that ended before a time."""
        beyond = "SELECT ended_unix_s FROM jobs WHERE ended ORDER BY ended_unix_s DESC LIMIT 1 OFFSET ?"
        row = self._db.execute(beyond, (keep,)).fetchone()
        query = "SELECT id FROM jobs WHERE ended AND ended_unix_s <= ? ORDER BY ended_unix_s"
        return (job_id for (job_id,) in self._db.execute(query, (max(before_unix_s, row[0] if row else 0),)))

    def delete_jobs(self, job_ids: Sequence[int]) -> None:
        with self._db:
            self._db.executemany("DELETE FROM jobs WHERE id = ?", ((job_id,) for job_id in job_ids))

    def job(self, job_id: int) -> Job | None:
        row = self._db.execute("SELECT job FROM jobs WHERE id = ?", (job_id,)).fetchone()
        return _load(row[0], Job) if row else None

    def open_jobs(self) -> list[tuple[Job, Order]]:
        rows = self._db.execute("SELECT job, job_order FROM jobs WHERE NOT ended ORDER BY id")
        return [(_load(job, Job), _load(order, Order)) for job, order in rows]

    def ended_jobs(self, most: int | None) -> list[Job]:
        """Returns the jobs that have ended, the latest first."""
        limit = -1 if most is None else most
        rows = self._db.execute("SELECT job FROM jobs WHERE ended ORDER BY id DESC LIMIT ?", (limit,))
        return [_load(job, Job) for (job,) in rows]

    def save_profile(self, uid: int, profile: Profile) -> None:
        with self._db:
            self._db.execute("REPLACE INTO profiles VALUES (?, ?, ?)", (profile.job_id, uid, _dump(profile)))
            self._db.execute(
                "DELETE FROM profiles WHERE job_id IN"
                " (SELECT job_id FROM profiles WHERE uid = ? ORDER BY job_id DESC LIMIT -1 OFFSET ?)",
                (uid, PROFILES_PER_USER),
            )

    def profiles(self, uid: int) -> list[Profile]:
        """Returns what a user's jobs measured, the latest first."""
        rows = self._db.execute("SELECT profile FROM profiles WHERE uid = ? ORDER BY job_id DESC", (uid,))
        return [_load(profile, Profile) for (profile,) in rows]

    def power_memory(self) -> PowerMemory:
        """Returns the copy of power.json, or else what version 0.1.0 kept in a table and two records."""
        if memory := self.record(PowerMemory):
            return memory
        limits = _load(_dump(dict(self._db.execute("SELECT * FROM limits"))), dict[str, PowerLimit])
        ledger = self.record(Ledger)
        known = sorted(ledger.cards.values() if ledger else (), key=lambda card: card.identity.bus_id)
        cards = {
            card.identity.uuid: CardCabling(Spot(card.identity.uuid, card.identity.bus_id, card.place, order))
            for order, card in enumerate(known)
            if card.place
        }
        return PowerMemory(limits=limits, loans=self.record(Loans), cabling=Cabling(cards))

    def record(self, kind: type[T]) -> T | None:
        row = self._db.execute("SELECT record FROM records WHERE name = ?", (_RECORD_NAMES[kind],)).fetchone()
        return _load(row[0], kind) if row else None

    def save_record(self, record: Caution | Ledger | Logbook | Outage | PowerMemory | Results) -> None:
        """Stores a record if it has changed."""
        if (content := msgspec.msgpack.encode(record, enc_hook=str)) != self._saved.get(type(record)):
            with self._db:
                self._replace_record(record)
            self._saved[type(record)] = content

    def _replace_record(self, record: object) -> None:
        self._db.execute("REPLACE INTO records VALUES (?, ?)", (_RECORD_NAMES[type(record)], _dump(record)))

    def save_vitals(
        self, vitals: Vitals, more_j: Mapping[str, tuple[float, float]], running: Sequence[Job]
    ) -> None:
        """Stores all three in one transaction, so that after a crash no joule is counted twice."""
        with self._db:
            self._replace_record(vitals)
            self._db.executemany(
                "INSERT INTO energy VALUES (?, ?, ?) ON CONFLICT (day)"
                " DO UPDATE SET cards_j = cards_j + excluded.cards_j, wall_j = wall_j + excluded.wall_j",
                ((day, *joules) for day, joules in more_j.items()),
            )
            for job in running:
                self._update_job(job)

    def energy_j(self, days: int) -> dict[str, tuple[float, float]]:
        """Returns the energy of the latest days, at the cards and at the wall."""
        rows = self._db.execute("SELECT * FROM energy ORDER BY day DESC LIMIT ?", (days,))
        return {day: (cards_j, wall_j) for day, cards_j, wall_j in rows}

    def setpoint(self, uid: int, subject: Sequence[str]) -> Setpoint | None:
        query = "SELECT setpoint FROM setpoints WHERE uid = ? AND subject = ?"
        row = self._db.execute(query, (uid, _dump(subject))).fetchone()
        return _load(row[0], Setpoint) if row else None

    def save_setpoint(self, uid: int, subject: Sequence[str], setpoint: Setpoint) -> None:
        with self._db:
            self._db.execute(
                "REPLACE INTO setpoints VALUES (?, ?, ?)", (uid, _dump(subject), _dump(setpoint))
            )

    def save_event(self, event: Event) -> Event:
        """Stores an event and returns it with its id. One with the id 0 is new."""
        with self._db:
            row = self._db.execute("REPLACE INTO events VALUES (?, ?)", (event.id or None, _dump(event)))
            event = msgspec.structs.replace(event, id=row.lastrowid)
            self._db.execute("DELETE FROM events WHERE id <= ?", (event.id - EVENTS_KEPT,))
        return event

    def events(self, after_id: int | None, most: int) -> list[Event]:
        """Returns the first events after an id, or without one the latest, oldest first."""
        if after_id is None:
            rows = self._db.execute("SELECT * FROM events ORDER BY id DESC LIMIT ?", (most,)).fetchall()[::-1]
        else:
            query = "SELECT * FROM events WHERE id > ? ORDER BY id LIMIT ?"
            rows = self._db.execute(query, (after_id, most)).fetchall()
        return [msgspec.structs.replace(_load(event, Event), id=event_id) for event_id, event in rows]
