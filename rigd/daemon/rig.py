"""The loop, and the operations that the API offers on the rig as a whole."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from rigd import text
from rigd.daemon.energy import Meter
from rigd.daemon.events import Events
from rigd.daemon.inventory import Inventory
from rigd.daemon.jobs import Jobs
from rigd.daemon.limits import Limits
from rigd.daemon.openjob import OpenJob
from rigd.daemon.power import Power
from rigd.errors import BadInput, Forbidden, RigError
from rigd.host.nvml_client import Nvml
from rigd.host.sysfs import Sysfs
from rigd.model.cards import Card, Status, name_cards
from rigd.model.config import Circuit, Config
from rigd.model.energy import Draw, Outage
from rigd.model.jobs import Caller, Forecast, Job, Order, Request
from rigd.model.values import PowerLimit
from rigd.policy import cardlist, energy, launch, queue
from rigd.policy.cards import describe, obstacle
from rigd.policy.forecast import forecast
from rigd.policy.power import jobs as job_power
from rigd.policy.power.asks import Use
from rigd.store.store import Store

log = logging.getLogger("rigd")

TICK_S = 1
SAMPLE_DEADLINE_S = 0.8
START_DEADLINE_S = 5  # cards without persistence mode take seconds to wake
SUBMIT_WAIT_S = 2  # for caps, so that a job which has its cards is answered as running
OUTAGE_SHOWN_S = 86_400


@dataclass(frozen=True)
class Machine:
    """Where the hardware is found. The entry point chooses it."""

    sysfs_root: str
    nvml_worker_command: list[str]
    boot_id: str
    circuits: tuple[Circuit, ...] = ()  # known of the machine; the configuration's take their place
    simulated: bool = False  # only ever used to label
    job_prefix: str = "rigd: "  # of the lines that rigd prints into a job's output
    job_python_path: tuple[str, ...] = ()
    job_env: dict[str, str] = field(default_factory=dict)


class Rig:
    def __init__(self, machine: Machine, config: Config, store: Store, state_dir: Path) -> None:
        self.simulated = machine.simulated
        self.store = store
        self.config = config
        self.events = Events(store)
        self.meter = Meter(config.energy, config.circuits or machine.circuits, store, machine.boot_id)
        self._woken = asyncio.Event()
        self._turn = asyncio.Lock()
        self._inventory = Inventory(
            Nvml(machine.nvml_worker_command), Sysfs(machine.sysfs_root), self._resumed
        )
        site = launch.Site(
            machine.job_python_path, machine.job_env, machine.job_prefix, config.jobs.cancel_grace_s
        )
        self.jobs = Jobs(store, self.events, state_dir, site, self._woken.set)
        limits = Limits(config, store, self.events, machine.boot_id)
        self._power = Power(config, machine.circuits, limits, self._inventory, self.events, self.jobs.uses)
        self._outage = self._notice_outage() or store.record(Outage)
        self._logged: set[str] = set()

    def _notice_outage(self) -> Outage | None:
        before = self.meter.before_boot
        job_ids = self.jobs.interrupted() if before else []
        if before is None or (before.stopped and not job_ids):
            return None
        # An earlier daemon of this boot may have got this far, and held some of the jobs.
        known = self.store.record(Outage)
        outage = (
            known
            if known and known.last_draw == before.draw
            else Outage(time.time(), tuple(job_ids), before.draw)
        )
        if outage is not known:
            self.store.save_record(outage)
            self.events.record("outage", energy.describe_outage(outage))
        for job_id in job_ids:
            self.jobs.hold(job_id)
        return outage

    def _resumed(self, slept_s: float) -> None:
        self.events.record(
            "resume", f"the machine was suspended for {text.duration(slept_s)}; checking every cap"
        )
        self._woken.set()

    async def start(self) -> None:
        nvml = self._inventory.nvml
        await nvml.start(START_DEADLINE_S)
        if nvml.fault and nvml.fault.kind == "no_driver":
            raise RigError(
                f"{nvml.fault.message}.",
                "Get `nvidia-smi` to work first. Without cards, try `rigctl demo` or `rigd --sim demo`.",
            )
        await self._inventory.sample(START_DEADLINE_S)
        await self._tick(START_DEADLINE_S)

    async def run(self) -> None:
        while True:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._woken.wait(), TICK_S - time.monotonic() % TICK_S)
            self._woken.clear()
            try:
                await self._tick(SAMPLE_DEADLINE_S)
            except Exception:  # caps have to hold even while, say, the disk is full
                log.exception("this pass failed, and the next one tries again")
                await asyncio.sleep(TICK_S)

    async def stop(self) -> None:
        """Leaves the cards as they should be while there is no daemon."""
        self.jobs.stopping = True
        async with self._turn:
            await self._inventory.sample(SAMPLE_DEADLINE_S)
            await self._power.even_out()
            self._save_vitals(self.cards(), stopped=True)

    async def close(self) -> None:
        await self._inventory.nvml.close()

    async def _tick(self, deadline_s: float) -> None:
        async with self._turn:
            await self._inventory.sample(SAMPLE_DEADLINE_S)
            self._power.after_sample()
            # Caps come first: what follows writes to the disk, and may fail.
            await self._power.reconcile(deadline_s)
            cards = self.cards()
            spans = self.meter.take(self._inventory.sightings)
            self.jobs.observe(cards, spans, self.config.energy)
            self.jobs.finish(cards, self._inventory.read_since)
            if self._schedule():
                await self._power.reconcile(deadline_s)
                self._schedule()
            self._save_vitals(cards)
            self._log_changes(cards)

    def _schedule(self) -> bool:
        """Starts what can start. Returns whether a job is waiting for its caps."""
        if not self.jobs.open_jobs("queued"):
            return False
        self._power.look()
        self.jobs.schedule(self.cards(), self._power.watts())
        self._power.look()
        if starting := list(self.jobs.starting()):
            cards = {card.bus_id: card for card in self.cards()}
            for entry in starting:
                self._try_start(entry, cards)
        return any(self.jobs.starting())

    def _try_start(self, entry: OpenJob, cards: dict[str, Card]) -> None:
        assert entry.starting
        own, request = tuple(cards[card.bus_id] for card in entry.starting.cards), entry.order.request
        if why := job_power.refusal(request, own):
            self.jobs.refuse(entry, why)
        elif self._power.ready(own) and not any(map(obstacle, own)):
            notes = (*entry.starting.notes, *job_power.notes(request, own))
            cpus = {seen.bus_id: seen.slot.cpus for seen in self._inventory.sightings if seen.slot}
            self.jobs.start(entry, queue.Start(own, notes), cpus)

    def _save_vitals(self, cards: Sequence[Card], stopped: bool = False) -> None:
        circuits, psus = self._power.budget_use(cards)
        draws_w = [card.power_w for card in cards if card.power_w is not None]
        draw = Draw(time.time(), sum(draws_w) if draws_w else None, tuple(circuits), tuple(psus))
        self.meter.save(draw, self.jobs.open_jobs("running"), stopped)

    def _log_changes(self, cards: list[Card]) -> None:
        sick = (f"{card.label} is {card.state}: {card.reason}" for card in cards if card.reason)
        lines = dict.fromkeys((*sick, *self._warnings(cards)))
        for line in lines:
            if line not in self._logged:
                log.warning("%s", line)
        self._logged = set(lines)

    def cards(self) -> list[Card]:
        holders = self.jobs.holders()
        return [
            describe(
                seen,
                self.config.settings_for(seen.bus_id, seen.uuid),
                self._power.cap(seen),
                holders.get(seen.bus_id),
            )
            for seen in self._inventory.sightings
        ]

    def status(self) -> Status:
        cards, driver = self.cards(), self._inventory.nvml.driver
        circuits, psus = self._power.budget_use(cards)
        held = self.jobs.open_jobs("held")
        warnings = self._warnings(cards)
        if self._outage and (
            held or (not self._outage.job_ids and time.time() - self._outage.noticed_unix_s < OUTAGE_SHOWN_S)
        ):
            warnings.append(energy.describe_outage(self._outage))
        return Status(
            simulated=self.simulated,
            driver_version=driver.version if driver else None,
            gpus=cards,
            circuits=circuits,
            psus=psus,
            running_jobs=self.jobs.open_jobs("running"),
            queued_jobs=len(self.jobs.open_jobs("queued")),
            held_jobs=len(held),
            last_outage=self._outage,
            warnings=warnings,
        )

    def _warnings(self, cards: list[Card]) -> list[str]:
        warnings = [*self._inventory.warnings, *self._power.warnings(cards)]
        present = {name for card in cards for name in (card.bus_id, card.uuid)}
        if absent := sorted(self.config.card_ids() - present):
            warnings.append(f"The configuration names cards that are not here: {', '.join(absent)}.")
        return warnings

    async def change_limit(self, caller: Caller, gpus: str, limit: PowerLimit | None) -> None:
        """Sets a cap, or with None resets it. Returns once the cards have been read back."""
        async with self._turn:
            chosen = cardlist.select(gpus, self.cards())
            uuids = None if cardlist.is_all(gpus) else [self._uuid(card) for card in chosen]
            if limit:
                self._power.set_limit(limit, uuids)
            else:
                self._power.reset_limit(uuids)
            which = "all cards" if uuids is None else name_cards(chosen)
            what = f"set the limit of {which} to {limit}" if limit else f"reset the limit of {which}"
            self.events.record("limit", f"{caller.name} {what}", [card.bus_id for card in chosen])
            await self._power.reconcile(START_DEADLINE_S)

    @staticmethod
    def _uuid(card: Card) -> str:
        if card.uuid is None:
            raise BadInput(f"{card.label} is {card.state}: {card.reason}.", "Leave it out of --gpus.")
        return card.uuid

    def plan(self, caller: Caller, request: Request) -> Forecast:
        order, choice = self._consider(caller, request)
        if isinstance(choice, queue.Wait):
            raise RigError(f"the job would be {choice.reason}.", "`rigctl status` shows the cards.")
        use = Use(None, False, *order.limit)
        caps = self._power.caps_with({card.bus_id: use for card in choice.cards})
        cards = [
            replace(
                card,
                cap=(cap := caps[card.bus_id]),
                limit_w=card.limit_w if cap.state == "unenforced" else cap.wanted_w or card.limit_w,
            )
            for card in choice.cards
        ]
        result = forecast(request, cards, self.store.profiles(caller.uid))
        notes = (*choice.notes, *job_power.notes(replace(request, clock_mhz=None), cards))
        return replace(result, reasons=(*notes, *result.reasons, *launch.advice_on_accum(request, result)))

    async def submit(self, caller: Caller, request: Request) -> Job:
        if os.geteuid() not in (0, caller.uid):
            raise Forbidden(
                "this rigd is not root, so it runs jobs for its own user only.", "Start your own."
            )
        if not request.command:
            raise BadInput("the job has no command.", "Give a script, or a command after --.")
        order, choice = self._consider(caller, request)
        if isinstance(choice, queue.Start):
            self.jobs.plan(order, choice.cards)  # refuses now what would only fail at the start
        return await self._enqueued(self.jobs.add(order))

    async def retry(self, job_id: int, power: str | float | None, clock_mhz: int | None) -> Job:
        order = self.jobs.held_order(job_id)
        request = order.request
        order = replace(order, request=replace(request, clock_mhz=clock_mhz or request.clock_mhz))
        if power is not None:
            order = self._with_power(replace(order, request=replace(order.request, power=power)))
        self.jobs.retry(job_id, order)
        return await self._enqueued(job_id)

    async def _enqueued(self, job_id: int) -> Job:
        if self._schedule():
            self._woken.set()
            if any(entry.job.id == job_id for entry in self.jobs.starting()):
                return await self.jobs.wait(job_id, False, SUBMIT_WAIT_S)
        return self.jobs.get(job_id)

    def _consider(self, caller: Caller, request: Request) -> tuple[Order, queue.Start | queue.Wait]:
        """Refuses a job that could never start."""
        cards, fault = self.cards(), self._inventory.nvml.fault
        if fault and not any(card.uuid for card in cards):
            raise RigError(
                f"no card can be seen: {fault.message}.", "Try again when `rigctl status` lists them."
            )
        order = self._with_power(Order(caller, request, cardlist.want(request.gpus, cards)))
        watts = self._power.watts()
        queue.require_watts(order.want, cards, watts)
        return order, queue.preview(order.want, cards, watts)

    def _with_power(self, order: Order) -> Order:
        tuned = self.store.setpoint(order.caller.uid, order.request.subject) if order.request.power else None
        return job_power.with_power(order, tuned)
