"""Gives probes their cards, one probe at a time, and starts those that rigd needs by itself."""

import asyncio
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from rigd.daemon.broadcast import Broadcast
from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.cards.registry import Registry
from rigd.daemon.events import Events
from rigd.daemon.links import Links
from rigd.daemon.power.control import Power
from rigd.daemon.probes.ncclcheck import NcclChecks
from rigd.daemon.probes.proberun import ProbeRun
from rigd.daemon.results import ProbeResults
from rigd.errors import NotFound, RigError
from rigd.host.probe import Runner
from rigd.model.cards import Card, ProbeUse, name_cards
from rigd.model.jobs import Order
from rigd.model.probes import Probe, ProbeKind
from rigd.policy import probes
from rigd.policy.cards.states import obstacle
from rigd.policy.power.asks import JobUse

log = logging.getLogger("rigd")

MOST_UNASKED = 5  # It holds for each card, so that a link which keeps changing cannot keep it busy.
QUIET_S = 10  # A card has to be idle this long before rigd measures it unasked.
MOST_WAITING = 16
ENDED_KEPT = 16
RELEASE_PASSES = 3
_USE = JobUse(None, started=True)


class Surroundings(Protocol):
    results: ProbeResults
    events: Events
    inventory: Inventory
    registry: Registry
    links: Links
    power: Power

    def cards(self) -> list[Card]: ...
    def queued_orders(self) -> Iterable[Order]: ...
    def wake(self) -> None: ...


@dataclass
class _Entry:
    work: ProbeRun
    task: "asyncio.Task[None]"


