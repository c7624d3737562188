"""The cards that this rig has had, and which of them are kept from jobs."""

import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.store.store import Store
from rigd.model.health import CardMemory, Exclusion, Ledger
from rigd.model.links import Segment
from rigd.model.readings import Sighting

GONE_AFTER_S = 1.9  # A card counts as lost after this, or at once if NVML says so.
EVIDENCE_S = 60  # Errors that follow within this time are added to a quarantine.


class Registry:
    def __init__(self, store: Store, inventory: Inventory, boot_id: str) -> None:
        self.ledger = store.record(Ledger) or Ledger(boot_id)
        if self.ledger.boot_id != boot_id:
            self.ledger.start_boot(boot_id)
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

    def enrol(self, paths: Mapping[str, Sequence[Segment]]) -> None:
        present = [
            (seen, seen.identity) for seen in self._inventory.sightings if seen.answers and seen.identity
        ]
        for seen, identity in present:
            self._alive.add(identity.uuid)
            card = self.ledger.cards.setdefault(identity.uuid, CardMemory(identity))
            card.identity, card.place = identity, paths[seen.bus_id][-1].place
            card.slot = seen.slot.name if seen.slot else None
        uuids = {identity.uuid for _, identity in present}
        places = {self.ledger.cards[uuid].place for uuid in uuids}
        for seen in self._inventory.sightings:
            # A card whose slot holds another has been replaced, and is not missing.
            if (known := self.of(seen)) and seen.index is None and not seen.fault and known.place in places:
                self.forget(known.identity.uuid)

    def notice_losses(self, now: float) -> None:
        self.lost, since = set(), {}
        for seen in self._inventory.sightings:
            kind = seen.fault.kind if seen.fault else None
            unlisted = seen.index is None and not kind and seen.uuid in self._alive
            if kind in ("lost", "failed") or (
                unlisted and (not seen.slot or seen.slot.driver in (None, "nvidia"))
            ):
                since[seen.bus_id] = self._gone_since.get(seen.bus_id, now)
                if kind == "lost" or now - since[seen.bus_id] >= GONE_AFTER_S:
                    self.lost.add(seen.bus_id)
                    self.quarantine(
                        seen, "lost", seen.fault.message if seen.fault else "the driver no longer lists it"
                    )
        self._gone_since = since

    def quarantine(
        self, seen: Sighting, check: str, reason: str, stops_job: bool = True, xid: int | None = None
    ) -> None:
        if not (card := self.of(seen)):
            return
        if card.quarantine is None or card.quarantine.rebooted:
            card.quarantine = Exclusion("quarantined", reason, time.time(), check, xid=xid)
        if stops_job:
            self.failures.setdefault(card.identity.uuid, reason)

    def attach(self, seen: Sighting, evidence: Sequence[str]) -> None:
        card = self.of(seen)
        if (
            card
            and (hold := card.quarantine)
            and not hold.rebooted
            and time.time() - hold.since_unix_s < EVIDENCE_S
        ):
            card.quarantine = replace(hold, evidence=tuple(evidence) or hold.evidence)

    def release(self, uuid: str) -> None:
        card = self.ledger.cards[uuid]
        card.quarantine, card.xids = None, []
        self.failures.pop(uuid, None)

    def forget(self, uuid: str) -> None:
        self.ledger.cards.pop(uuid, None)
        self.failures.pop(uuid, None)
        self._inventory.forget(uuid)
        self._inventory.refresh()

    def save(self) -> None:
        with self._store.attempting("the cards' health"):
            self._store.save_record(self.ledger)
