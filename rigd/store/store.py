"""Reads and writes the records. Each method is one transaction."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from rigd.model.jobs import Job, Order, Profile
from rigd.model.values import PowerLimit
from rigd.store import schema

T = TypeVar("T")

PROFILES_PER_USER = 200


# Through the standard library, whose JSON can carry arguments and paths that are not UTF-8.
def _dump(record: object) -> str:
    return json.dumps(msgspec.to_builtins(record))


def _load(stored: str, record: type[T]) -> T:
    return msgspec.convert(json.loads(stored), record)


class Store:
    def __init__(self, path: Path) -> None:
        self._db = schema.connect(path)

    def close(self) -> None:
        self._db.close()

    def add_job(self, job: Job, order: Order) -> Job:
        """Returns the job with its id."""
        with self._db:
            row = self._db.execute("INSERT INTO jobs VALUES (NULL, 0, '', ?)", (_dump(order),))
            job = msgspec.structs.replace(job, id=row.lastrowid)
            self._db.execute("UPDATE jobs SET job = ? WHERE id = ?", (_dump(job), job.id))
        return job

    def save_job(self, job: Job) -> None:
        with self._db:
            self._db.execute(
                "UPDATE jobs SET ended = ?, job = ? WHERE id = ?", (job.ended, _dump(job), job.id)
            )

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