class Prober:
    def __init__(self, rig: Surroundings, runner: Runner, auto: bool) -> None:
        self.runner = runner
        self.claims: dict[str, ProbeUse] = {}  # by bus address
        self._claims_by: dict[int, dict[str, ProbeUse]] = {}
        self._rig = rig
        self.auto = auto
        self._entries: dict[int, _Entry] = {}
        self._passed = Broadcast()
        self._changed = Broadcast()
        self._idle_since: dict[str, float] = {}
        self._unasked: Counter[str] = Counter()
        self.nccl_checks = NcclChecks()

    def uses(self) -> dict[str, JobUse]:
        return {bus_id: _USE for bus_id, claim in self.claims.items() if claim == "running"}

    @property
    def nccl_in_doubt(self) -> bool:
        results, lost = self._rig.results.record, self._rig.registry.lost
        self.nccl_checks.follow(lost)
        is_new_loss = not results.nccl_broken and bool(lost - results.losses_checked)
        return is_new_loss or self._untried_job() is not None

    def _untried_job(self) -> Order | None:
        return self.nccl_checks.first_untried(self._rig.queued_orders())

    def ask(
        self,
        kind: ProbeKind,
        uid: int | None,
        cards: Sequence[Card],
        notes: Sequence[str] = (),
        seconds: float = 0,
    ) -> Probe:
        if len(self._open()) >= MOST_WAITING:
            raise RigError(f"{MOST_WAITING} probes are waiting already.", "Try again when they have run.")
        self._give_way()
        gpus = tuple(card.bus_id for card in cards)
        steps = len(gpus) + (kind == "bench" and len(gpus) > 1)
        # By the clock, so that a client does not take a later daemon's probe for its own.
        probe_id = max(int(time.time() * 1000), max(self._entries, default=0) + 1)
        probe = Probe(id=probe_id, kind=kind, uid=uid, gpus=gpus, steps=steps, notes=tuple(notes))
        rig = self._rig
        work = ProbeRun(
            probe,
            self.runner,
            rig.inventory,
            rig.registry,
            rig.links,
            rig.results,
            rig.events,
            self._changed.notify_all,
        )
        self._entries[probe.id] = entry = _Entry(work, asyncio.create_task(self._carry_out(work, seconds)))
        entry.task.add_done_callback(lambda _: work.close())
        for old in [old for old, entry in self._entries.items() if entry.task.done()][:-ENDED_KEPT]:
            del self._entries[old]
        return probe

    async def get(self, probe_id: int, timeout_s: float = 0) -> Probe:
        """Returns a probe. With a timeout, it first waits for a change."""
        if probe_id not in self._entries:
            raise NotFound("that probe is gone, as after a restart of the daemon.", "Run it again.")
        work = self._entries[probe_id].work
        if timeout_s and not work.probe.ended:
            await self._changed.wait(timeout_s)
        return work.probe

    def cancel(self, probe_id: int) -> None:
        entry = self._entries[probe_id]
        if entry.work.probe.doing != "stopping" and not entry.task.done():
            entry.work.update(doing="stopping")
            entry.task.cancel()

    async def close(self) -> None:
        while running := self._open():
            for entry in running:
                self.cancel(entry.work.probe.id)
            self._passed.notify_all()
            await asyncio.sleep(0.02)

    def advance(self, cards: Sequence[Card], jobs_waiting: bool, may_start: bool) -> None:
        """Starts the probes that are due, and wakes those that wait. Call it once in each pass."""
        now, busy = time.monotonic(), probes.in_the_way(cards)
        self._idle_since = {c.bus_id: self._idle_since.get(c.bus_id, now) for c in cards if c not in busy}
        results = self._rig.results.record
        if self.nccl_in_doubt and may_start:
            if not any(entry.work.probe.kind == "nccl" for entry in self._open()):
                self.ask("nccl", None, [])
        elif jobs_waiting:
            self._give_way()
        elif self.auto and may_start and not self._open():
            idle_s = {bus_id: now - since for bus_id, since in self._idle_since.items()}
            due = probes.unmeasured(cards, results, idle_s, QUIET_S)
            due = [card for card in due if self._unasked[card.bus_id] < MOST_UNASKED]
            if due and (due := probes.within_watts(due, self._rig.power.watts().now)):
                self.ask("links", None, due)
        self._passed.notify_all()

    def _give_way(self) -> None:
        for entry in self._open():
            if entry.work.probe.uid is None and entry.work.probe.kind == "links":
                self.cancel(entry.work.probe.id)
                self._idle_since = {}

    def _open(self) -> list[_Entry]:
        return [entry for entry in self._entries.values() if not entry.task.done()]

    async def _carry_out(self, work: ProbeRun, seconds: float) -> None:
        try:
            if work.probe.kind == "nccl":
                await self._check_nccl(work)
            else:
                await self._probe_cards(work, seconds)
        except sqlite3.Error as error:
            work.error(f"The probe did not start, since its attempt cannot be recorded: {error}.")
            self.auto = False
        except Exception as error:
            log.exception("a probe failed")
            work.error(f"rigd failed on this probe: {error!r}.")
            self.auto = False
        if work.probe.kind == "nccl":
            self._rig.results.note_losses_checked(self._rig.registry.lost)
        self._rig.wake()
        await self._passed.wait()  # so that the findings are up to date by the time that it has ended
        probe = work.probe
        work.update(state="failed" if probe.errors else "done", doing="done", steps_done=probe.steps)
        if probe.uid is None:
            self._unasked.update(probe.gpus)
        if probe.links:
            rates = dict.fromkeys(
                f"{pick(result.gb_per_s for result in probe.links):.1f}" for pick in (min, max)
            )
            bus_ids = [result.bus_id for result in probe.links]
            measured = name_cards([card for card in self._rig.cards() if card.bus_id in bus_ids])
            self._rig.events.record("probe", f"measured {measured}: {' to '.join(rates)} GB/s", bus_ids)

    async def _probe_cards(self, work: ProbeRun, seconds: float) -> None:
        left = list(work.probe.gpus)
        while left:  # in several turns where the watts do not suffice for all at once
            async with self._claiming(work, lambda cards: self._still_fit(work, left, cards)) as batch:
                if batch and work.probe.kind == "pulse":
                    await work.pulse(batch[0], seconds)
                elif batch:
                    await work.copies(batch)
                    await self._reduce(work, batch)
                left[:] = [bus_id for bus_id in left if bus_id not in {card.bus_id for card in batch}]

    async def _reduce(self, work: ProbeRun, batch: Sequence[Card]) -> None:
        measured = {result.bus_id for result in work.probe.links if not result.bad_bytes}
        sound = [card for card in batch if card.bus_id in measured]
        due = work.probe.kind == "bench" and len(sound) > 1 and not work.probe.allreduce
        if due and (failure := await work.allreduce(sound, probes.ladder(sound))):
            work.allreduce_failed(sound, failure)

    @staticmethod
    def _still_fit(work: ProbeRun, left: list[str], cards: Sequence[Card]) -> list[Card]:
        by_bus_id = {card.bus_id: card for card in cards}
        for bus_id in list(left):
            if why := probes.unfit(by_bus_id[bus_id]) if bus_id in by_bus_id else f"{bus_id} is gone":
                work.error(f"Not probed: {why}.")
                left.remove(bus_id)
        return [by_bus_id[bus_id] for bus_id in left]

    async def _check_nccl(self, work: ProbeRun) -> None:
        like, why_broken = self._untried_job(), None
        try:
            why_broken = await self._try_nccl(work, like)
        finally:  # A check that could not be made holds no job up.
            self.nccl_checks.note(like, why_broken)
        if why_broken and not self.nccl_checks.has_passed:
            self._rig.results.note_nccl_broken(why_broken)

    async def _try_nccl(self, work: ProbeRun, like: Order | None) -> str | None:
        """Tries NCCL on two sound cards, and returns why it fails. A dead card can stop it on all."""
        results, watts = self._rig.results.record, self._rig.power.watts

        def pair(cards: Sequence[Card]) -> list[Card] | None:
            usable = [
                card
                for card in cards
                if not (obstacle(card) or card.failure) and card.uuid not in results.barred
            ]
            free = probes.within_watts([card for card in usable if card.job_id is None], watts().now)[:2]
            if len(probes.within_watts(usable, watts().later)) < 2:
                return []
            return free if len(free) == 2 else None

        while True:  # without a claim: the jobs that wait for this check hold its place
            while pair(self._rig.cards()) is None:
                await self._passed.wait()
            async with self._claiming(work, lambda cards: pair(cards) or [], alone=False) as batch:
                if batch:
                    known = results.workaround.env if results.workaround else {}
                    failure = await work.allreduce(batch, probes.short_ladder(known), like)
                    whose = f" with the torch of a job of {like.caller.name}" if like else ""
                    outcome = f"failed: {failure.message}" if failure else "passed"
                    self._rig.events.record(
                        "probe", f"the check of NCCL on {name_cards(batch)}{whose} {outcome}"
                    )
                    self.nccl_checks.has_passed |= failure is None
                    # CUDA itself may be down now. But a probe that has never worked here proves nothing.
                    is_telling = failure and (failure.started or (results.best_gb_per_s and not like))
                    return failure.message if failure and is_telling else None
                if pair(self._rig.cards()) == []:
                    return None

    @asynccontextmanager
    async def _claiming(
        self, work: ProbeRun, wanted: Callable[[Sequence[Card]], list[Card]], alone: bool = True
    ) -> AsyncIterator[list[Card]]:
        """Claims the cards once they are free and at their caps. `alone` wants their uplinks free too."""
        rig = self._rig
        batch: list[Card] = []
        failed_before = set(rig.registry.failures)
        try:
            batch = await self._claim(work, wanted, alone and work.probe.kind != "pulse")
            if batch:
                rig.results.begin_attempt([card.uuid or "" for card in batch])
                work.update(state="running")
            yield batch
        finally:
            try:
                await self._until_read(batch)
            finally:
                self._set_claims(work, {})
                corrupting = {result.uuid for result in work.probe.links if result.bad_bytes}
                felled = rig.registry.failures.keys() - failed_before - corrupting
                failed = (card for card in batch if card.uuid in felled or card.bus_id in rig.registry.lost)
                if batch:
                    rig.results.end_attempt(card.uuid for card in failed if card.uuid)
                rig.wake()

    async def _claim(
        self, work: ProbeRun, wanted: Callable[[Sequence[Card]], list[Card]], alone: bool
    ) -> list[Card]:
        while own := wanted(cards := self._fresh_cards()):
            headroom = self._rig.power.watts().now
            around = probes.area(own, cards) if alone else own
            reserved: dict[str, ProbeUse] = {card.bus_id: "reserved" for card in around}
            mine = self._claims_by.get(work.probe.id, {})
            if users := probes.in_the_way(around):
                work.update(doing=f"waiting for {name_cards(users)}, in use")
                # As in the queue, waiting for another program holds nobody up.
                self._set_claims(work, reserved if all(card.job_id for card in users) else {})
            elif held := [card for card in own if mine.get(card.bus_id) == "running"]:
                if headroom.shortfall(card.bus_id for card in held):  # they went while the caps were written
                    self._set_claims(work, {})
                elif self._rig.power.ready(held):
                    return held
            elif self.uses() and "running" not in mine.values():
                work.update(doing="waiting for another probe")
                self._set_claims(work, reserved)
            elif batch := probes.within_watts(own, headroom):
                work.update(doing="waiting for the caps to be read back")
                self._set_claims(work, reserved | {card.bus_id: "running" for card in batch})
                self._rig.power.replan()
                self._rig.wake()
            else:
                work.update(doing="waiting for watts")
                self._set_claims(work, {})
            await self._passed.wait()
        return []

    def _fresh_cards(self) -> list[Card]:
        self._rig.power.replan()  # a job may have started since the last
        return self._rig.cards()

    def _set_claims(self, work: ProbeRun, claims: dict[str, ProbeUse]) -> None:
        self._claims_by = {
            key: own for key, own in (self._claims_by | {work.probe.id: claims}).items() if own
        }
        claimed = [claim for own in self._claims_by.values() for claim in own.items()]
        self.claims = dict(sorted(claimed, key=lambda claim: claim[1] == "running"))

    async def _until_read(self, batch: Sequence[Card]) -> None:
        """Waits for new readings, as on old ones the probe looks foreign and a card that it broke sound."""
        ended_at = time.monotonic()
        for _ in range(RELEASE_PASSES if batch else 0):
            self._rig.wake()
            await self._passed.wait()
            if self._rig.inventory.read_since([card.bus_id for card in batch], ended_at):
                return
