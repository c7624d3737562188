"""Gets NVML to list a card that the driver has taken while rigd runs, and to let go of one that leaves.

NVML counts the cards once, when it starts, so that takes a new worker. The old one is given up only after
a new process has been seen to work and to count other cards: after an upgrade of the driver none would.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass

from rigd.host.nvml_client import Nvml
from rigd.model.readings import MAX_CARDS, EndPersistence, Slot

# The driver takes a while to start a card. One that it cannot start is not tried for ever, since each try
# can stall the others.
TRIES_AFTER_S = (0, 1, 2, 4, 8, 16)
CHECK_DEADLINE_S = 20
RESTART_DEADLINE_S = 5
CHANGE_DEADLINE_S = 1
LET_GO_S = 1.5  # The driver looks twice a second whether a card that it is to unbind has been closed.


@dataclass
class _Unlisted:
    since: float
    is_new: bool  # Otherwise the driver had it already when rigd started.
    tries: int = 0


class NewCards:
    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._bound: set[str] | None = None
        self._unlisted: dict[str, _Unlisted] = {}
        self._one_has_left = False
        self._leaving: set[str] = set()
        self._check: asyncio.Task[None] | None = None
        self._worker_is_stale = False

    def is_arriving(self, bus_id: str) -> bool:
        card = self._unlisted.get(bus_id)
        return bool(card and card.is_new and (card.tries < len(TRIES_AFTER_S) or self._is_checking))

    @property
    def _is_checking(self) -> bool:
        return self._worker_is_stale or bool(self._check and not self._check.done())

    def watch(self, slots: Mapping[str, Slot]) -> None:
        """Call it after each sample."""
        now, channels = time.monotonic(), self._nvml.channels
        bound = {bus_id for bus_id, slot in slots.items() if slot.driver == "nvidia"}
        listed = {channel.identity.bus_id for channel in channels if channel.identity}
        new = set() if self._bound is None else bound - self._bound
        # The kernel removes the link to the driver first, and then waits until nobody has the card open.
        self._leaving |= {
            bus_id for bus_id in listed & (self._bound or set()) & slots.keys() if not slots[bus_id].driver
        }
        self._bound = bound
        # The worker's handle for a card is dead once another driver has had that card.
        self._one_has_left |= any(slots[bus_id].driver for bus_id in (listed & slots.keys()) - bound)
        self._unlisted = {
            bus_id: self._unlisted.get(bus_id) or _Unlisted(now, bus_id in new) for bus_id in bound - listed
        }
        if self._nvml.fault or self._is_checking:
            return
        nameless = len(channels) - len(listed)
        due = [
            card
            for card in self._unlisted.values()
            if card.tries < len(TRIES_AFTER_S) and now - card.since >= TRIES_AFTER_S[card.tries]
        ]
        for card in due:
            card.tries += 1
        if self._one_has_left or (due and len(self._unlisted) > nameless):
            self._check = asyncio.create_task(self._count_afresh(self._one_has_left))
            self._one_has_left = False

    async def _count_afresh(self, one_has_left: bool) -> None:
        if driver := (await self._nvml.try_afresh(CHECK_DEADLINE_S)).driver:
            self._worker_is_stale = one_has_left or min(driver.card_count, MAX_CARDS) != len(
                self._nvml.channels
            )

    async def renew_worker(self) -> None:
        """Call it before each sample, so that no pass sees the rig without its worker."""
        if self._leaving:
            await self._let_go()
        elif self._worker_is_stale and self._nvml.is_answering:
            self._worker_is_stale = False
            await self._nvml.restart(RESTART_DEADLINE_S)

    async def _let_go(self) -> None:
        """NVML keeps every card open until its process ends, and so does the persistence daemon."""
        leaving, self._leaving = self._leaving, set()
        for index, channel in enumerate(self._nvml.channels):
            if channel.identity and channel.identity.bus_id in leaving:
                await self._nvml.wait_for_turn(index, CHANGE_DEADLINE_S)
                await self._nvml.change(index, channel.identity.uuid, EndPersistence(), CHANGE_DEADLINE_S)
        await self._nvml.restart(RESTART_DEADLINE_S, LET_GO_S)
