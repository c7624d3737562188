"""Converts what version 0.1.0 stored, once, so that no other module has to know its formats.

Schema 4 left rows of 0.1.0 as they were, so a database can hold both kinds. Each conversion therefore looks
at the row itself. Rows are edited as JSON, which keeps keys that the model no longer has. A damaged row
is left alone, and is reported when it is read.
"""

import json
import re
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rigd.daemon.store.rowtext import DamagedRecord, dump, load
from rigd.host.jobfolder import JobFolder
from rigd.model.cabling import Cabling, CardCabling, Spot
from rigd.model.config import Config
from rigd.model.health import Ledger
from rigd.model.power import Loans
from rigd.model.powermemory import PowerMemory
from rigd.model.readings import Suspect
from rigd.model.values import PowerLimit
from rigd.policy.cabling.resolve import Survey, address_tables, resolve
from rigd.policy.health import xids
from rigd.runtime import jobfiles

Json = dict[str, Any]
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError, DamagedRecord)
_LAUNCH_LIMIT_BYTES = 2**26
# The suspect of a quarantine, by words in its reason. The first match counts.
_SUSPECTS: dict[str, Suspect] = {
    "off the bus": "bus",
    "corrupts data": "bus",
    "power cable": "power",
    "needs a reset": "driver",
    "Xid ": "driver",
}


def convert(database: sqlite3.Connection, state_dir: Path) -> None:
    """Runs inside the migration's transaction, and writes nothing outside the database."""
    job_ids = database.execute("SELECT id FROM jobs WHERE has_run").fetchall()
    for (job_id,) in job_ids:
        (stored,) = database.execute("SELECT CAST(job AS BLOB) FROM jobs WHERE id = ?", (job_id,)).fetchone()
        with suppress(*_DAMAGE):
            if fields := _missing_job_fields(job := json.loads(stored), state_dir):
                database.execute("UPDATE jobs SET job = ? WHERE id = ?", (json.dumps(job | fields), job_id))
    records = dict(database.execute("SELECT name, record FROM records"))
    fans: frozenset[str] = frozenset()
    with suppress(*_DAMAGE):
        ledger = json.loads(records["ledger"])
        _convert_cards(ledger)
        fans = frozenset(ledger.pop("fans", ()))
        records["ledger"] = dump(ledger)
    if "power" not in records:
        records["power"] = dump(_power_memory(database, records, fans))
    if power := _with_own_places(records["power"], state_dir / "power.json"):
        records["power"] = dump(power)
    database.executemany("REPLACE INTO records VALUES (?, ?)", records.items())
    database.execute("DELETE FROM records WHERE name = 'loans'")
    database.execute("DROP TABLE limits")


def _missing_job_fields(job: Json, state_dir: Path) -> Json:
    """Returns the run time, the monotonic times and the package of a job that 0.1.0 started."""
    if job.get("started_unix_s") is None or job.get("started_monotonic_s") is not None:
        return {}
    fields: Json = {}
    if job.get("run_s") is None:
        fields["run_s"] = round(max(0, (job["ended_unix_s"] or time.time()) - job["started_unix_s"]), 3)
    if job["state"] == "running":
        offset_s = time.monotonic() - time.time()
        fields["started_monotonic_s"] = job["started_unix_s"] + offset_s
        if job["metered_unix_s"] and job.get("metered_monotonic_s") is None:
            fields["metered_monotonic_s"] = job["metered_unix_s"] + offset_s
        fields["package"] = _package(JobFolder(state_dir / "jobs", job["id"], job["attempt"], job["uid"]))
    return fields


def _package(folder: JobFolder) -> str | None:
    """Returns the name of the copy of rigd that a job imports, which is first on its PYTHONPATH."""
    # A supervisor that is starting renames its ticket, so the ticket is tried first.
    for name in (*(name for name in folder.names() if name.startswith("ticket-")), jobfiles.LAUNCH):
        if file := folder.open_file(name):
            with file, suppress(*_DAMAGE):
                python_path = json.loads(file.read(_LAUNCH_LIMIT_BYTES))["env"]["PYTHONPATH"]
                if found := re.search(r"/lib/([0-9a-f]{16}):", python_path):
                    return found[1]
    return None


