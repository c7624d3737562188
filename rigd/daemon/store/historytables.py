"""The frames of the history, in a table for each tier. Its writes are part of the caller's transaction.

A row's id is its boot's number and its start in that boot, so rows are appended in order and need no index.
A frame is stored as MessagePack, compressed with zlib.
"""

import itertools
import sqlite3
import zlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import astuple

from rigd.model.energy import Used
from rigd.model.history import Boot, BudgetRecord, CardRecord, Frame
from rigd.policy.history import merging
from rigd.policy.history.tiers import STEPS_S

END_S = 2**32  # No boot lasts this long.

Row = tuple[int, bytes]  # A frame's start in its boot, and the stored frame.


class _Stored(Struct, array_like=True, gc=False):
    seconds: int
    cards: dict[int, Raw]  # By position in the boot's UUIDs. Only the cards that are asked for are decoded.
    circuits: dict[str, BudgetRecord]
    psus: dict[str, BudgetRecord]
    cards_used: tuple[float, float, float]
    wall_used: tuple[float, float, float]


_decode_stored = msgspec.msgpack.Decoder(_Stored).decode
_decode_card = msgspec.msgpack.Decoder(CardRecord).decode


def encode(frame: Frame, boot: Boot) -> bytes:
    """Adds any new card to the boot, which therefore has to be stored with the frame."""
    boot.uuids += sorted(frame.cards.keys() - boot.uuids)
    cards = {position: frame.cards[uuid] for position, uuid in enumerate(boot.uuids) if uuid in frame.cards}
    fields = (
        frame.seconds,
        cards,
        frame.circuits,
        frame.psus,
        astuple(frame.cards_used),
        astuple(frame.wall_used),
    )
    return zlib.compress(msgspec.msgpack.encode(fields))


def decode(content: bytes, boot: Boot, wanted: Collection[str] | None = None) -> Frame:
    """Returns the frame with the wanted cards, or with all. A damaged one is empty, and so shows as a gap."""
    with suppress(zlib.error, msgspec.DecodeError, IndexError, TypeError):
        stored, uuids = _decode_stored(zlib.decompress(content)), boot.uuids
        cards = {
            uuids[position]: _decode_card(card)
            for position, card in stored.cards.items()
            if wanted is None or uuids[position] in wanted
        }
        used = Used(*stored.cards_used), Used(*stored.wall_used)
        return Frame(stored.seconds, cards, stored.circuits, stored.psus, *used)
    return Frame()


def boots(database: sqlite3.Connection) -> list[Boot]:
    found = []
    for (stored,) in database.execute("SELECT boot FROM history_boots ORDER BY number"):
        with suppress(msgspec.DecodeError, TypeError):
            found.append(msgspec.json.decode(stored, type=Boot))
    return found


def save_boot(database: sqlite3.Connection, boot: Boot) -> None:
    database.execute("REPLACE INTO history_boots VALUES (?, ?)", (boot.number, msgspec.json.encode(boot)))


def next_boot_number(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT coalesce(max(number), 0) + 1 FROM history_boots").fetchone()[0])


def rows(database: sqlite3.Connection, step_s: int, boot: Boot, start_s: int, end_s: int) -> list[Row]:
    """Returns the rows that start in this period of the boot."""
    return database.execute(
        f"SELECT id - ?1, frame FROM history_{step_s} WHERE id >= ?1 + ?2 AND id < ?1 + ?3 ORDER BY id",
        (boot.number * END_S, max(0, start_s), min(end_s, END_S)),
    ).fetchall()


def has_rows(database: sqlite3.Connection, step_s: int, boot: Boot, start_s: int, end_s: int) -> bool:
    query = f"SELECT 1 FROM history_{step_s} WHERE id >= ?1 + ?2 AND id < ?1 + ?3"
    return bool(database.execute(query, (boot.number * END_S, max(0, start_s), end_s)).fetchone())


def oldest(database: sqlite3.Connection, step_s: int) -> tuple[int, int] | None:
    """Returns the boot's number and the start of a tier's oldest row."""
    (row_id,) = database.execute(f"SELECT min(id) FROM history_{step_s}").fetchone()
    return None if row_id is None else divmod(row_id, END_S)


def add(database: sqlite3.Connection, step_s: int, boot: Boot, more: Iterable[Row]) -> None:
    database.executemany(
        f"REPLACE INTO history_{step_s} VALUES (?, ?)",
        ((boot.number * END_S + start_s, content) for start_s, content in more),
    )


def roll_up(database: sqlite3.Connection, boot: Boot, until_s: int) -> dict[int, int]:
    """Fills each tier from the one before it, with the steps that have ended. Returns the new rows by tier.

    It goes on from what is stored, so nothing has to be remembered across a crash.
    """
    added, base = {}, boot.number * END_S
    for finer_s, step_s in itertools.pairwise(STEPS_S):
        query = f"SELECT max(id) - ?1 FROM history_{step_s} WHERE id >= ?1 AND id < ?1 + ?2"
        (last_s,) = database.execute(query, (base, END_S)).fetchone()
        due = rows(
            database, finer_s, boot, 0 if last_s is None else last_s + step_s, until_s // step_s * step_s
        )
        merged = [
            (start_s, encode(merging.merge([decode(content, boot) for _, content in group]), boot))
            for start_s, group in _by_step(due, step_s)
        ]
        add(database, step_s, boot, merged)
        added[step_s] = len(merged)
    return added


def _by_step(finer: Sequence[Row], step_s: int) -> Iterable[tuple[int, Iterable[Row]]]:
    return itertools.groupby(finer, lambda row: row[0] // step_s * step_s)


def delete_oldest(database: sqlite3.Connection, step_s: int, before: tuple[int, int], most: int) -> None:
    """Deletes rows that have ended before this second of the boot with this number."""
    table, (number, second) = f"history_{step_s}", before
    # Readings are no secret, and overwriting the freed pages would write as much again.
    (was_secure,) = database.execute("PRAGMA secure_delete").fetchone()
    database.execute("PRAGMA secure_delete = FAST")
    try:
        database.execute(
            f"DELETE FROM {table} WHERE id IN (SELECT id FROM {table} WHERE id < ? ORDER BY id LIMIT ?)",
            (number * END_S + second // step_s * step_s, most),
        )
    finally:
        database.execute(f"PRAGMA secure_delete = {('OFF', 'ON', 'FAST')[was_secure]}")
