"""The cards that this rig has had, and which of them are kept from jobs."""

import time
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.cards.logbook import LogbookKeeper
from rigd.daemon.store.store import Store
from rigd.model.cards import Card
from rigd.model.health import CardMemory, Exclusion, Finding, Ledger
from rigd.model.readings import Sighting, Suspect
from rigd.policy.health import repeats, xids
from rigd.policy.links.pcie import place_of

GONE_AFTER_S = 1.9  # A card counts as lost after this, or at once if NVML says so.
EVIDENCE_S = 60  # Errors that follow within this time are added to a quarantine.


def _dismissal(seen: Sighting) -> str:
    return f"{place_of(seen.bus_id, seen.slot.path)} {seen.slot.device_id}" if seen.slot else ""


class Registry:
    def __init__(self, store: Store, inventory: Inventory, boot_id: str) -> None:
        self.ledger = store.record(Ledger) or Ledger(boot_id)
        if self.ledger.boot_id != boot_id:
            self.ledger.start_boot(boot_id)
        self.logbook = LogbookKeeper(store, boot_id)
        self.failures: dict[str, str] = {}  # by UUID: cards whose jobs have to stop, and why
        self.lost: set[str] = set()  # by bus address
        self._store = store
        self._inventory = inventory
        self._alive: set[str] = set()  # These have answered this daemon.
        self._gone_since: dict[str, float] = {}
        for card in self.ledger.cards.values():
            inventory.remember(card.identity, card.place)

    def of(self, seen: Sighting) -> CardMemory | None:
        return self.ledger.cards.get(seen.uuid or "")

    def enrol(self) -> None:
        present = [
            (seen, seen.identity) for seen in self._inventory.sightings if seen.answers and seen.identity
        ]
        for seen, identity in present:
            self._alive.add(identity.uuid)
            card = self.ledger.cards.setdefault(identity.uuid, CardMemory(identity))
            card.identity, card.place = identity, place_of(seen.bus_id, seen.slot.path if seen.slot else ())
            card.slot = seen.slot.name if seen.slot else None
        for seen in self.logbook.follow_moves(self._inventory.sightings):
            if (moved := self.of(seen)) and moved.quarantine and moved.quarantine.repeats:
                moved.quarantine = replace(moved.quarantine, repeats=self.logbook.stays_out(seen))
        uuids = {identity.uuid for _, identity in present}
        places = {self.ledger.cards[uuid].place for uuid in uuids}
        for seen in self._inventory.sightings:
            # A card whose slot holds another has been replaced, and is not missing.
            if (known := self.of(seen)) and seen.index is None and not seen.fault and known.place in places:
                self.forget(known.identity.uuid)

    def notice_losses(self, now: float, refused: Collection[str]) -> None:
        """Quarantines the cards that are gone, but not those that the driver says it will not start."""
        self.lost, since = set(), {}
        for seen in self._inventory.sightings:
            fault, known = seen.fault, self.of(seen)
            is_unlisted = seen.index is None and not fault and seen.uuid in self._alive
            driver = seen.slot.driver if seen.slot else "nvidia"
            is_handed_over = driver not in (None, "nvidia") or (driver is None and known and known.drain)
            if (fault and fault.kind in ("lost", "failed")) or (is_unlisted and not is_handed_over):
                since[seen.bus_id] = self._gone_since.get(seen.bus_id, now)
                if (fault and fault.kind == "lost") or now - since[seen.bus_id] >= GONE_AFTER_S:
                    self._lose(seen, seen.bus_id in refused)
        self._gone_since = since

    def _lose(self, seen: Sighting, is_refused: bool) -> None:
        self.lost.add(seen.bus_id)
        if seen.fault and not is_refused:
            self.quarantine(seen, "lost", seen.fault.message, seen.fault.suspect)
        elif not is_refused:
            self.quarantine(seen, "lost", "the driver no longer lists it", None if seen.slot else "bus")

    def fallen(self) -> set[str]:
        """Returns the addresses of the cards that have left the bus in this boot."""
        holds = (
            (seen.bus_id, card.quarantine) for seen in self._inventory.sightings if (card := self.of(seen))
        )
        return self.lost | {
            bus_id for bus_id, hold in holds if hold and hold.suspect == "bus" and not hold.rebooted
        }

    def quarantine(
        self,
        seen: Sighting,
        check: str,
        reason: str,
        suspect: Suspect | None,
        stops_job: bool = True,
        xid: int | None = None,
    ) -> None:
        if not (card := self.of(seen)):
            return
        if card.quarantine is None or card.quarantine.rebooted:
            fault = "lost" if xid == xids.FELL_OFF else repeats.FAULTS[check]
            counted = self.logbook.add_fault(seen, fault, reason)
            stays_out = self.logbook.stays_out(seen, fault)
            card.quarantine = Exclusion(
                "quarantined", counted, time.time(), check, xid=xid, suspect=suspect, repeats=stays_out
            )
        elif card.quarantine.suspect is None or suspect == "bus":
            card.quarantine = replace(card.quarantine, suspect=suspect)
        if stops_job:
            self.failures.setdefault(card.identity.uuid, reason)

    def take_finding(
        self, seen: Sighting, card: Card, finding: Finding, now: float, rates_gb_per_s: tuple[float, ...]
    ) -> None:
        """Notes a fault in the logbook. Since errors stop with the load, repeated ones quarantine."""
        known = self.of(seen)
        if known and known.quarantine:
            return
        counted = self.logbook.take_finding(seen, card, finding, now, rates_gb_per_s)
        is_errors = repeats.FAULTS[finding.check] == "errors"
        if known and counted and is_errors and self.logbook.stays_out(seen, "errors"):
            known.quarantine = Exclusion(
                "quarantined", counted, time.time(), "repeated", suspect="bus", repeats=True
            )

    def is_dismissed(self, seen: Sighting) -> bool:
        return not seen.answers and _dismissal(seen) in self.ledger.dismissed

    def dismiss(self, seen: Sighting) -> None:
        self.ledger.dismissed.add(_dismissal(seen))

    def undo_dismissal(self, seen: Sighting) -> None:
        self.ledger.dismissed.discard(_dismissal(seen))

    def attach(
        self, seen: Sighting, evidence: Sequence[str], lead_up: Callable[[str], tuple[str, ...]]
    ) -> None:
        card = self.of(seen)
        if (
            card
            and (hold := card.quarantine)
            and not hold.rebooted
            and time.time() - hold.since_unix_s < EVIDENCE_S
        ):
            readings = hold.readings or lead_up(card.identity.uuid)
            card.quarantine = replace(hold, evidence=tuple(evidence) or hold.evidence, readings=readings)

    def release(self, uuid: str) -> None:
        card = self.ledger.cards[uuid]
        card.quarantine, card.xids = None, []
        self.failures.pop(uuid, None)

    def forget(self, uuid: str) -> None:
        self.ledger.cards.pop(uuid, None)
        self.failures.pop(uuid, None)
        self._inventory.forget(uuid)
        self._inventory.refresh()

    def restore(self, card: CardMemory) -> None:
        self.ledger.cards.setdefault(card.identity.uuid, card)
        self._inventory.remember(card.identity, card.place)
        self._inventory.refresh()

    def save(self) -> None:
        with self._store.attempting("the cards' health"):
            self._store.save_record(self.ledger)
        self.logbook.save()
