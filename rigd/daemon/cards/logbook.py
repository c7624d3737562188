"""Keeps the logbook of cards and slots."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from rigd.base import text
from rigd.daemon.store.store import Store
from rigd.model.cabling import Spot
from rigd.model.cards import Card
from rigd.model.health import GRAVITY, Finding
from rigd.model.links import LinkResult, Segment
from rigd.model.logbook import CardPast, Logbook, LogbookEntry
from rigd.model.readings import Sighting
from rigd.policy.cabling.moves import has_moved
from rigd.policy.health import repairs, repeats
from rigd.policy.links.pcie import place_of

KEPT_OF_A_KIND = 40  # So many are kept for each card and each kind of entry or of fault.
SAME_FAULT_WITHIN_S = 3600  # A finding that returns sooner is still the same fault.
_FIRST_SEEN = "first seen"


def _slot_words(seen: Sighting) -> str:
    if seen.slot is None or len(seen.slot.path) < 2:
        return seen.bus_id
    return f"slot {seen.slot.name}" if seen.slot.name else f"port {seen.slot.path[-2].bus_id}"


class LogbookKeeper:
    def __init__(self, store: Store, boot_id: str) -> None:
        self._book = store.record(Logbook) or Logbook()
        self._store = store
        self._boot_id = boot_id
        self._is_saved = True
        self._index()
        self._found_at: dict[tuple[str, str], float] = {}  # When each card last had each fault's finding.
        self._conclusions: dict[tuple[str | None, str | None], dict[str, str | None]] = {}

    def follow_moves(self, sightings: Sequence[Sighting]) -> list[Sighting]:
        """Notes where the cards are, and returns those that are in another slot than before."""
        moved, renamed = [], {}
        on_bus = sorted((seen for seen in sightings if seen.slot), key=lambda seen: seen.bus_id)
        for order, seen in enumerate(on_bus):
            if not (seen.answers and seen.uuid and seen.slot):
                continue
            spot = Spot(seen.uuid, seen.bus_id, place_of(seen.bus_id, seen.slot.path), order)
            if (before := self._book.spots.get(seen.uuid)) == spot:
                continue
            self._book.spots[seen.uuid], self._is_saved = spot, False
            if before is None or has_moved(before, spot):
                moved.append(seen)
            elif before.place != spot.place:
                renamed[before.place] = spot.place
        if renamed:
            self._set([replace(e, place=renamed.get(e.place or "", e.place)) for e in self._book.entries])
        for seen in moved:
            earlier = self._latest.get((seen.uuid, "move"))
            self._add(
                self._entry(seen, "move", f"moved here from {earlier.slot}" if earlier else _FIRST_SEEN)
            )
        return moved

    def follow_link(self, seen: Sighting, own: Segment, result: LinkResult | None) -> None:
        if own.loaded_gen and own.working_width:
            words = f"{text.link(own.loaded_gen, own.working_width)} under load"
            latest = self._latest.get((seen.uuid, "link"))
            if not latest or (latest.text, latest.place) != (words, self._place(seen)):
                self._add(self._entry(seen, "link", words))
        latest = self._latest.get((seen.uuid, "bandwidth"))
        if result and not (latest and latest.at_unix_s == result.measured_unix_s):
            words = f"{result.h2d_gb_per_s:.1f} GB/s to the card and {result.d2h_gb_per_s:.1f} from it"
            entry = self._entry(seen, "bandwidth", words, gb_per_s=result.gb_per_s)
            self._add(replace(entry, at_unix_s=result.measured_unix_s))

    def add_fault(self, seen: Sighting, fault: str, words: str, severity: str = "fail", **more: Any) -> str:
        """Returns the words, with how often this has happened if it is not the first time."""
        entry = self._entry(seen, "fault", words, fault=fault, severity=severity, **more)
        if again := repeats.recurrence(self._book.entries, entry):
            entry = replace(entry, text=f"{words}; {again}")
        self._add(entry)
        return entry.text

    def take_finding(
        self, seen: Sighting, card: Card, finding: Finding, now: float, rates_gb_per_s: tuple[float, ...]
    ) -> str | None:
        """Notes a finding once in each boot, and again after a pause. Returns the words of a new failure."""
        fault = repeats.FAULTS[finding.check]
        found_at, self._found_at[seen.bus_id, fault] = self._found_at.get((seen.bus_id, fault), now), now
        key = seen.uuid, self._place(seen), fault, self._boot_id
        entries = reversed(self._book.entries if now - found_at < SAME_FAULT_WITHIN_S else [])
        same = next((e for e in entries if (e.uuid, e.place, e.fault or e.repairs, e.boot_id) == key), None)
        same = None if same and same.repairs else same  # After a repair, the fault is a new one.
        if same and GRAVITY[same.severity or "info"] >= GRAVITY[finding.severity]:
            return None
        self._set([each for each in self._book.entries if each is not same])
        words = self.add_fault(
            seen, fault, finding.said_of(card.where), finding.severity, rates_gb_per_s=rates_gb_per_s
        )
        return words if finding.severity == "fail" else None

    def unrepaired(self, seen: Sighting) -> list[LogbookEntry]:
        """Returns the latest entry of each fault that this card's link has had in this slot."""
        latest = self._link_faults.get(seen.uuid, {}).values()
        return [each for each in latest if each.fault and each.place == self._place(seen)]

    def add_repair(self, seen: Sighting, fault: str | None, proof: str) -> None:
        self._add(self._entry(seen, "repair", proof, repairs=fault))

    def repairs_since(self, seen: Sighting, since_unix_s: float) -> list[str]:
        latest = self._link_faults.get(seen.uuid, {}).values()
        return [
            f"{repairs.verdict(each.repairs)}: {each.text}"
            for each in latest
            if each.repairs and each.at_unix_s > since_unix_s
        ]

    def moved_unix_s(self, uuid: str | None) -> float | None:
        latest = self._latest.get((uuid, "move"))
        return latest.at_unix_s if latest and latest.text != _FIRST_SEEN else None

    def stays_out(self, seen: Sighting, fault: str | None = None) -> bool:
        """Returns True if this fault, or else the card's latest, has repeated too often."""
        latest = self._latest.get((seen.uuid, "fault"))
        fault = fault or (latest.fault if latest else None)
        return bool(fault) and repeats.stays_out(
            self._book.entries, fault, seen.uuid or "", self._place(seen)
        )

    def conclusions(self, seen: Sighting) -> Mapping[str, str | None]:
        if (key := (seen.uuid, self._place(seen))) not in self._conclusions:
            self._conclusions[key] = repeats.conclusions(self._book.entries, *key)
        return self._conclusions[key]

    def past(self, seen: Sighting, card: Card) -> CardPast:
        uuid, place = seen.uuid, self._place(seen)
        entries = [e for e in self._book.entries if (uuid and e.uuid == uuid) or (place and e.place == place)]
        title = f"{card.where}, {text.model(card.model)}" if card.model else card.where
        return CardPast(card.bus_id, uuid, title, entries, repeats.with_next_step(self.conclusions(seen)))

    def save(self) -> None:
        if not self._is_saved:
            with self._store.attempting("the cards' history"):
                self._store.save_record(self._book)
                self._is_saved = True

    def _place(self, seen: Sighting) -> str | None:
        if seen.slot is None:
            latest = self._latest.get((seen.uuid, "move"))
            return latest.place if latest else None
        return place_of(seen.bus_id, seen.slot.path) if seen.slot.port_kind in ("slot", "tunnelled") else None

    def _entry(self, seen: Sighting, kind: Any, words: str, **more: Any) -> LogbookEntry:
        latest = self._latest.get((seen.uuid, "move"))
        slot = latest.slot if latest and seen.slot is None else _slot_words(seen)
        model = seen.identity.model if seen.identity else None
        return LogbookEntry(
            time.time(), kind, words, seen.uuid, model, self._place(seen), slot, self._boot_id, **more
        )

    def _add(self, entry: LogbookEntry) -> None:
        entries, key = self._book.entries, (entry.uuid, entry.kind, entry.fault)
        alike = [each for each in entries if (each.uuid, each.kind, each.fault) == key]
        oldest = alike[0] if len(alike) >= KEPT_OF_A_KIND else None
        self._set([*(each for each in entries if each is not oldest), entry])

    def _set(self, entries: list[LogbookEntry]) -> None:
        self._book.entries, self._is_saved, self._conclusions = entries, False, {}
        self._index()

    def _index(self) -> None:
        self._latest = {(each.uuid, each.kind): each for each in self._book.entries}
        # For each card, the latest entry on each kind of fault that can be repaired: the fault or its repair.
        self._link_faults: dict[str | None, dict[str, LogbookEntry]] = {}
        for each in self._book.entries:
            if (fault := each.fault or each.repairs) in repairs.REPAIRABLE:
                self._link_faults.setdefault(each.uuid, {})[fault] = each
