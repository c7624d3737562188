"""Runs one card's fans at full speed for a while, so that it can be found on the frame."""

import asyncio
import time

from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.cards.registry import Registry
from rigd.daemon.store.store import Store
from rigd.model.readings import Fault, SetFans, Sighting

DEADLINE_S = 2


class Fans:
    """Uses full speed and never pulses, so a daemon that dies leaves the card loud and not hot."""

    def __init__(self, inventory: Inventory, registry: Registry, store: Store) -> None:
        self._inventory = inventory
        self._ledger = registry.ledger
        self._store = store
        self._until: dict[str, float] = {}

    async def spin_up(self, seen: Sighting, seconds: float) -> Fault | None:
        assert seen.uuid and seen.index is not None
        taken_before = seen.uuid in self._ledger.fans
        self._ledger.fans.add(seen.uuid)
        self._store.save_record(self._ledger)  # first, so that a later daemon gives them back
        await self._inventory.nvml.wait_for_turn(seen.index, DEADLINE_S)
        answer = await self._inventory.nvml.change(seen.index, seen.uuid, SetFans(100), DEADLINE_S)
        if not isinstance(answer, Fault):
            self._until[seen.uuid] = time.monotonic() + seconds
            return None
        if answer.kind == "denied" and not taken_before:
            self._ledger.fans.remove(seen.uuid)
        return answer

    def stop(self, uuid: str | None = None) -> None:
        self._until = {other: until for other, until in self._until.items() if uuid not in (None, other)}

    async def restore(self) -> None:
        """Gives back the fans whose time is up, and those that an earlier daemon left at full speed."""
        if self._ledger.fans:
            now = time.monotonic()
            due = [
                s
                for s in self._inventory.sightings
                if s.uuid in self._ledger.fans and self._until.get(s.uuid or "", 0) <= now
            ]
            await asyncio.gather(*(self._restore(seen) for seen in due if seen.answers))

    async def _restore(self, seen: Sighting) -> None:
        assert seen.uuid and seen.index is not None
        await self._inventory.nvml.wait_for_turn(seen.index, DEADLINE_S)
        answer = await self._inventory.nvml.change(seen.index, seen.uuid, SetFans(None), DEADLINE_S)
        if not isinstance(answer, Fault) or answer.kind == "unsupported":
            self._ledger.fans.discard(seen.uuid)
