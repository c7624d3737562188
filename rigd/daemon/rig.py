"""The loop, and the operations that the API offers on the rig as a whole."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from rigd.daemon.inventory import Inventory
from rigd.daemon.jobs import Jobs
from rigd.daemon.power import Power
from rigd.errors import BadInput, Forbidden, RigError
from rigd.host.nvml_client import Nvml
from rigd.host.sysfs import Sysfs
from rigd.model.cards import Card, Status
from rigd.model.config import Config
from rigd.model.jobs import Caller, Forecast, Job, Order, Request
from rigd.model.values import PowerLimit
from rigd.policy import cardlist, launch, power, queue
from rigd.policy.cards import describe
from rigd.policy.forecast import forecast
from rigd.store.store import Store

log = logging.getLogger("rigd")

TICK_S = 1
SAMPLE_DEADLINE_S = 0.8
START_DEADLINE_S = 5  # cards without persistence mode take seconds to wake


@dataclass(frozen=True)
class Machine:
    """Where the hardware is found. The entry point chooses it."""

    sysfs_root: str
    nvml_worker_command: list[str]
    simulated: bool = False  # only ever used to label
    job_prefix: str = "rigd: "  # of the lines that rigd prints into a job's output
    job_python_path: tuple[str, ...] = ()
    job_env: dict[str, str] = field(default_factory=dict)


class Rig:
    def __init__(self, machine: Machine, config: Config, store: Store, state_dir: Path) -> None:
        self.simulated = machine.simulated
        self.store = store
        self._config = config
        self._woken = asyncio.Event()
        self._turn = asyncio.Lock()
        self._inventory = Inventory(Nvml(machine.nvml_worker_command), Sysfs(machine.sysfs_root))
        self._power = Power(config, store, self._inventory)
        site = launch.Site(
            machine.job_python_path, machine.job_env, machine.job_prefix, config.jobs.cancel_grace_s
        )
        self.jobs = Jobs(store, state_dir, site, self._woken.set)
        self._logged: set[str] = set()

    async def start(self) -> None:
        nvml = self._inventory.nvml
        await nvml.start(START_DEADLINE_S)
        if nvml.fault and nvml.fault.kind == "no_driver":
            raise RigError(
                f"{nvml.fault.message}.",
                "Get `nvidia-smi` to work first. Without cards, try `rigctl demo` or `rigd --sim demo`.",
            )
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

    async def close(self) -> None:
        await self._inventory.nvml.close()

    async def _tick(self, deadline_s: float) -> None:
        async with self._turn:
            await self._inventory.sample(deadline_s)
            await self._power.reconcile()
            cards = self.cards()
            self.jobs.observe(cards, self._inventory.read_since)
            self._schedule()
            self._log_changes(cards)

    def _schedule(self) -> None:
        if any(job.state == "queued" for job in self.jobs.open_jobs()):
            cpus = {seen.bus_id: seen.slot.cpus for seen in self._inventory.sightings if seen.slot}
            self.jobs.schedule(self.cards(), cpus)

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
                self._config.settings_for(seen.bus_id, seen.identity.uuid if seen.identity else None),
                self._power.cap(seen),
                holders.get(seen.bus_id),
            )
            for seen in self._inventory.sightings
        ]

    def status(self) -> Status:
        cards, open_jobs, driver = self.cards(), self.jobs.open_jobs(), self._inventory.nvml.driver
        running = [job for job in open_jobs if job.state == "running"]
        return Status(
            simulated=self.simulated,
            driver_version=driver.version if driver else None,
            gpus=cards,
            circuits=[power.budget(circuit, cards) for circuit in self._config.circuits],
            psus=[power.budget(psu, cards) for psu in self._config.psus],
            running_jobs=running,
            queued_jobs=len(open_jobs) - len(running),
            warnings=self._warnings(cards),
        )

    def _warnings(self, cards: list[Card]) -> list[str]:
        warnings = [*self._inventory.warnings, *power.warnings(self._config, cards)]
        present = {name for card in cards for name in (card.bus_id, card.uuid)}
        if absent := sorted(self._config.card_ids() - present):
            warnings.append(f"The configuration names cards that are not here: {', '.join(absent)}.")
        return warnings

    async def change_limit(self, gpus: str, limit: PowerLimit | None) -> None:
        """Sets a cap, or with None resets it. Returns once the cards have been read back."""
        async with self._turn:
            chosen = cardlist.select(gpus, self.cards())
            uuids = None if cardlist.is_all(gpus) else [self._uuid(card) for card in chosen]
            if limit:
                self._power.set(limit, uuids)
            else:
                self._power.reset(uuids)
            # A caller that hangs up must not cut a write off from its read-back.
            await asyncio.shield(self._power.reconcile())

    @staticmethod
    def _uuid(card: Card) -> str:
        if card.uuid is None:
            raise BadInput(f"{card.label} is {card.state}: {card.reason}.", "Leave it out of --gpus.")
        return card.uuid

    def plan(self, caller: Caller, request: Request) -> Forecast:
        cards = self._cards_for_jobs()
        choice = queue.preview(cardlist.want(request.gpus, cards), cards)
        if isinstance(choice, queue.Wait):
            raise RigError(f"the job would be {choice.reason}.", "`rigctl status` shows the cards.")
        result = forecast(request, choice.cards, self.store.profiles(caller.uid))
        return replace(
            result, reasons=(*choice.notes, *result.reasons, *launch.advice_on_accum(request, result))
        )

    def submit(self, caller: Caller, request: Request) -> Job:
        if os.geteuid() not in (0, caller.uid):
            raise Forbidden(
                "this rigd is not root, so it runs jobs for its own user only.", "Start your own."
            )
        if not request.command:
            raise BadInput("the job has no command.", "Give a script, or a command after --.")
        cards = self._cards_for_jobs()
        order = Order(caller, request, cardlist.want(request.gpus, cards))
        if isinstance(choice := queue.preview(order.want, cards), queue.Start):
            self.jobs.plan(order, choice.cards)  # refuses now what would only fail at the start
        job_id = self.jobs.add(order)
        self._schedule()
        return self.jobs.get(job_id)

    def _cards_for_jobs(self) -> list[Card]:
        cards, fault = self.cards(), self._inventory.nvml.fault
        if fault and not any(card.uuid for card in cards):
            raise RigError(
                f"no card can be seen: {fault.message}.", "Try again when `rigctl status` lists them."
            )
        return cards
