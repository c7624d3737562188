"""Keeps each card at its cap: makes the writes that the governor allows, and reads them back."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence

from rigd.base import text
from rigd.daemon.cards.cabling import Cabling
from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.events import Events
from rigd.daemon.power.limits import Limits
from rigd.model.cards import Card, name_cards
from rigd.model.config import Circuit, Config, Group
from rigd.model.power import Budget, Cap, InForce, Preview
from rigd.model.readings import Fault, LockClocks, SetLimit, Sighting
from rigd.model.values import PowerLimit
from rigd.policy.cards.foreign import foreign_use
from rigd.policy.power import budgets, clocks, outage, report
from rigd.policy.power.admission import Watts
from rigd.policy.power.asks import JobUse
from rigd.policy.power.governor import CardInput, Drift, Governor, Write, matches
from rigd.policy.power.preview import preview

WRITE_DEADLINE_S = 5  # the first write also turns persistence on, which takes a while
DRIFTS_WITHIN_S = 600
ROUND_S = 0.4  # after this, the cards that have answered go on without the rest

Uses = Mapping[str, JobUse]  # by bus address


class Power:
    def __init__(
        self,
        cabling: Cabling,
        limits: Limits,
        inventory: Inventory,
        events: Events,
        uses: Callable[[], Uses],
    ) -> None:
        self._cabling = cabling
        self._limits = limits
        self._inventory = inventory
        self._events = events
        self._uses = uses
        self._governor = Governor()
        self._clocks = clocks.Clocks(limits.found_locked)
        self._seen: dict[str, Sighting] = {}
        self._clocks_mhz: dict[str, int | None] = {}  # The clock lock that each card should have.
        self._writing: dict[str, asyncio.Task[None]] = {}
        self._stopping = False
        self._retired = False
        self._drifted_at: dict[str, deque[float]] = {}

    @property
    def _groups(self) -> tuple[Group, ...]:
        return self._cabling.config.groups

    async def configure(self, config: Config) -> None:
        """Takes a new configuration. A card that leaves its budgets keeps its fair share, not its floor."""
        stays_enforced = self._limits.are_set_with(config)
        staying = self._cabling.budgeted_with(config, self._inventory.sightings) if stays_enforced else set()
        if any(
            self._is_budgeted(seen) and seen.uuid not in staying for seen in self._seen.values() if seen.uuid
        ):
            self._limits.lowers_cards_on_no_circuit = False
            try:
                await self.even_out()
            finally:
                self._stopping, self._limits.lowers_cards_on_no_circuit = False, True
        self._limits.configure(config)
        self._governor.retry_now()
        self.replan()

    @property
    def enforced(self) -> bool:
        """Returns True if budgets are held. Circuits from a rig file are not, until a limit is set."""
        return self._limits.are_set_with(self._cabling.written)

    def set_limit(self, limit: PowerLimit, uuids: Sequence[str] | None) -> None:
        self._limits.set(limit, uuids)
        self._governor.retry_now()

    def set_clock(self, clock_mhz: int | None, uuids: Sequence[str] | None) -> None:
        self._limits.set_clock(
            clock_mhz, uuids, [seen.identity for seen in self._seen.values() if seen.identity]
        )

    def preview(self, limit: PowerLimit, uuids: Sequence[str] | None, cards: Sequence[Card]) -> Preview:
        known = {bus_id: seen.identity for bus_id, seen in self._seen.items() if seen.identity}
        before = {bus_id: self._limits.of_owner(identity) for bus_id, identity in known.items()}
        after = {bus_id: self._limits.if_set(limit, uuids, identity) for bus_id, identity in known.items()}
        return preview(cards, self._governor.bounds, self._pools(), before if self.enforced else None, after)

    def reset_limit(self, uuids: Sequence[str] | None) -> None:
        known = [(seen.identity, self._is_budgeted(seen)) for seen in self._seen.values() if seen.identity]
        self._limits.reset(uuids, [identity for identity, _ in known])
        self.set_clock(None, uuids)
        self._limits.return_to_default(
            identity
            for identity, was_budgeted in known
            if uuids is None or identity.uuid in uuids or (was_budgeted and not self.enforced)
        )
        self._governor.retry_now()

    def after_sample(self, scheduled: InForce, under_fan_ceiling: Collection[str]) -> None:
        self._limits.scheduled, self._limits.under_fan_ceiling = scheduled, under_fan_ceiling
        uses, now = self._uses(), time.monotonic()
        self._cabling.follow(self._inventory.sightings)
        # Those have been reported, and are given up.
        self._limits.repay(self._seen.values(), self._governor.caps, "unenforced")
        for seen in self._inventory.sightings:
            self._limits.check_heat(
                seen, self._label(seen), uses.get(seen.bus_id), self._is_budgeted(seen), now
            )

    def replan(self) -> None:
        """Plans again from the latest answers and the jobs as they are now."""
        self._inventory.refresh()
        self._cabling.follow(self._inventory.sightings)
        self._seen = {seen.bus_id: seen for seen in self._inventory.sightings}
        uses, lowered = self._uses(), []
        for bus_id, seen in self._seen.items():
            use = uses.get(bus_id)
            if self._limits.borrow(seen, use, self._is_budgeted(seen)):
                lowered.append(seen)
            asked_mhz = (
                use.clock_mhz if use else None,
                self._limits.clock_mhz(seen.identity) if seen.identity else None,
            )
            self._clocks_mhz[bus_id] = clocks.within_range(seen, min(filter(None, asked_mhz), default=None))
            if lost_mhz := self._clocks.slipped(seen):
                message = f"{self._label(seen)} lost its clock lock of {lost_mhz} MHz; locking it again"
                self._events.record("drift", message, [bus_id])
        drifts = self._governor.look(
            self._inputs(uses), self._groups if self.enforced else (), time.monotonic()
        )
        self._record(drifts)
        if lowered:
            self._save_lasting_limits(lowered)
        for seen in self._seen.values():
            if seen.fault or any(drift.bus_id == seen.bus_id for drift in drifts):
                self._clocks.doubt(seen)
        self._limits.repay(self._seen.values(), self._governor.caps, "held")

    def _save_lasting_limits(self, lowered: Sequence[Sighting]) -> None:
        """Saves what each of these cards would have without any passing cap, while all cards are busy."""
        inputs = [
            CardInput(
                seen,
                self._limits.lasting(seen.identity, self._is_budgeted(seen)) if seen.identity else None,
                "other",
            )
            for seen in self._seen.values()
        ]
        caps = self._governor.plan(inputs)[1]
        for seen in lowered:
            if seen.uuid and (limit_w := caps[seen.bus_id].wanted_w):
                self._limits.save_lasting(seen.uuid, limit_w)

    async def reconcile(self, deadline_s: float) -> None:
        """Writes until nothing is due. A write that outlasts the deadline goes on by itself."""
        until, begun = time.monotonic() + deadline_s, set[asyncio.Task[None]]()
        while not self._retired:
            self.replan()
            if (left_s := until - time.monotonic()) > 0:
                begun = {task for task in begun if not task.done()} | self._begin_round()
            # The tasks have not run yet, so what undoes their writes is on disk first.
            self._limits.save(self._clocks.locked)
            if not begun or left_s <= 0:
                return
            await asyncio.wait(begun, timeout=min(ROUND_S, left_s))

    def retire(self) -> None:
        """Makes no more writes, since another takes over the cards."""
        self._retired = True
        for task in self._writing.values():
            task.cancel()

    async def even_out(self) -> None:
        """Gives every card its share as if it were busy, since without a daemon none would be raised."""
        self._stopping = True
        await self.reconcile(WRITE_DEADLINE_S)

    def cap(self, seen: Sighting) -> Cap:
        cap = self._governor.caps.get(seen.bus_id, Cap())
        return self._clocks.add_to(cap, seen.uuid or "", self._clocks_mhz.get(seen.bus_id))

    def caps_with(self, more: Uses) -> dict[str, Cap]:
        """Returns the caps that the cards would get if these uses were added."""
        return self._governor.plan(self._inputs({**self._uses(), **more}))[1]

    def recent_drifts(self) -> dict[str, int]:
        since = time.monotonic() - DRIFTS_WITHIN_S
        return {bus_id: sum(at > since for at in times) for bus_id, times in self._drifted_at.items()}

    def loads_w(self, bus_ids: Collection[str]) -> outage.Loads:
        """Returns the limits that these cards have or are about to get, added up for each budget."""
        caps, bounds = self._governor.caps, self._governor.bounds
        limits_w = {each: caps[each].wanted_w or bounds[each].counted_w for each in bus_ids if each in bounds}
        return outage.loads_w(bus_ids, limits_w, self._pools())

    def watts(self) -> Watts:
        return Watts(self._governor.bounds, self._governor.pools)

    def ready(self, cards: Sequence[Card]) -> bool:
        """Returns True if these cards' caps are read back, and their neighbours have made room."""
        read_back = all(card.cap.state in ("none", "held", "unenforced") for card in cards)
        return read_back and self._governor.room_made([card.bus_id for card in cards])

    def budget_use(self, cards: Sequence[Card]) -> tuple[list[Budget], list[Budget]]:
        """Returns how the circuits and the supplies stand."""
        circuits: list[Budget] = []
        psus: list[Budget] = []
        for pool in self._pools():
            is_circuit = isinstance(pool.group, Circuit)
            unlisted = self._cabling.resolved.on_no_circuit if is_circuit else ()
            use = report.budget(pool, self._governor.bounds, cards, self.enforced, unlisted)
            (circuits if is_circuit else psus).append(use)
        return circuits, psus

    def warnings(self, cards: Sequence[Card]) -> list[str]:
        asked = ((b, self._limits.of_owner(seen.identity)) for b, seen in self._seen.items() if seen.identity)
        owner_w = {bus_id: ask.limit_w for bus_id, ask in asked if ask and ask.limit_w}
        found, bounds = report.uncapped(cards), self._governor.bounds
        for pool in self._pools():
            found += (
                report.on_enforced(pool, bounds, owner_w, cards)
                if self.enforced
                else report.on_dormant(pool, bounds)
            )
        return found

    def overridden(self, cards: Sequence[Card]) -> list[str]:
        """Names the cards on which a stored limit holds in place of the configuration's."""
        alike: dict[str, list[Card]] = {}
        for card in cards:
            seen = self._seen.get(card.bus_id)
            if seen and seen.identity and (what := self._limits.overridden(seen.identity)):
                alike.setdefault(what, []).append(card)
        lines = [f"On {name_cards(group)}, {what}." for what, group in alike.items()]
        return [*lines, "`rigctl power reset` returns to the configuration's limits."] if lines else []

    def _pools(self) -> list[budgets.Pool]:
        return self._governor.pools or budgets.find_pools(self._groups, list(self._seen.values()))

    def _is_budgeted(self, seen: Sighting) -> bool:
        card_id = seen.uuid or seen.bus_id
        return any(card_id in group.gpus for group in self._groups) and self.enforced

    def _inputs(self, uses: Uses) -> list[CardInput]:
        inputs = []
        for bus_id, seen in self._seen.items():
            use = uses.get(bus_id)
            settings = self._cabling.config.settings_for(bus_id, seen.uuid)
            is_foreign = foreign_use(seen.sensors, settings.foreign_above_gib)
            activity: budgets.Activity = "other" if self._stopping or is_foreign else "idle"
            if use and (use.started or activity == "idle"):  # a start would count another program as idle
                activity = "job" if use.started else "starting"
            if use and use.lends_watts and not self._stopping:
                activity = "lending"
            listed = seen.identity if seen.index is not None or seen.fault else None
            budgeted = self._is_budgeted(seen)
            ask = self._limits.ask(listed, use, budgeted) if listed else None
            jobless_ask = self._limits.ask(listed, None, budgeted) if listed and use else None
            inputs.append(CardInput(seen, ask, activity, jobless_ask))
        return inputs

    def _begin_round(self) -> set[asyncio.Task[None]]:
        now, earlier = time.monotonic(), set(self._writing.values())
        for bus_id, seen in self._seen.items():
            free = seen.answers and bus_id not in self._writing
            if not (free and seen.uuid) or self._limits.is_left_to_unknown_job(seen.uuid):
                continue
            if self._clocks.due(seen.uuid, self._clocks_mhz[bus_id], now):
                self._clocks.began(seen.uuid)
                self._begin(bus_id, self._lock_clocks(seen, self._clocks_mhz[bus_id]))
        for write in self._governor.writes(now):
            if write.bus_id not in self._writing:
                self._governor.began(write, now)
                self._begin(write.bus_id, self._set_limit(self._seen[write.bus_id], write))
        return set(self._writing.values()) - earlier

    def _begin(self, bus_id: str, write: Coroutine[None, None, None]) -> None:
        self._writing[bus_id] = task = asyncio.create_task(write)
        task.add_done_callback(lambda _: self._writing.pop(bus_id))

    async def _set_limit(self, seen: Sighting, write: Write) -> None:
        assert seen.index is not None and seen.uuid
        nvml = self._inventory.nvml
        if await nvml.wait_for_turn(seen.index, WRITE_DEADLINE_S):
            self.replan()  # much may have changed while a slow card answered
            if not self._governor.confirm(write):
                return
        answer = await nvml.change(seen.index, seen.uuid, SetLimit(write.limit_w), WRITE_DEADLINE_S)
        if fault := self._governor.finished(write, answer, time.monotonic()):
            self._failed(seen, f"setting {write.limit_w:g} W", fault)

    async def _lock_clocks(self, seen: Sighting, clock_mhz: int | None) -> None:
        assert seen.index is not None and seen.uuid
        if clock_mhz and self._limits.trouble:  # A later daemon would not know to unlock them.
            await asyncio.sleep(ROUND_S)
            return
        await self._inventory.nvml.wait_for_turn(seen.index, WRITE_DEADLINE_S)
        answer = await self._inventory.nvml.change(
            seen.index, seen.uuid, LockClocks(clock_mhz), WRITE_DEADLINE_S
        )
        fault = answer if isinstance(answer, Fault) else None
        if fault := self._clocks.finished(seen.uuid, clock_mhz, fault, time.monotonic()):
            self._failed(
                seen, f"locking clocks at {clock_mhz} MHz" if clock_mhz else "unlocking clocks", fault
            )

    def _failed(self, seen: Sighting, what: str, fault: Fault) -> None:
        self._events.record(
            "cap_failed", f"{self._label(seen)}: {what} failed: {fault.message}", [seen.bus_id]
        )

    def _record(self, drifts: Sequence[Drift]) -> None:
        """Records like drifts as one event, since a driver reload changes every card at once."""
        alike: dict[str, list[Sighting]] = {}
        for drift in drifts:
            identity = self._seen[drift.bus_id].identity
            is_at_default = identity is not None and matches(identity.default_limit_w, drift.to_w)
            if self._limits.has_rebooted and drift.from_w is None and is_at_default:
                continue  # Every boot resets the limits.
            self._drifted_at.setdefault(drift.bus_id, deque(maxlen=16)).append(time.monotonic())
            what = f"was found at {drift.to_w:g} W"
            if drift.from_w is not None:
                what = f"was changed from {drift.from_w:g} to {drift.to_w:g} W, not by rigd"
            wanted = text.figure(self._governor.caps[drift.bus_id].wanted_w, " W")
            alike.setdefault(f"{what}; setting {wanted}", []).append(self._seen[drift.bus_id])
        for what, group in alike.items():
            who = (
                self._label(group[0])
                if len(group) == 1
                else f"cards {text.ranges(s.index or 0 for s in group)}"
            )
            self._events.record("drift", f"{who}: the limit {what}", [seen.bus_id for seen in group])

    def _label(self, seen: Sighting) -> str:
        name = self._cabling.config.settings_for(seen.bus_id, seen.uuid).name
        return f"card {seen.index} ({name or seen.bus_id})"
