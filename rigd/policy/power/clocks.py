"""Decides when to lock and unlock clocks. NVML cannot read a lock back, so rigd has to remember its own."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from rigd.model.power import Cap
from rigd.model.readings import Fault, Sighting
from rigd.policy.power.governor import RETRY_AFTER_S

OVERSHOOT_MHZ = 30  # a card picks the nearest of its steps, which are about 15 MHz apart
TAKES_HOLD_S = 2


@dataclass
class _Lock:
    clock_mhz: int | None = None  # None while it is unknown.
    written_at: float = 0
    failure: Fault | None = None
    failed_mhz: int | None = None  # The clock that the failed write was for.
    ever_made: bool = True  # False only if rigd can tell that no write has ever locked the card.


def within_range(seen: Sighting, clock_mhz: int | None) -> int | None:
    most_mhz = seen.identity.max_clock_mhz if seen.identity else None
    return clock_mhz and min(clock_mhz, most_mhz or clock_mhz)


class Clocks:
    def __init__(self, locked: Iterable[str]) -> None:
        self._locks = {uuid: _Lock() for uuid in locked}

    @property
    def locked(self) -> frozenset[str]:
        """Returns the UUIDs of the cards that may be locked."""
        return frozenset(self._locks)

    def slipped(self, seen: Sighting) -> int | None:
        """Returns a lock that the card has lost, as it does when the driver is reloaded."""
        lock, read_mhz = self._locks.get(seen.uuid or ""), seen.sensors.sm_clock_mhz or 0
        if not (lock and lock.clock_mhz) or (seen.asked_at or 0) < lock.written_at + TAKES_HOLD_S:
            return None
        if read_mhz <= lock.clock_mhz + OVERSHOOT_MHZ:
            return None
        lost_mhz, lock.clock_mhz = lock.clock_mhz, None
        return lost_mhz

    def doubt(self, seen: Sighting) -> None:
        """Marks a lock as unknown. Whatever changed the card's limit, or hid it, may have unlocked it."""
        if lock := self._locks.get(seen.uuid or ""):
            lock.clock_mhz = None

    def due(self, uuid: str, wanted_mhz: int | None, now: float) -> bool:
        if self._settled(uuid, wanted_mhz):
            return False
        return not self.failure(uuid, wanted_mhz) or now - self._locks[uuid].written_at > RETRY_AFTER_S

    def began(self, uuid: str) -> None:
        self._locks.setdefault(uuid, _Lock(ever_made=False)).clock_mhz = None

    def finished(self, uuid: str, clock_mhz: int | None, fault: Fault | None, now: float) -> Fault | None:
        """Records how a write ended, and returns the failure if it is a new one."""
        before = self._locks[uuid]
        ever_made = before.ever_made or not (fault and fault.lasting)
        if clock_mhz is None and (fault is None or fault.kind == "unsupported" or not ever_made):
            del self._locks[uuid]
            return None
        self._locks[uuid] = _Lock(None if fault else clock_mhz, now, fault, clock_mhz, ever_made)
        return None if fault == before.failure else fault

    def failure(self, uuid: str, wanted_mhz: int | None) -> Fault | None:
        lock = self._locks.get(uuid)
        return lock.failure if lock and lock.failed_mhz == wanted_mhz else None

    def add_to(self, cap: Cap, uuid: str, wanted_mhz: int | None) -> Cap:
        """Adds the clock lock to a card's cap, which is "held" only once the clocks are right too."""
        if wanted_mhz is None and uuid not in self._locks:
            return cap
        state = "held" if cap.state == "none" else cap.state
        note = f"clocks locked at {wanted_mhz} MHz" if wanted_mhz else "clocks to be unlocked"
        if failure := self.failure(uuid, wanted_mhz):
            refused = failure.lasting or (wanted_mhz and failure.kind == "failed")
            state, note = "unenforced" if refused else "failed", f"{note}, but {failure.message}"
        elif not self._settled(uuid, wanted_mhz) and state != "failed":
            state = "pending"
        return replace(
            cap,
            state=state,
            reason=note if cap.state == "none" else f"{cap.reason}; {note}",
            clock_mhz=wanted_mhz,
        )

    def _settled(self, uuid: str, wanted_mhz: int | None) -> bool:
        lock = self._locks.get(uuid)
        return lock is None if wanted_mhz is None else lock is not None and lock.clock_mhz == wanted_mhz
