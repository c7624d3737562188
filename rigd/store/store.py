"""Reads and writes the records. Each method is one transaction."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from rigd.model.energy import Outage, Vitals
from rigd.model.events import Event
from rigd.model.health import Ledger
from rigd.model.jobs import Job, Order, Profile
from rigd.model.power import Loans
from rigd.model.probes import Results
from rigd.model.tuning import Setpoint
from rigd.model.values import PowerLimit
from rigd.store import schema

T = TypeVar("T")

PROFILES_PER_USER = 200
EVENTS_KEPT = 10_000
_RECORD_NAMES: dict[type, str] = {
    Ledger: "ledger",
    Loans: "loans",
    Outage: "outage",
    Results: "results",
    Vitals: "vitals",
}


# Through the standard library, whose JSON can carry arguments and paths that are not UTF-8.
def _dump(record: object) -> str:
    return json.dumps(msgspec.to_builtins(record))


def _load(stored: str, record: type[T]) -> T:
    return msgspec.convert(json.loads(stored), record)


class Store:
    def __init__(self, path: Path) -> None:
        self._db = schema.connect(path)
        self._saved: dict[type, bytes] = {}

    def close(self) -> None:
        self._db.close()

    def add_job(self, job: Job, order: Order) -> Job:
        """Returns the job with its id."""
        with self._db:
            row = self._db.execute("INSERT INTO jobs VALUES (NULL, 0, '', ?)", (_dump(order),))
            job = msgspec.structs.replace(job, id=row.lastrowid)
            self._db.execute("UPDATE jobs SET job = ? WHERE id = ?", (_dump(job), job.id))
        return job

    def save_job(self, job: Job, order: Order | None = None) -> None:
        with self._db:
            self._update_job(job)
            if order:
                self._db.execute("UPDATE jobs SET job_order = ? WHERE id = ?", (_dump(order), job.id))

    def _update_job(self, job: Job) -> None:
        self._db.execute("UPDATE jobs SET ended = ?, job = ? WHERE id = ?", (job.ended, _dump(job), job.id))

    def job(self, job_id: int) -> Job | None:
        row = self._db.execute("SELECT job FROM jobs WHERE id = ?", (job_id,)).fetchone()
        return _load(row[0], Job) if row else None

    def open_jobs(self) -> list[tuple[Job, Order]]:
        rows = self._db.execute("SELECT job, job_order FROM jobs WHERE NOT ended ORDER BY id")
        return [(_load(job, Job), _load(order, Order)) for job, order in rows]

    def ended_jobs(self, most: int | None) -> list[Job]:
        """The latest first."""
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
        """The latest first."""
        rows = self._db.execute("SELECT profile FROM profiles WHERE uid = ? ORDER BY job_id DESC", (uid,))
        return [_load(profile, Profile) for (profile,) in rows]

    def limits(self) -> dict[str, PowerLimit]:
        return {card: PowerLimit(limit) for card, limit in self._db.execute("SELECT * FROM limits")}

    def replace_limits(self, limits: Mapping[str, PowerLimit]) -> None:
        with self._db:
            self._db.execute("DELETE FROM limits")
            self._db.executemany("INSERT INTO limits VALUES (?, ?)", limits.items())

    def record(self, kind: type[T]) -> T | None:
        row = self._db.execute("SELECT record FROM records WHERE name = ?", (_RECORD_NAMES[kind],)).fetchone()
        return _load(row[0], kind) if row else None

    def save_record(self, record: Ledger | Loans | Outage | Results) -> None:
        """Nothing is written while it stays the same."""
        if (content := msgspec.msgpack.encode(record)) != self._saved.get(type(record)):
            with self._db:
                self._replace_record(record)
            self._saved[type(record)] = content

    def _replace_record(self, record: object) -> None:
        self._db.execute("REPLACE INTO records VALUES (?, ?)", (_RECORD_NAMES[type(record)], _dump(record)))

    def save_vitals(
        self, vitals: Vitals, more_j: Mapping[str, tuple[float, float]], running: Sequence[Job]
    ) -> None:
        """Together, so that after a crash no joule is counted twice."""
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
        """The latest days, at the cards and at the wall."""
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
        """An event with id 0 is new, and is returned with its id."""
        with self._db:
            row = self._db.execute("REPLACE INTO events VALUES (?, ?)", (event.id or None, _dump(event)))
            event = msgspec.structs.replace(event, id=row.lastrowid)
            self._db.execute("DELETE FROM events WHERE id <= ?", (event.id - EVENTS_KEPT,))
        return event

    def events(self, after_id: int | None, most: int) -> list[Event]:
        """The first ones after an id, or else the latest; oldest first."""
        if after_id is None:
            rows = self._db.execute("SELECT * FROM events ORDER BY id DESC LIMIT ?", (most,)).fetchall()[::-1]
        else:
            query = "SELECT * FROM events WHERE id > ? ORDER BY id LIMIT ?"
            rows = self._db.execute(query, (after_id, most)).fetchall()
        return [msgspec.structs.replace(_load(event, Event), id=event_id) for event_id, event in rows]