def _convert_cards(ledger: Json) -> None:
    """Gives each card its own place, and each quarantine the Xid and suspect that its reason names."""
    is_all_old = "fans" in ledger  # Only 0.1.0 wrote this key.
    removed = (each["removed"] for each in ledger.get("accepted", {}).values() if each["removed"])
    for card in (*ledger["cards"].values(), *removed):
        card["place"] = card["place"] and _own_place(card["place"], card["identity"]["bus_id"], is_all_old)
        if (hold := card["quarantine"]) and not (hold.get("xid") or hold.get("suspect")):
            if hold["check"] == "fatal_xid" and (found := re.match(r"Xid ([0-9]+),", hold["reason"])):
                hold["xid"] = int(found[1])
            suspects = (suspect for words, suspect in _SUSPECTS.items() if words in hold["reason"])
            hold["suspect"] = "bus" if hold.get("xid") == xids.FELL_OFF else next(suspects, None)


def _own_place(place: str, bus_id: str, is_old: bool = False) -> str:
    """Adds a card's device number where 0.1.0 gave all the cards on one bridge the bridge's place."""
    number = f"/{bus_id[-4:]}"
    is_shared = place != bus_id and number != "/00.0"
    return place + number if is_shared and (is_old or not place.endswith(number)) else place


def _power_memory(database: sqlite3.Connection, records: dict[str, str], fans: frozenset[str]) -> PowerMemory:
    """Returns what 0.1.0 kept in a table and two records. With revision 0, any power.json outranks it."""
    limits = load(dump(dict(database.execute("SELECT * FROM limits"))), dict[str, PowerLimit])
    memory = PowerMemory(limits=limits, fans=fans)
    with suppress(*_DAMAGE):
        memory = replace(memory, loans=load(records["loans"], Loans))
    with suppress(*_DAMAGE):
        known = sorted(load(records["ledger"], Ledger).cards.values(), key=lambda card: card.identity.bus_id)
        cards = {
            card.identity.uuid: CardCabling(Spot(card.identity.uuid, card.identity.bus_id, card.place, order))
            for order, card in enumerate(known)
            if card.place
        }
        memory = replace(memory, cabling=Cabling(cards))
    return memory


def _with_own_places(stored: str, file: Path) -> Json | None:
    """Returns the newer of the power record and power.json with its places converted, if any need that.

    The result has a higher revision than both, so the daemon writes it to power.json as it starts.
    """
    contents, copies = [stored], []
    with suppress(OSError, UnicodeError):
        contents.insert(0, file.read_text())  # It wins a tie, as in PowerFile.
    for content in contents:
        with suppress(DamagedRecord):
            if load(content, PowerMemory).limits is not None:
                copies.append(json.loads(content))
    with suppress(*_DAMAGE):
        newest: Json = max(copies, key=lambda copy: copy["revision"])
        spots = [card["spot"] for card in newest["cabling"]["cards"].values()]
        if any(spot["place"] != _own_place(spot["place"], spot["bus_id"]) for spot in spots):
            for spot in spots:
                spot["place"] = _own_place(spot["place"], spot["bus_id"])
            return newest | {"revision": newest["revision"] + 1}
    return None


def first_cabling(config: Config, spots: Sequence[Spot], memory: Cabling) -> Cabling:
    """Reads the configuration against the cards where 0.1.0 last saw them, unless the file is newer.

    This part of the conversion needs a valid configuration and today's cards, so it cannot run with the rest.
    """
    earlier = [card.spot for card in memory.cards.values()]
    new_addresses = {spot.bus_id for spot in spots if spot.uuid in memory.cards}
    new_addresses -= {spot.bus_id for spot in earlier}
    if not earlier or any(new_addresses.intersection(table) for table in address_tables(config).values()):
        return Cabling()
    return resolve(config, Survey(earlier), Cabling()).memory
