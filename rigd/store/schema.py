"""Opens the database and brings it up to this version's schema."""

import sqlite3
from pathlib import Path

from rigd.errors import RigError

# Entry N takes the schema from version N to N + 1. A released entry is never edited.
MIGRATIONS = (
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
)


def connect(path: Path) -> sqlite3.Connection:
    path.touch(mode=0o600)  # it holds users' environments
    database = sqlite3.connect(path)
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise RigError(
            f"{path} has schema version {version}, and this rigd knows up to {len(MIGRATIONS)}.",
            "Upgrade rigd, or give another --state-dir.",
        )
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = FULL")  # rigs lose power
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        database.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
    return database
