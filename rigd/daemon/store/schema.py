"""Opens the database and brings it up to this version's schema."""

import functools
import os
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from rigd.daemon.store import from_0_1_0
from rigd.errors import RigError

# Entry N takes the schema from version N to N + 1. A released entry is never edited. An entry is either SQL,
# with semicolons only between its statements, or a function of the database and the state folder.
MIGRATIONS: tuple[str | Callable[[sqlite3.Connection, Path], None], ...] = (
    """
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,  -- so that ids are never reused
        ended INTEGER NOT NULL,
        job TEXT NOT NULL,                     -- model.jobs.Job
        job_order TEXT NOT NULL                -- model.jobs.Order
    );
    CREATE INDEX open_jobs ON jobs (id) WHERE NOT ended;
    CREATE TABLE profiles (
        job_id INTEGER PRIMARY KEY,
        uid INTEGER NOT NULL,
        profile TEXT NOT NULL                  -- model.jobs.Profile
    );
    CREATE INDEX profiles_by_user ON profiles (uid, job_id);
    CREATE TABLE limits (
        card TEXT PRIMARY KEY,                 -- a UUID, or 'all'
        power_limit TEXT NOT NULL              -- '240 W' or '55%'
    );
    """,
    """
    CREATE TABLE events (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        event TEXT NOT NULL                    -- model.events.Event
    );
    CREATE TABLE energy (
        day TEXT PRIMARY KEY,                  -- in local time, as 2026-12-31
        cards_j REAL NOT NULL,
        wall_j REAL NOT NULL
    );
    CREATE TABLE setpoints (
        uid INTEGER NOT NULL,
        subject TEXT NOT NULL,                 -- model.jobs.Request.subject
        setpoint TEXT NOT NULL,                -- model.tuning.Setpoint
        PRIMARY KEY (uid, subject)
    );
    CREATE TABLE records (                     -- of which there is one each
        name TEXT PRIMARY KEY,
        record TEXT NOT NULL
    );
    """,
    """
    ALTER TABLE jobs ADD COLUMN ended_unix_s REAL;  -- NULL while it is open
    ALTER TABLE jobs ADD COLUMN token TEXT;         -- the user's id, and their request's token
    UPDATE jobs SET ended_unix_s = json_extract(job, '$.ended_unix_s') WHERE ended;
    CREATE INDEX ended_jobs ON jobs (ended_unix_s) WHERE ended;
    CREATE INDEX jobs_by_token ON jobs (token) WHERE token IS NOT NULL;
    """,
    """
    ALTER TABLE jobs RENAME COLUMN ended_unix_s TO ended_steady_s;  -- by steadyclock.py
    ALTER TABLE jobs ADD COLUMN has_run INTEGER NOT NULL DEFAULT 1;
    UPDATE jobs SET ended_steady_s = 0 + strftime('%s') WHERE ended_steady_s > 1 + strftime('%s');
    UPDATE jobs SET has_run = 0 WHERE json_valid(job) AND json_extract(job, '$.started_unix_s') IS NULL
        AND json_extract(job, '$.attempt') = 1;
    CREATE INDEX ended_jobs_by_kind ON jobs (has_run, ended_steady_s) WHERE ended;
    ALTER TABLE events ADD COLUMN of_waiting_job INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX events_by_kind ON events (of_waiting_job, id);
    ALTER TABLE energy ADD COLUMN cards_cost REAL NOT NULL DEFAULT 0;        -- model.energy.Used
    ALTER TABLE energy ADD COLUMN cards_unpriced_j REAL NOT NULL DEFAULT 0;
    ALTER TABLE energy ADD COLUMN wall_cost REAL NOT NULL DEFAULT 0;
    ALTER TABLE energy ADD COLUMN wall_unpriced_j REAL NOT NULL DEFAULT 0;
    UPDATE energy SET cards_unpriced_j = cards_j, wall_unpriced_j = wall_j;
    CREATE TABLE job_energy (                  -- it outlasts the jobs' records
        day TEXT NOT NULL,
        job_id INTEGER NOT NULL,
        uid INTEGER NOT NULL,
        user TEXT NOT NULL,
        name TEXT NOT NULL,
        energy_j REAL NOT NULL,
        cost REAL NOT NULL,
        unpriced_j REAL NOT NULL,
        PRIMARY KEY (day, job_id)
    );
    INSERT OR IGNORE INTO job_energy SELECT
        date(coalesce(json_extract(job, '$.metered_unix_s'), json_extract(job, '$.submitted_unix_s')),
            'unixepoch', 'localtime'),
        id, json_extract(job, '$.uid'), json_extract(job, '$.user'), json_extract(job, '$.name'),
        json_extract(job, '$.energy_j'), coalesce(json_extract(job, '$.cost'), 0),
        json_extract(job, '$.energy_j') * (json_extract(job, '$.cost') IS NULL)
        FROM jobs WHERE json_valid(job) AND json_extract(job, '$.energy_j') > 0;
    """,
    from_0_1_0.convert,
    """
    ALTER TABLE events RENAME COLUMN of_waiting_job TO retention_group;  -- by eventtable.py
    ALTER TABLE events ADD COLUMN kind TEXT;
    ALTER TABLE events ADD COLUMN last_unix_s REAL;
    ALTER TABLE events ADD COLUMN is_fault INTEGER;
    UPDATE events SET kind = json_extract(event, '$.kind'),
        last_unix_s = json_extract(event, '$.last_unix_s'),
        is_fault = json_extract(event, '$.kind')
            IN ('health', 'outage', 'cap_failed', 'heat', 'stall', 'nan', 'intruder')
        WHERE json_valid(event);
    UPDATE events SET retention_group = 2 WHERE kind = 'job' AND NOT retention_group;
    CREATE TABLE history_boots (number INTEGER PRIMARY KEY, boot BLOB NOT NULL);  -- model.history.Boot
    CREATE TABLE history_1 (id INTEGER PRIMARY KEY, frame BLOB NOT NULL);         -- by historytables.py
    CREATE TABLE history_10 (id INTEGER PRIMARY KEY, frame BLOB NOT NULL);
    CREATE TABLE history_60 (id INTEGER PRIMARY KEY, frame BLOB NOT NULL);
    CREATE TABLE history_600 (id INTEGER PRIMARY KEY, frame BLOB NOT NULL);
    CREATE TABLE history_3600 (id INTEGER PRIMARY KEY, frame BLOB NOT NULL);
    CREATE TABLE history_86400 (id INTEGER PRIMARY KEY, frame BLOB NOT NULL);
    """,
)


