"""The one owner of the fans: it follows the curves and the ceiling, and `gpu identify` overrides both.

A card whose fans are set has no control of its own. So they are noted on disk before they are taken, and the
NVML worker gives them back unless they are set again in time.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.store.powerfile import PowerFile
from rigd.daemon.store.store import Store
from rigd.host.nvml_client import Nvml
from rigd.host.nvml_protocol import FAN_LEASE_S
from rigd.model.cards import Card, name_cards
from rigd.model.config import Config
from rigd.model.readings import Fault, SetFans, Sighting
from rigd.policy.cards import fans

DEADLINE_S = 2
RENEW_AFTER_S = FAN_LEASE_S / 3
RETRY_AFTER_S = 30


class Fans:
    def __init__(
        self, config: Callable[[], Config], inventory: Inventory, file: PowerFile, store: Store
    ) -> None:
        self.under_ceiling: set[str] = set()  # All of these go by UUID.
        self._config = config
        self._inventory = inventory
        self._file = file
        self._store = store
        self._identified_until: dict[str, float] = {}
        self._steering: dict[str, fans.Steering] = {}
        self._written: dict[str, tuple[int | None, float]] = {}
        self._failures: dict[str, Fault] = {}

    async def identify(self, seen: Sighting, seconds: float) -> Fault | None:
        """Runs the fans at full speed for so long. With no time at all, the next `advance` ends that."""
        assert seen.uuid
        fault = await self._write(seen, 100) if seconds else None
        self._identified_until[seen.uuid] = time.monotonic() + (0 if fault else seconds)
        return fault

    async def advance(self, cards: Sequence[Card], ceiling_percent: int | None) -> None:
        config, now, by_bus_id = self._config(), time.monotonic(), {card.bus_id: card for card in cards}
        before, self._steering, writes = self._steering, {}, []
        for seen in self._inventory.sightings:
            if not (seen.uuid and seen.answers and (card := by_bus_id.get(seen.bus_id))):
                continue
            curve = config.settings_for(seen.bus_id, seen.uuid).curve or config.fans.curve
            hot_c = config.power.max_temperature_c or fans.HOT_C
            wishes = fans.Wishes(curve, config.fans.hysteresis_c, ceiling_percent, hot_c)
            steering = fans.step(before.get(seen.uuid), seen.sensors, wishes, _can_lower_cap(card), now)
            percent = round(steering.percent) if steering else None
            if steering:
                self._steering[seen.uuid] = steering
            if now < self._identified_until.get(seen.uuid, 0):
                percent = 100
            if self._is_due(seen.uuid, percent, now):
                writes.append(self._write(seen, percent))
        await asyncio.gather(*writes)
        self.under_ceiling = self._steering.keys() & self._file.memory.fans if ceiling_percent else set()

    async def give_back(self) -> None:
        taken = (seen for seen in self._inventory.sightings if seen.uuid in self._file.memory.fans)
        await asyncio.gather(*(self._write(seen, None) for seen in taken if seen.answers))

    def warnings(self, cards: Sequence[Card]) -> list[str]:
        alike: dict[str, list[Card]] = {}
        for card in cards:
            if card.uuid in self._steering and (fault := self._failures.get(card.uuid or "")):
                alike.setdefault(fault.message, []).append(card)
        return [f"The fans of {name_cards(group)} cannot be set: {why}." for why, group in alike.items()]

    def _is_due(self, uuid: str, percent: int | None, now: float) -> bool:
        written, at = self._written.get(uuid, (None, -math.inf))
        if percent is None:
            return uuid in self._file.memory.fans and (written is not None or now - at >= RENEW_AFTER_S)
        if fault := self._failures.get(uuid):
            return now - at >= (RETRY_AFTER_S if fault.lasting else 1)
        return percent != written or now - at >= RENEW_AFTER_S

    async def _write(self, seen: Sighting, percent: int | None) -> Fault | None:
        assert seen.uuid and seen.index is not None
        uuid, was_taken = seen.uuid, seen.uuid in self._file.memory.fans
        self._note(uuid, is_taken=True)
        if self._file.trouble and percent not in (None, 100) and not was_taken:
            fault: Fault | None = Fault("denied", f"rigd cannot store that it has them: {self._file.trouble}")
        else:
            await self._inventory.nvml.wait_for_turn(seen.index, DEADLINE_S)
            answer = await self._inventory.nvml.change(seen.index, uuid, SetFans(percent), DEADLINE_S)
            fault = answer if isinstance(answer, Fault) else None
        self._written[uuid] = percent, time.monotonic()
        self._failures.pop(uuid, None)
        if fault:
            self._failures[uuid] = fault
        is_refused = fault and (fault.kind == "unsupported" or (fault.lasting and not was_taken))
        if is_refused or (percent is None and not fault):
            self._note(uuid, is_taken=False)
        return fault

    def _note(self, uuid: str, is_taken: bool) -> None:
        taken = self._file.memory.fans
        self._file.update(fans=taken | {uuid} if is_taken else taken - {uuid})
        self._file.save(self._store)


def _can_lower_cap(card: Card) -> bool:
    is_above_floor = bool(card.min_limit_w and (card.limit_w or 0) > card.min_limit_w + 1)
    return is_above_floor and card.cap.state not in ("failed", "unenforced")


async def give_back_without_daemon(nvml: Nvml, uuids: frozenset[str], deadline_s: float) -> None:
    await nvml.start(deadline_s)
    try:
        await nvml.sample(deadline_s)
        found = ((index, each.identity.uuid) for index, each in enumerate(nvml.channels) if each.identity)
        await asyncio.gather(
            *(nvml.change(index, uuid, SetFans(None), deadline_s) for index, uuid in found if uuid in uuids)
        )
    finally:
        await nvml.close()
