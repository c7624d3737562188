"""The one owner of the fans: it follows the curves and the ceiling, and `gpu identify` overrides both.

A card whose fans are set has no control of its own. So that is stored before they are set, and the NVML
worker releases them unless they are set again in time. Where the worker does not, a new process tries.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.store.powerfile import PowerFile
from rigd.daemon.store.store import Store
from rigd.host.nvml_protocol import FAN_LEASE_S
from rigd.model.cards import Card, name_cards
from rigd.model.config import Config, Curve
from rigd.model.health import FanReport
from rigd.model.readings import Fault, SetFans, Sighting
from rigd.policy.cards import fans

DEADLINE_S = 2
RENEW_AFTER_S = FAN_LEASE_S / 3
RETRY_AFTER_S = 30
RELEASE_DEADLINE_S = 6  # For a new process.
SPIN_DOWN_S = 15  # For this long after a release, the fans' speed is not yet the card's own choice.


@dataclass
class _CardFans:
    steering: fans.Steering | None = None
    setting: str | None = None  # The owner's setting that `steering` follows.
    curve: Curve | None = None
    identified_until: float = 0
    written_percent: int | None = None
    written_at: float = -math.inf
    failure: Fault | None = None
    controlled_at: float | None = None  # When the speed was last set with success.
    released_at: float = -math.inf
    still_since: float | None = None


class Fans:
    def __init__(
        self, config: Callable[[], Config], inventory: Inventory, file: PowerFile, store: Store, boot_id: str
    ) -> None:
        self.under_ceiling: set[str] = set()  # Cards go by UUID here.
        self._config = config
        self._inventory = inventory
        self._file = file
        self._store = store
        self._cards = defaultdict[str, _CardFans](_CardFans)
        self._rescue: asyncio.Task[None] | None = None
        self._rescued_at = -math.inf
        if file.memory.loans and file.memory.loans.boot_id != boot_id:  # A boot resets the fans.
            file.update(fans=frozenset())
        for uuid in self._taken:
            self._cards[uuid].controlled_at = time.monotonic()

    @property
    def _taken(self) -> frozenset[str]:
        return self._file.memory.fans

    async def identify(self, seen: Sighting, seconds: float) -> Fault | None:
        """Runs the fans at full speed for this long. With no time at all, the next `advance` ends that."""
        assert seen.uuid
        fault = await self._write(seen, 100) if seconds else None
        self._cards[seen.uuid].identified_until = time.monotonic() + (0 if fault else seconds)
        return fault

    async def advance(self, cards: Sequence[Card], ceiling_percent: int | None) -> None:
        self._note_releases()
        now, by_bus_id, writes = time.monotonic(), {card.bus_id: card for card in cards}, []
        for seen in self._inventory.sightings:
            if not (seen.uuid and seen.answers and (card := by_bus_id.get(seen.bus_id))):
                continue
            own = self._cards[seen.uuid]
            own.still_since = (own.still_since or now) if seen.sensors.slowest_fan_rpm == 0 else None
            self._steer(own, seen, card, ceiling_percent, now)
            percent = round(own.steering.percent) if own.steering else None
            if now < own.identified_until:
                percent = 100
            if self._is_due(seen.uuid, percent, now):
                writes.append(self._write(seen, percent))
        await asyncio.gather(*writes)
        self.under_ceiling = {uuid for uuid in self._taken if ceiling_percent and self._cards[uuid].steering}
        self._rescue_silent_cards(cards, now)

    async def release_at_exit(self) -> frozenset[str]:
        """Returns the UUIDs of the cards whose fans could not be released. It may end the NVML worker."""
        nvml = self._inventory.nvml
        self._note_releases()
        taken = (seen for seen in self._inventory.sightings if seen.uuid in self._taken)
        await asyncio.gather(*(self._write(seen, None) for seen in taken if seen.answers))
        if self._taken:  # After a driver upgrade, the present worker is the only process that still can.
            await nvml.close()
            self._note_releases()
        if self._taken:
            await nvml.release_fans_afresh(self._taken, RELEASE_DEADLINE_S)
            self._note_releases()
        return self._taken

    def warnings(self, cards: Sequence[Card]) -> list[str]:
        alike: dict[str, list[Card]] = {}
        for card in cards:
            if (own := self._cards.get(card.uuid or "")) and own.steering and own.failure:
                alike.setdefault(own.failure.message, []).append(card)
        return [f"The fans of {name_cards(group)} cannot be set: {why}." for why, group in alike.items()]

    def curve_in_force(self, seen: Sighting) -> Curve | None:
        own = self._cards.get(seen.uuid or "")
        return own.curve if own and not own.failure else None

    def reports(self) -> dict[str, FanReport]:
        """Returns what the health rules need to know, by bus address."""
        now, found = time.monotonic(), {}
        for seen in self._inventory.sightings:
            if own := self._cards.get(seen.uuid or ""):
                steering = own.steering if seen.uuid in self._taken else None
                found[seen.bus_id] = FanReport(
                    f"rigd has set its fans to {steering.percent:.0f}%, under {own.setting}"
                    if steering
                    else None,
                    round(steering.turning_percent) if steering else 0,
                    now - (own.still_since or now) >= fans.SPIN_UP_S,
                    now - (own.controlled_at or now) > FAN_LEASE_S + RELEASE_DEADLINE_S,
                )
        return found

    def _steer(
        self, own: _CardFans, seen: Sighting, card: Card, ceiling_percent: int | None, now: float
    ) -> None:
        config, sensors = self._config(), seen.sensors
        own.curve = curve = config.settings_for(seen.bus_id, seen.uuid).curve or config.fans.curve
        hot_c = config.power.max_temperature_c
        wishes = fans.Wishes(curve, config.fans.hysteresis_c, ceiling_percent, hot_c or fans.HOT_C)
        if not own.steering and (seen.uuid in self._taken or now - own.released_at < SPIN_DOWN_S):
            sensors = replace(sensors, fan_percent=None)  # That speed is rigd's own, as after `gpu identify`.
        can_lower_cap = bool(hot_c or ceiling_percent) and _is_above_lowest_cap(card)
        own.steering = fans.step(own.steering, sensors, wishes, can_lower_cap, now)
        settings = (curve and "the fan curve", ceiling_percent and f"fan_max = {ceiling_percent}%")
        own.setting = " and ".join(each for each in settings if isinstance(each, str))

    def _is_due(self, uuid: str, percent: int | None, now: float) -> bool:
        own = self._cards[uuid]
        age_s = now - own.written_at
        if percent is None:
            return uuid in self._taken and (own.written_percent is not None or age_s >= RENEW_AFTER_S)
        if own.failure:
            return age_s >= (RETRY_AFTER_S if own.failure.lasting else 1)
        return percent != own.written_percent or age_s >= RENEW_AFTER_S

    async def _write(self, seen: Sighting, percent: int | None) -> Fault | None:
        assert seen.uuid and seen.index is not None
        uuid, nvml = seen.uuid, self._inventory.nvml
        own, was_taken = self._cards[uuid], uuid in self._taken
        self._note(uuid, is_taken=True)
        if self._file.trouble and percent not in (None, 100) and not was_taken:
            fault: Fault | None = Fault("denied", f"rigd cannot store that it has them: {self._file.trouble}")
        else:
            await nvml.wait_for_turn(seen.index, DEADLINE_S)
            answer = await nvml.change(seen.index, uuid, SetFans(percent), DEADLINE_S)
            fault = answer if isinstance(answer, Fault) else None
        own.written_percent, own.written_at, own.failure = percent, time.monotonic(), fault
        if not fault:
            nvml.released_fans.discard(uuid)  # Any release came before this write.
            own.controlled_at = own.written_at
        is_refused = fault and (fault.kind == "unsupported" or (fault.lasting and not was_taken))
        if is_refused or (percent is None and not fault):
            self._note(uuid, is_taken=False)
            own.released_at = own.released_at if is_refused else own.written_at
        return fault

    def _rescue_silent_cards(self, cards: Sequence[Card], now: float) -> None:
        """Has a new process release the fans that the worker should have released, in case it is frozen."""
        silent = {card.uuid for card in cards if card.state == "unresponsive"}
        overdue = {
            uuid
            for uuid in self._taken & silent
            if now - (self._cards[uuid].controlled_at or now) > FAN_LEASE_S
        }
        is_rescuing = self._rescue and not self._rescue.done()
        if overdue and not is_rescuing and now - self._rescued_at >= RETRY_AFTER_S:
            self._rescued_at = now
            release = self._inventory.nvml.release_fans_afresh(overdue, RETRY_AFTER_S)
            self._rescue = asyncio.create_task(release)

    def _note_releases(self) -> None:
        released = self._inventory.nvml.released_fans
        while released:
            self._note(uuid := released.pop(), is_taken=False)
            self._cards[uuid].written_percent = None

    def _note(self, uuid: str, is_taken: bool) -> None:
        own = self._cards[uuid]
        own.controlled_at = (own.controlled_at or time.monotonic()) if is_taken else None
        self._file.update(fans=self._taken | {uuid} if is_taken else self._taken - {uuid})
        self._file.save(self._store)


def _is_above_lowest_cap(card: Card) -> bool:
    is_above_floor = bool(card.min_limit_w and (card.limit_w or 0) > card.min_limit_w + 1)
    return is_above_floor and card.cap.state not in ("failed", "unenforced")
