"""Keeps each card at its cap: write where it differs, and read back."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from rigd import text
from rigd.daemon.inventory import Inventory
from rigd.model.cards import Cap
from rigd.model.config import Config
from rigd.model.readings import Fault, SetLimit, Sighting
from rigd.model.values import PowerLimit
from rigd.policy import power
from rigd.store.store import Store

log = logging.getLogger("rigd")

WRITE_DEADLINE_S = 5  # the first write also turns persistence on, which takes a while
RETRY_AFTER_S = 5
_DEFAULT = PowerLimit("100%"), "the card's default, after `rigctl power reset`"


@dataclass(frozen=True)
class _Failure:
    fault: Fault
    at: float


@dataclass(frozen=True)
class _Write:
    seen: Sighting
    index: int
    uuid: str
    limit_w: float

    @property
    def rises(self) -> bool:
        return self.seen.sensors.limit_w is not None and self.limit_w > self.seen.sensors.limit_w


class Power:
    def __init__(self, config: Config, store: Store, inventory: Inventory) -> None:
        self._config = config
        self._store = store
        self._inventory = inventory
        self._overrides = store.limits()
        self._failures: dict[str, _Failure] = {}  # of each card's last write, by UUID
        self._written: set[str] = set()
        self._restoring: set[str] = set()  # cards that get their default once and are then left alone

    def cap(self, seen: Sighting) -> Cap:
        if seen.identity is None:
            return Cap()
        uuid = seen.identity.uuid
        asked = power.asked_limit(seen.identity, self._config, self._overrides)
        failure = self._failures.get(uuid)
        return power.cap(
            seen, asked or (_DEFAULT if uuid in self._restoring else None), failure.fault if failure else None
        )

    def set(self, limit: PowerLimit, uuids: Sequence[str] | None) -> None:
        """None is the whole rig, with any card that joins it later."""
        self._save(
            {power.ALL_CARDS: limit} if uuids is None else self._overrides | dict.fromkeys(uuids, limit)
        )

    def reset(self, uuids: Sequence[str] | None) -> None:
        everyone = [seen.identity.uuid for seen in self._inventory.sightings if seen.identity]
        overrides = {} if uuids is None else dict(self._overrides)
        if rig_wide := overrides.pop(power.ALL_CARDS, None):
            overrides = dict.fromkeys(everyone, rig_wide) | overrides
        self._save({uuid: limit for uuid, limit in overrides.items() if uuid not in (uuids or ())})
        self._restoring.update(everyone if uuids is None else uuids)

    def _save(self, overrides: dict[str, PowerLimit]) -> None:
        self._store.replace_limits(overrides)
        self._overrides = overrides
        self._failures.clear()

    async def reconcile(self) -> None:
        writes = [write for seen in self._inventory.sightings if (write := self._due(seen))]
        # Lower first, so that the total never passes both where it was and where it is going.
        for rising in (False, True):
            if batch := [self._write(write) for write in writes if write.rises == rising]:
                await asyncio.gather(*batch)
                self._inventory.refresh()

    def _due(self, seen: Sighting) -> _Write | None:
        if seen.identity is None or seen.fault or seen.index is None:
            return None
        uuid, cap = seen.identity.uuid, self.cap(seen)
        if uuid in self._restoring and cap.state in ("held", "unenforced"):
            self._restoring.remove(uuid)
            return None
        if cap.wanted_w is None:
            return None
        failure = self._failures.get(uuid)
        if cap.state == "held":
            self._failures.pop(uuid, None)
            # A limit that was right already still needs persistence mode, which comes with a write.
            due = seen.sensors.persistence is False and uuid not in self._written
        else:
            due = failure is None or time.monotonic() - failure.at > RETRY_AFTER_S
        return _Write(seen, seen.index, uuid, cap.wanted_w) if due else None

    async def _write(self, write: _Write) -> None:
        seen = write.seen
        self._written.add(write.uuid)
        answer = await self._inventory.nvml.change(
            write.index, write.uuid, SetLimit(write.limit_w), WRITE_DEADLINE_S
        )
        before = self._failures.pop(write.uuid, None)
        if not isinstance(answer, Fault):
            now = text.figure(answer.sensors.limit_w, " W")
            if power.matches(answer.sensors.limit_w, write.limit_w):
                was = text.figure(seen.sensors.limit_w, " W")
                log.info(
                    "%s: limit was %s and reads back %s: %s", seen.bus_id, was, now, self.cap(seen).reason
                )
                return
            answer = Fault("failed", f"the card reads back {now}")
        self._failures[write.uuid] = _Failure(answer, time.monotonic())
        if before is None or before.fault != answer:
            log.warning("%s: setting %g W failed: %s", seen.bus_id, write.limit_w, answer.message)
