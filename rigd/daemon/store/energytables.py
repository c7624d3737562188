"""The energy of the rig and of each job, by local day. Its writes are part of the caller's transaction."""

import sqlite3
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import astuple

from rigd.model.config import J_PER_KWH
from rigd.model.energy import Used

_SUMS = "sum(energy_j), sum(cost), sum(unpriced_j)"


class JobDay(NamedTuple):
    day: str
    job_id: int
    uid: int
    user: str
    name: str


class Unsaved:
    def __init__(self) -> None:
        self.cards: dict[str, Used] = defaultdict(Used)
        self.wall: dict[str, Used] = defaultdict(Used)
        self.jobs: dict[JobDay, Used] = defaultdict(Used)


def add(database: sqlite3.Connection, more: Unsaved) -> None:
    for place, by_day in (("cards", more.cards), ("wall", more.wall)):
        for day, used in by_day.items():
            database.execute("INSERT OR IGNORE INTO energy (day, cards_j, wall_j) VALUES (?, 0, 0)", (day,))
            sums = ", ".join(f"{place}_{each} = {place}_{each} + ?" for each in ("j", "cost", "unpriced_j"))
            database.execute(f"UPDATE energy SET {sums} WHERE day = ?", (*astuple(used), day))
    database.executemany(
        "INSERT INTO job_energy VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (day, job_id) DO UPDATE SET"
        " energy_j = energy_j + ?6, cost = cost + ?7, unpriced_j = unpriced_j + ?8",
        ((*job_day, *astuple(used)) for job_day, used in more.jobs.items()),
    )


def reprice(database: sqlite3.Connection, first_day: str, last_day: str, price_per_kwh: float) -> None:
    """Gives all the energy of these days one price."""
    for table, energy, prefix in (
        ("energy", "cards_j", "cards_"),
        ("energy", "wall_j", "wall_"),
        ("job_energy", "energy_j", ""),
    ):
        database.execute(
            f"UPDATE {table} SET {prefix}cost = {energy} * ?, {prefix}unpriced_j = 0"
            " WHERE day BETWEEN ? AND ?",
            (price_per_kwh / J_PER_KWH, first_day, last_day),
        )


def of_jobs_within(database: sqlite3.Connection, first_day: str, last_day: str) -> dict[int, Used]:
    """Returns all the energy of each job that used some on these days."""
    rows = database.execute(
        f"SELECT job_id, {_SUMS} FROM job_energy GROUP BY job_id HAVING max(day BETWEEN ? AND ?)",
        (first_day, last_day),
    )
    return {job_id: Used(*sums) for job_id, *sums in rows}


def days(database: sqlite3.Connection) -> dict[str, tuple[Used, Used]]:
    """Returns each day's energy at the cards and at the wall."""
    rows = database.execute(
        "SELECT day, cards_j, cards_cost, cards_unpriced_j, wall_j, wall_cost, wall_unpriced_j FROM energy"
    )
    return {day: (Used(*figures[:3]), Used(*figures[3:])) for day, *figures in rows}


def by_user(database: sqlite3.Connection, first_day: str, last_day: str) -> dict[int, tuple[str, Used]]:
    query = f"SELECT uid, user, {_SUMS} FROM job_energy WHERE day BETWEEN ? AND ? GROUP BY uid"
    return {uid: (user, Used(*sums)) for uid, user, *sums in database.execute(query, (first_day, last_day))}


def by_job(
    database: sqlite3.Connection, first_day: str, last_day: str, most: int
) -> dict[int, tuple[str, str, Used]]:
    """Returns the user, name and energy of the jobs that have used most, by their ids."""
    rows = database.execute(
        f"SELECT job_id, user, name, {_SUMS} FROM job_energy WHERE day BETWEEN ? AND ?"
        " GROUP BY job_id ORDER BY 4 DESC LIMIT ?",
        (first_day, last_day, most),
    )
    return {job_id: (user, name, Used(*sums)) for job_id, user, name, *sums in rows}