class Refused(RigError):
    """The database cannot be used until its file has changed."""


def damaged(path: Path, how: object) -> Refused:
    return Refused(
        f"{path} is damaged: {how}.",
        f"Copy a backup over it, or move {path.name}* aside to start without the queue and the history.",
    )


def find_damage(database: sqlite3.Connection) -> str | None:
    """Checks all but the history, whose reading from a cold disk would delay the caps after a boot."""
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'history_[0-9]*'"
    for (table,) in [("sqlite_master",), *database.execute(query).fetchall()]:
        verdict: str = database.execute("SELECT * FROM pragma_quick_check(?)", (table,)).fetchone()[0]
        if verdict != "ok":
            return verdict.splitlines()[-1]
    return None


@functools.lru_cache(maxsize=1)  # It reads much of the file, and a full disk is tried again each second.
def _check(path: Path, _changed_ns: int) -> int:
    """Returns its version. It is read-only, since closing a writer would merge the journal into it."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=0)) as database:
            damage = find_damage(database)
            version: int = database.execute("PRAGMA user_version").fetchone()[0]
    except sqlite3.OperationalError:  # the disk's fault, not the file's
        raise
    except sqlite3.DatabaseError as error:
        raise damaged(path, error) from None
    if damage:
        raise damaged(path, damage)
    return version


def connect(path: Path, has_had_jobs: bool) -> sqlite3.Connection:
    """Returns a connection that never waits for another program's lock, which would hold up the caps."""
    size_bytes = path.stat().st_size if path.exists() else None
    if size_bytes == 0 and has_had_jobs:
        raise damaged(path, "it is empty, though jobs have run here")
    if size_bytes and (version := _check(path, path.stat().st_ctime_ns)) > len(MIGRATIONS):
        raise Refused(
            f"{path} has schema version {version}, and this rigd knows up to {len(MIGRATIONS)}.",
            "Upgrade rigd, or copy an older backup over it.",
        )
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))  # it holds users' environments
    with ExitStack() as on_failure:
        database = on_failure.enter_context(closing(sqlite3.connect(path, timeout=0)))
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")  # rigs lose power
        _migrate(database, path.parent)
        on_failure.pop_all()
    return database


def in_memory() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:")
    _migrate(database, Path(os.devnull))
    return database


def _migrate(database: sqlite3.Connection, state_dir: Path) -> None:
    """Applies all migrations in one transaction, so that after a failure the old version still works."""
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version == len(MIGRATIONS):
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        for migration in MIGRATIONS[version:]:
            if isinstance(migration, str):
                for statement in migration.split(";"):
                    database.execute(statement)
            else:
                migration(database, state_dir)
        database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
