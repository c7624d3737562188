"""The table of events. Its writes are part of the caller's transaction."""

import itertools
import sqlite3
from contextlib import closing

from msgspec.structs import replace

from rigd.daemon.store.rowtext import dump, readable
from rigd.model.events import Event, EventFilter

# This many are kept of each group, so that no flood of jobs pushes the faults out.
EVENTS_KEPT = 10_000
_OTHERS, _OF_WAITING_JOBS, _OF_STARTED_JOBS = _GROUPS = range(3)
PRUNED_EVERY = 64


def save(database: sqlite3.Connection, event: Event) -> Event:
    """Stores an event and returns it with its id. One with the id 0 is new."""
    group = _OTHERS if event.kind != "job" else _OF_STARTED_JOBS if event.gpus else _OF_WAITING_JOBS
    row = database.execute(
        "REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?)",
        (event.id or None, dump(event), group, event.kind, event.last_unix_s, event.is_fault),
    )
    event = replace(event, id=row.lastrowid)
    if event.id % PRUNED_EVERY == 0:
        database.executemany(
            "DELETE FROM events WHERE retention_group = ?1 AND id <="
            " (SELECT id FROM events WHERE retention_group = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)",
            ((each, EVENTS_KEPT) for each in _GROUPS),
        )
    return event


def find(database: sqlite3.Connection, after_id: int | None, most: int, wanted: EventFilter) -> list[Event]:
    """Returns the first events after an id, or without one the latest. The oldest comes first."""
    where, values = _narrow(wanted)
    order = "DESC" if after_id is None else "ASC"
    query = f"SELECT id, event FROM events WHERE id > ? AND {where} ORDER BY id {order}"
    with closing(database.execute(query, (after_id or 0, *values))) as rows:
        events = (replace(event, id=event_id) for event_id, event in readable(rows, Event))
        return sorted(
            itertools.islice(filter(wanted.matches_subject, events), most), key=lambda each: each.id
        )


def count_faults(database: sqlite3.Connection, since_unix_s: float) -> int:
    query = "SELECT count(*) FROM events WHERE is_fault AND last_unix_s >= ?"
    return int(database.execute(query, (since_unix_s,)).fetchone()[0])


def _narrow(wanted: EventFilter) -> tuple[str, list[object]]:
    """Returns the filter as SQL. For jobs and cards it only searches the text, which spares most decoding."""
    conditions, values = ["1"], list[object]()
    if wanted.since_unix_s is not None:
        conditions.append("last_unix_s >= ?")
        values.append(wanted.since_unix_s)
    if wanted.only_faults:
        conditions.append("is_fault")
    if wanted.kinds:
        conditions.append(f"kind IN ({', '.join('?' * len(wanted.kinds))})")
        values += wanted.kinds
    job_words = [] if wanted.job_id is None else [f'"job_id": {wanted.job_id},', '"job_ranges": [[']
    for words in filter(None, ([*wanted.uuids, *wanted.bus_ids], job_words)):
        conditions.append(f"({' OR '.join(['instr(event, ?)'] * len(words))})")
        values += words
    return " AND ".join(conditions), values
