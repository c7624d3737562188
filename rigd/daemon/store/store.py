"""Reads and writes the records. Each method is one transaction."""

import itertools
import logging
import os
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import msgspec

from rigd.base import text
from rigd.daemon.store import energytables, schema
from rigd.daemon.store.dbfile import DatabaseFile
from rigd.daemon.store.rowtext import DamagedRecord, dump, dump_job, dump_order, load, readable
from rigd.daemon.store.steadyclock import ClockMark, SteadyClock
from rigd.errors import EXIT_NOT_RUN
from rigd.model.energy import Caution, Outage, Vitals
from rigd.model.events import Outbox
from rigd.model.health import Ledger
from rigd.model.history import Repricings
from rigd.model.jobs import Job, Order, Profile
from rigd.model.logbook import Logbook
from rigd.model.powermemory import PowerMemory
from rigd.model.probes import Results
from rigd.model.report import ReportSent
from rigd.model.tuning import Setpoint

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("rigd")

PROFILES_PER_USER = 200
SPARE_BYTES = 2**28  # With less free space than this, the history leaves the rest to the jobs.
_RECORD_NAMES: dict[type, str] = {
    Caution: "caution",
    ClockMark: "clock",
    Ledger: "ledger",
    Logbook: "logbook",
    Outage: "outage",
    Outbox: "outbox",
    PowerMemory: "power",
    ReportSent: "report",
    Repricings: "repricings",
    Results: "results",
    Vitals: "vitals",
}


def _load_job(job_id: int, stored: str) -> Job:
    """Returns a job's record, or one that stands in for it if that cannot be read."""
    try:
        return load(stored, Job)
    except DamagedRecord as error:
        unknown = Job(
            id=job_id, name="unknown", user="unknown", uid=0, command=None, cwd=None, submitted_unix_s=0
        )
        return _as_lost(unknown, error)


def _as_lost(job: Job, error: Exception) -> Job:
    return msgspec.structs.replace(
        job, state="lost", exit_code=EXIT_NOT_RUN, reason=text.printable(str(error))
    )


def _token(uid: int, token: str | None) -> str | None:
    return token and f"{uid} {token}"


