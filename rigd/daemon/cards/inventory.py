"""Joins what NVML and sysfs see into one sighting for each card."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rigd.daemon.cards.newcards import NewCards
from rigd.host.nvml_client import Channel, Nvml
from rigd.host.sysfs import Sysfs
from rigd.model.readings import MAX_CARDS, Driver, Fault, Identity, Sensors, Sighting, Slot
from rigd.policy.cards.foreign import DrawingWatch
from rigd.policy.health.doubts import Doubts
from rigd.policy.links.pcie import place_of

UNRESPONSIVE_AFTER_S = 3
AT_ONCE_S = 5
_STALLED = Fault("hung", "NVIDIA's driver has stalled for all cards")
_SILENT = Fault("hung", "NVML does not answer for it")
_ARRIVING = Fault("hung", "NVIDIA's driver has just taken it, and NVML does not list it yet")


def _suspended_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


class Inventory:
    def __init__(self, nvml: Nvml, sysfs: Sysfs, on_resume: Callable[[float], None]) -> None:
        self.nvml = nvml
        self.sightings: list[Sighting] = []
        self.warnings: list[str] = []
        self.stalled: list[str] = []  # These cards have all fallen silent at once, and no other answers.
        self.sysfs = sysfs
        self._on_resume = on_resume  # It is called with the seconds that the machine slept.
        self._asked_at = 0.0
        self._suspended_s = _suspended_s()
        self._slots: dict[str, Slot] = {}
        # By UUID, each with its slot's place. They outlast NVML workers and boots, so that no row vanishes.
        self._known: dict[str, tuple[Identity, str | None]] = {}
        self._new_cards = NewCards(nvml)
        self._at: dict[str, Identity] = {}
        self._driver: Driver | None = None
        self._silent_since: dict[str, float] = {}
        self._doubts: dict[str, Doubts] = defaultdict(Doubts)
        self._drawing: dict[str, DrawingWatch] = defaultdict(DrawingWatch)

    @property
    def driver_version(self) -> str | None:
        return self.nvml.driver.version if self.nvml.driver else None

    def remember(self, identity: Identity, place: str | None) -> None:
        self._known.setdefault(identity.uuid, (identity, place))

    def forget(self, uuid: str) -> None:
        self._known.pop(uuid, None)

    async def sample(self, deadline_s: float) -> None:
        self._forget_if_suspended()
        await self._new_cards.renew_worker()
        self._asked_at = time.monotonic()
        await self.nvml.sample(deadline_s)
        if self._driver is not self.nvml.driver:  # it has started afresh, and may have taken or left cards
            self._driver = self.nvml.driver
            self.sysfs.rescan()
        self._slots = {slot.bus_id: slot for slot in self.sysfs.slots()}
        self._new_cards.watch(self._slots)
        self.refresh()

    def refresh(self) -> None:
        """Takes in the answers that have arrived, without asking anything."""
        self._forget_if_suspended()
        channels = dict(enumerate(self.nvml.channels))
        given_up = {slot.bus_id for slot in self._slots.values() if slot.driver not in (None, "nvidia")}
        by_bus_id = {
            channel.identity.bus_id: index
            for index, channel in channels.items()
            if channel.identity and not (channel.fault and channel.identity.bus_id in given_up)
        }
        self._at = self._locate([channel.identity for channel in channels.values() if channel.identity])

        # A card that fails from the start does not tell its address. NVML counts in bus order.
        nameless = [index for index, channel in channels.items() if not channel.identity]
        unclaimed = [
            s.bus_id for s in self._slots.values() if s.driver == "nvidia" and s.bus_id not in by_bus_id
        ]
        if len(nameless) == len(unclaimed):
            by_bus_id.update(zip(unclaimed, nameless, strict=True))
            nameless = []

        self.sightings = [
            self._answered(bus_id, by_bus_id[bus_id], channels[by_bus_id[bus_id]])
            if bus_id in by_bus_id
            else self._unlisted(bus_id, self.nvml.fault or (_SILENT if nameless else None))
            for bus_id in {*self._at, *self._slots}
        ]
        self.sightings.sort(key=lambda seen: (seen.index is None, seen.index, seen.bus_id))
        self._notice_stall()
        self.warnings = self._warnings(nameless)

    def _notice_stall(self) -> None:
        """Takes cards that hang or fail together for one stall of the driver, whose lock they all share."""
        listed = [seen for seen in self.sightings if seen.asked_at is not None]
        silent = [
            seen
            for seen in listed
            if (seen.fault.kind != "lost" if seen.fault else (seen.asked_at or 0) < self._asked_at)
        ]
        self._silent_since = {s.bus_id: self._silent_since.get(s.bus_id, self._asked_at) for s in silent}
        latest = max(self._silent_since.values(), default=0)
        together = {bus_id for bus_id, since in self._silent_since.items() if latest - since <= AT_ONCE_S}
        if len(together) < 2 or any(seen.answers and seen.bus_id not in together for seen in listed):
            together = set()
        failed = {seen.bus_id for seen in silent if seen.fault} & together
        self.stalled = sorted(together) if failed else []
        self.sightings = [
            replace(seen, fault=_STALLED) if seen.bus_id in failed else seen for seen in self.sightings
        ]

    def _locate(self, listed: Sequence[Identity]) -> dict[str, Identity]:
        """Returns the cards by address. One that NVML does not list is looked for in the slot that it had."""
        places = {bus_id: place_of(bus_id, slot.path) for bus_id, slot in self._slots.items()}
        live = {identity.uuid for identity in listed}
        for identity in listed:
            if identity.bus_id in places or identity.uuid not in self._known:
                self._known[identity.uuid] = identity, places.get(identity.bus_id)
        found = {identity.bus_id: identity for identity in listed}
        free = {place: bus_id for bus_id, place in places.items() if bus_id not in found}
        for uuid, (identity, place) in self._known.items():
            if uuid not in live:
                taken = identity.bus_id in found or identity.bus_id in self._slots
                gone_from = f"{identity.bus_id}-was-{uuid[4:12]}" if taken else identity.bus_id
                found[free.pop(place or identity.bus_id, gone_from)] = identity
        return found

    def read_since(self, bus_ids: Sequence[str], moment: float) -> bool:
        """Returns True if each of these cards that answers at all has been read since that moment."""
        return all(
            seen.asked_at >= moment
            for seen in self.sightings
            if seen.bus_id in bus_ids and seen.asked_at is not None and not seen.fault
        )

    def _forget_if_suspended(self) -> None:
        """Drops the readings after a suspend, in which the monotonic clock stood still."""
        before_s, self._suspended_s = self._suspended_s, _suspended_s()
        if self._suspended_s - before_s > 1:
            self.nvml.forget_readings()
            self._on_resume(self._suspended_s - before_s)

    def _answered(self, bus_id: str, index: int, channel: Channel) -> Sighting:
        fault = channel.fault
        # Against the last sample and not the clock: time spent waiting for one card is not the others' fault.
        silent_s = self._asked_at - max(channel.asked_at, channel.glanced_at)
        if silent_s > UNRESPONSIVE_AFTER_S or not (fault or channel.sensors):
            fault = _SILENT
        sensors, doubts = channel.sensors or Sensors(), tuple[str, ...]()
        if channel.identity and channel.sensors:
            sensors, doubts = self._doubts[bus_id].sift(channel.identity, sensors, channel.asked_at)
            sensors = self._drawing[bus_id].mark(sensors, channel.asked_at)
        return Sighting(
            bus_id=bus_id,
            index=index,
            identity=self._at.get(bus_id),
            sensors=sensors,
            age_s=round(time.monotonic() - channel.asked_at, 1) if channel.sensors else None,
            asked_at=channel.asked_at,
            fault=fault,
            slot=self._slots.get(bus_id),
            doubts=doubts,
        )

    def _unlisted(self, bus_id: str, doubt: Fault | None) -> Sighting:
        """Describes a card that NVML does not list. `doubt` is why NVML might have it all the same."""
        identity, slot = self._at.get(bus_id), self._slots.get(bus_id)
        if not doubt and self._new_cards.is_arriving(bus_id):
            return Sighting(bus_id, identity=identity, fault=_ARRIVING, slot=slot)
        if doubt and (slot.driver == "nvidia" if slot else not self._slots):
            return Sighting(bus_id, identity.index if identity else None, identity, fault=doubt, slot=slot)
        return Sighting(bus_id, identity=identity, slot=slot)

    def _warnings(self, nameless: list[int]) -> list[str]:
        if self.nvml.fault:
            return [f"No job can start: {self.nvml.fault.message}."]
        faults = ((index, self.nvml.channels[index].fault or _SILENT) for index in nameless)
        warnings = [
            f"Card {index} has no row, as it cannot be identified: {f.message}." for index, f in faults
        ]
        if self.nvml.driver and self.nvml.driver.card_count > MAX_CARDS:
            warnings.append(
                f"NVML counts {self.nvml.driver.card_count} cards; rigd manages the first {MAX_CARDS}."
            )
        return warnings