class Store:
    def __init__(self, path: Path | None, boot_id: str = "") -> None:
        """Opens the database, or without a path makes an empty one in memory."""
        self.troubles: dict[str, str] = {}  # what could not be stored when last tried, and why
        self._is_damaged = False  # True once a write has met damage, which other writes may miss.
        self.unreadable: list[str] = []  # These rows were found damaged at the start.
        # Beside the database, so that ids are not reused even after that was lost or restored.
        self._last_id_file = path.with_name("last-job-id") if path else Path(os.devnull)
        last_id = 0
        with suppress(OSError, ValueError):
            last_id = int(self._last_id_file.read_text())
        self._file = DatabaseFile(path, has_had_jobs=last_id > 0) if path else None
        self._db = self._file.connection if self._file else schema.in_memory()
        row = self._db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'").fetchone()
        self.last_job_id: int = max(last_id, row[0] if row else 0)
        self._saved: dict[type, bytes] = {}
        self._lost: dict[int, Job] = {}  # These open jobs cannot be read, and their rows are left alone.
        latest = self._db.execute("SELECT max(ended_steady_s) FROM jobs WHERE ended").fetchone()[0]
        self.clock = SteadyClock(boot_id, self.record(ClockMark), latest or 0)

    def close(self) -> None:
        self._db.close()

    def look_after_file(self) -> bool:
        """Call it in each pass. Returns True if the file had been deleted, and has been written again."""
        was_gone = False
        if self._file:
            with self.attempting("the database's file"):
                try:
                    if self._file.is_gone:
                        self._file.write_again()
                        self._db, was_gone = self._file.connection, True
                        self._save_last_id()
                    self._file.checkpoint_if_due()
                except OSError as error:
                    raise sqlite3.OperationalError(error.strerror) from None
        return was_gone

    @contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        """Notes a failed write and goes on, so that caps and quarantines hold even on a full disk."""
        try:
            yield
        except sqlite3.Error as error:
            if what not in self.troubles:
                log.warning("cannot store %s: %s", what, error)
            self.troubles[what] = str(error)
            self._is_damaged |= type(error) is sqlite3.DatabaseError
        else:
            self.troubles.pop(what, None)

    def forget_troubles_if_writable(self) -> None:
        """Clears the troubles once a write works, since some of the failed ones are never tried again."""
        if self.troubles and not self._is_damaged:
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

    @property
    def is_short_of_space(self) -> bool:
        with suppress(OSError):
            return not self._file or shutil.disk_usage(self._last_id_file.parent).free < SPARE_BYTES
        return True

    def add_jobs(self, jobs: Sequence[tuple[Job, Order]]) -> None:
        """Stores all of these jobs or none. Their ids have to follow `last_job_id`."""
        with self._db:
            self._db.executemany(
                "INSERT INTO jobs VALUES (?, 0, ?, ?, NULL, ?, 0)",
                (
                    (job.id, dump_job(job), dump_order(order), _token(order.caller.uid, order.request.token))
                    for job, order in jobs
                ),
            )
        self.last_job_id = jobs[-1][0].id
        self._save_last_id()

    def _save_last_id(self) -> None:
        with (
            suppress(OSError),
            open(os.open(self._last_id_file, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file,
        ):
            file.write(f"{self.last_job_id:<20}")

    def submitted(self, uid: int, token: str | None) -> list[int]:
        """Returns the ids of the jobs that this very request has made already."""
        rows = self._db.execute("SELECT id FROM jobs WHERE token = ? ORDER BY id", (_token(uid, token),))
        return [job_id for (job_id,) in rows]

    def save_jobs(self, jobs: Iterable[tuple[Job, Order | None]]) -> None:
        """Stores each job, and its order where that is given."""
        with self._db:
            for job, order in jobs:
                self._update_job(job)
                if order:
                    self._db.execute(
                        "UPDATE jobs SET job_order = ? WHERE id = ?", (dump_order(order), job.id)
                    )

    def _update_job(self, job: Job) -> None:
        self._db.execute(
            "UPDATE jobs SET ended = ?, ended_steady_s = ?, has_run = ?, job = ? WHERE id = ?",
            (job.ended, self.clock.now_s() if job.ended else None, job.has_run, dump_job(job), job.id),
        )

    def set_costs(self, costs: Mapping[int, float | None], currency: str) -> None:
        with self._db:
            self._db.executemany(
                "UPDATE jobs SET job = json_set(job, '$.cost', ?, '$.currency', ?)"
                " WHERE id = ? AND json_valid(job)",
                ((cost, currency, job_id) for job_id, cost in costs.items()),
            )

    def order(self, job_id: int) -> Order:
        return load(
            self._db.execute("SELECT job_order FROM jobs WHERE id = ?", (job_id,)).fetchone()[0], Order
        )

    def expired_jobs(self, keep: int, keep_s: float) -> Iterator[int]:
        """Returns the jobs that ended longer ago than this, or are not among the latest `keep` of their kind.

        Those that ran and those that never did are counted apart, so that neither can push out the other.
        """
        of_kind = "FROM jobs WHERE ended AND has_run = ?"
        for has_run in (False, True):
            beyond = f"SELECT ended_steady_s {of_kind} ORDER BY ended_steady_s DESC LIMIT 1 OFFSET ?"
            row = self._db.execute(beyond, (has_run, keep)).fetchone()
            until_s = max(self.clock.now_s() - keep_s, row[0] if row else 0)
            query = f"SELECT id {of_kind} AND ended_steady_s <= ? ORDER BY ended_steady_s"
            yield from (job_id for (job_id,) in self._db.execute(query, (has_run, until_s)))

    def delete_jobs(self, job_ids: Sequence[int]) -> None:
        with self._db:
            self._db.executemany("DELETE FROM jobs WHERE id = ?", ((job_id,) for job_id in job_ids))

    def job(self, job_id: int) -> Job | None:
        row = self._db.execute("SELECT job FROM jobs WHERE id = ?", (job_id,)).fetchone()
        return self._lost.get(job_id) or (_load_job(job_id, row[0]) if row else None)

    def open_jobs(self) -> list[tuple[Job, Order]]:
        found = []
        for job_id, job, order in self._db.execute(
            "SELECT id, job, job_order FROM jobs WHERE NOT ended ORDER BY id"
        ):
            try:
                found.append((load(job, Job), load(order, Order)))
            except DamagedRecord as error:
                self._lost[job_id] = _as_lost(_load_job(job_id, job), error)
                self.unreadable.append(f"job {job_id}")
        return found

    def ended_jobs(self, most: int | None) -> Iterator[Job]:
        """Returns the jobs that have ended latest. They are decoded as they are taken."""
        query = "SELECT id, job FROM jobs WHERE ended ORDER BY ended_steady_s DESC, id DESC LIMIT ?"
        rows = self._db.execute(query, (-1 if most is None else most,)).fetchall()
        return itertools.chain(self._lost.values() if most != 0 else (), itertools.starmap(_load_job, rows))

    def jobs_ended_within(self, seconds: float, most: int) -> tuple[list[Job], dict[str, int]]:
        """Returns the latest of these jobs, with failures before the others, and the count of each state."""
        # The steady clock leaves out part of any downtime, so the index finds a few jobs too many.
        query = (
            "SELECT id, json_extract(job, '$.state'), json_extract(job, '$.ended_unix_s') FROM jobs"
            " WHERE ended AND ended_steady_s >= ? AND json_valid(job)"
        )
        rows = self._db.execute(query, (self.clock.now_s() - seconds,)).fetchall()
        since_unix_s = time.time() - seconds
        found = sorted((at, job_id, state) for job_id, state, at in rows if (at or 0) >= since_unix_s)
        chosen = sorted(found, key=lambda each: each[2] not in ("succeeded", "cancelled"))[-most:]
        jobs = (self.job(job_id) for _, job_id, _ in sorted(chosen))
        return list(filter(None, jobs)), dict(Counter(state for _, _, state in found))

    def save_profile(self, uid: int, profile: Profile) -> None:
        with self._db:
            self._db.execute("REPLACE INTO profiles VALUES (?, ?, ?)", (profile.job_id, uid, dump(profile)))
            self._db.execute(
                "DELETE FROM profiles WHERE job_id IN"
                " (SELECT job_id FROM profiles WHERE uid = ? ORDER BY job_id DESC LIMIT -1 OFFSET ?)",
                (uid, PROFILES_PER_USER),
            )

    def profiles(self, uid: int) -> list[Profile]:
        """Returns what a user's jobs measured, the latest first."""
        rows = self._db.execute(
            "SELECT job_id, profile FROM profiles WHERE uid = ? ORDER BY job_id DESC", (uid,)
        )
        return [profile for _, profile in readable(rows, Profile)]

    def record(self, kind: type[T]) -> T | None:
        row = self._db.execute("SELECT record FROM records WHERE name = ?", (_RECORD_NAMES[kind],)).fetchone()
        try:
            return load(row[0], kind) if row else None
        except DamagedRecord:
            if (label := f"the record `{_RECORD_NAMES[kind]}`") not in self.unreadable:
                self.unreadable.append(label)
            return None

    def save_record(self, record: msgspec.Struct) -> None:
        """Stores one of the records in _RECORD_NAMES if it has changed."""
        if (content := msgspec.msgpack.encode(record, enc_hook=str)) != self._saved.get(type(record)):
            with self._db:
                self._replace_record(record)
            self._saved[type(record)] = content

    def _replace_record(self, record: object) -> None:
        self._db.execute("REPLACE INTO records VALUES (?, ?)", (_RECORD_NAMES[type(record)], dump(record)))

    def save_vitals(self, vitals: Vitals, more: energytables.Unsaved, running: Sequence[Job]) -> None:
        """Stores all three in one transaction, so that after a crash no joule is counted twice."""
        with self._db:
            self._replace_record(vitals)
            energytables.add(self._db, more)
            for job in running:
                self._update_job(job)

    def run(
        self, function: Callable[Concatenate[sqlite3.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls a function of energytables.py, eventtable.py or historytables.py in one transaction."""
        with self._db:
            return function(self._db, *args, **kwargs)

    def setpoint(self, uid: int, subject: Sequence[str]) -> Setpoint | None:
        query = "SELECT uid, setpoint FROM setpoints WHERE uid = ? AND subject = ?"
        return dict(readable(self._db.execute(query, (uid, dump(subject))), Setpoint)).get(uid)

    def save_setpoint(self, uid: int, subject: Sequence[str], setpoint: Setpoint) -> None:
        with self._db:
            self._db.execute("REPLACE INTO setpoints VALUES (?, ?, ?)", (uid, dump(subject), dump(setpoint)))
