"""The loop that ties the daemon's parts together, and the state of the rig as a whole."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rigd import sdnotify, text
from rigd.daemon.dispatch import Dispatcher
from rigd.daemon.energy import Meter
from rigd.daemon.events import Events
from rigd.daemon.fans import Fans
from rigd.daemon.health import Health
from rigd.daemon.history import History
from rigd.daemon.inventory import Inventory
from rigd.daemon.jobs import Jobs
from rigd.daemon.limits import Limits
from rigd.daemon.links import Links
from rigd.daemon.machine import Machine
from rigd.daemon.notify import Notifier
from rigd.daemon.oversight import Oversight
from rigd.daemon.power import Power
from rigd.daemon.prober import Prober
from rigd.daemon.pruning import Pruner
from rigd.daemon.reports import Reports
from rigd.daemon.roster import Roster
from rigd.errors import BadInput, RigError
from rigd.host import package
from rigd.host.kernellog import KernelLog
from rigd.host.nvml_client import Nvml
from rigd.host.probe import Runner
from rigd.host.sysfs import Sysfs
from rigd.model.cards import Card, Status, name_cards
from rigd.model.config import Config, load_config
from rigd.model.energy import Draw, Outage
from rigd.model.health import verdict
from rigd.model.jobs import Caller
from rigd.model.power import Preview
from rigd.model.readings import Sighting
from rigd.model.values import PowerLimit
from rigd.policy import cardlist, energy
from rigd.policy.cards import Standing, describe
from rigd.policy.forecast import busbw_gb_per_s
from rigd.store.store import Store

log = logging.getLogger("rigd")

TICK_S = 1
SAMPLE_DEADLINE_S = 0.8
START_DEADLINE_S = 5  # cards without persistence mode take seconds to wake
OUTAGE_SHOWN_S = 86_400


class Rig:
    def __init__(
        self, machine: Machine, config: Config, store: Store, state_dir: Path, config_file: Path
    ) -> None:
        self.simulated = machine.simulated
        self.store = store
        self.config = config
        self.machine = machine
        self.turn = asyncio.Lock()  # of the loop, and of whatever else writes to cards
        self.metrics_address: tuple[str, int] | None = None  # where they are served
        self._config_file = config_file
        self._config_trouble: str | None = None
        self._woken = asyncio.Event()
        self._notifier = Notifier(machine.simulated)
        self._notifier.configure(config.notify)
        self.events = events = Events(store, self._notifier.offer)
        self.inventory = Inventory(
            Nvml(machine.nvml_worker_command), Sysfs(machine.sysfs_root), self._resumed
        )
        self.meter = Meter(config.energy, config.circuits or machine.circuits, store, machine.boot_id)
        self.jobs = Jobs(store, events, state_dir / "jobs", self.wake)
        package_dir = package.publish(
            state_dir / "lib", machine.boot_id, alone=not self.jobs.entries("running")
        )
        self.dispatcher = Dispatcher(self, package_dir)
        self.oversight = Oversight(
            self.jobs, store, Reports(self.jobs, store, events, self._busbw), self.wake
        )
        self._pruner = Pruner(self.jobs, store)
        limits = Limits(config, store, events, machine.boot_id)
        self.power = Power(
            config,
            machine.circuits,
            limits,
            self.inventory,
            events,
            lambda: self.jobs.uses() | self.prober.uses(),
        )
        self.roster = Roster(store, self.inventory, machine.boot_id)
        self.links = Links(config, store, self.roster.ledger.slots, machine.boot_id)
        self._log = KernelLog(machine.kernel_log, machine.boot_id)
        self.health = Health(self.inventory, self.roster, self.links, events, self._log, machine.read_host)
        self.history = History()
        self.fans = Fans(self.inventory, self.roster, store)
        runner = Runner(config.bench, (package_dir, *machine.job_python_path), machine.probe_env)
        self.prober: Prober = Prober(self, runner, config.probes_unasked)
        self._outage = self._notice_outage()
        self.oversight.adopt()
        self._logged: set[str] = set()

    def _notice_outage(self) -> Outage | None:
        """The latest there has been."""
        before, outage = self.meter.before_boot, self.store.record(Outage)
        interrupted = self.oversight.interrupted() if before else []
        if before is None or (before.stopped and not interrupted):
            return outage
        noticed = outage and outage.last_draw == before.draw  # by an earlier daemon of this boot
        if not noticed:
            outage = Outage(time.time(), tuple(entry.job.id for entry in interrupted), before.draw)
            self.store.save_record(outage)
            self.events.record("outage", energy.describe_outage(outage))
        for entry in interrupted:
            self.oversight.hold_after_outage(entry)
        return outage

    async def reload(self, who: str) -> None:
        """Returns once the cards have been read back. A file that is bad, or gone, changes nothing."""
        try:
            absent = self.config == Config() and not os.path.lexists(self._config_file)
            config = self.config if absent else load_config(self._config_file)
        except BadInput as error:
            self._config_trouble = f"The earlier configuration stays in force: {error}"
            self.events.record("config", f"not reloaded (by {who}): {error}")
            raise BadInput(error.cause, f"{error.advice} The earlier configuration stays in force.") from None
        async with self.turn:
            await self.power.configure(config)
            self.config = self.links.config = config
            self._config_trouble = None
            self._notifier.configure(config.notify)
            self.meter.configure(config.energy, config.circuits or self.machine.circuits)
            self.prober.runner.settings, self.prober.auto = config.bench, config.probes_unasked
            self._pruner.due_at = 0
            self.events.record("config", f"reloaded {self._config_file} (by {who})")
        await self._tick(START_DEADLINE_S)

    def _busbw(self, cards: Sequence[Card]) -> float | None:
        return busbw_gb_per_s(cards, self.links.benches(self.cards()))

    def wake(self) -> None:
        self._woken.set()

    def _resumed(self, slept_s: float) -> None:
        self.events.record(
            "resume", f"the machine was suspended for {text.duration(slept_s)}; checking every cap"
        )
        self._woken.set()

    async def start(self) -> None:
        nvml = self.inventory.nvml
        await nvml.start(START_DEADLINE_S)
        if nvml.fault and nvml.fault.kind == "no_driver":
            raise RigError(
                f"{nvml.fault.message}.",
                "Get `nvidia-smi` to work first. Without cards, try `rigctl demo` or `rigd --sim demo`.",
            )
        await self.inventory.sample(START_DEADLINE_S)
        await self._tick(START_DEADLINE_S)

    async def run(self) -> None:
        await asyncio.gather(self._loop(), self.health.follow_log())

    async def _loop(self) -> None:
        while not self.jobs.stopping:  # before Python 3.12, wait_for can swallow a cancellation
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._woken.wait(), TICK_S - time.monotonic() % TICK_S)
            self._woken.clear()
            try:
                await self._tick(SAMPLE_DEADLINE_S)
            except Exception:  # caps have to hold even while, say, the disk is full
                log.exception("this pass failed, and the next one tries again")
                await asyncio.sleep(TICK_S)
            sdnotify.send("WATCHDOG=1")

    async def stop(self) -> None:
        """Leaves the cards as they should be while there is no daemon."""
        self.jobs.stopping = True
        await self.prober.close()
        self.fans.stop()
        async with self.turn:
            await self.inventory.sample(SAMPLE_DEADLINE_S)
            await self.fans.restore()
            self.roster.save()
            await self.power.even_out()
            self._save_vitals(self.cards(), stopped=True)

    async def close(self) -> None:
        await self.prober.close()
        self._log.close()
        await self.inventory.nvml.close()

    async def _tick(self, deadline_s: float) -> None:
        async with self.turn:
            await self.inventory.sample(SAMPLE_DEADLINE_S)
            self.power.after_sample()
            # Caps come first: what follows writes to the disk, and may fail.
            await self.power.reconcile(deadline_s)
            self.health.observe()
            await self.fans.restore()
            cards = self.review()
            for card in cards:
                if why := self.roster.failures.get(card.uuid or ""):
                    for job_id in card.job_ids:
                        self.oversight.stop_for(job_id, f"{card.label} failed: {why}")
            self.machine.launcher.reap()
            self.oversight.observe(cards, self.meter.take(self.inventory.sightings), self.config.energy)
            self.oversight.finish(cards, self.inventory.read_since)
            if self.dispatcher.schedule():
                await self.power.reconcile(deadline_s)
                self.dispatcher.schedule()
            self.prober.advance(self.cards(), self.dispatcher.any_in_line)
            self._pruner.advance(self.config.jobs)
            self._save_vitals(cards)
            self._log_changes(cards)

    def review(self) -> list[Card]:
        """Brings the findings up to date."""
        return self.health.review(self.cards, self.power.recent_drifts(), self.prober.runner.note)

    def _save_vitals(self, cards: Sequence[Card], stopped: bool = False) -> None:
        circuits, psus = self.power.budget_use(cards)
        self.history.record(cards, circuits)
        draws_w = [card.power_w for card in cards if card.power_w is not None]
        draw = Draw(time.time(), sum(draws_w) if draws_w else None, tuple(circuits), tuple(psus))
        self.meter.save(draw, self.jobs.open_jobs("running"), stopped)

    def _log_changes(self, cards: list[Card]) -> None:
        foreign = (f"{card.label} is foreign: {card.reason}" for card in cards if card.state == "foreign")
        lines = dict.fromkeys((*foreign, *self._warnings(cards)))
        for line in lines:
            if line not in self._logged:
                log.warning("%s", line)
        self._logged = set(lines)

    def cards(self) -> list[Card]:
        tenants = self.jobs.tenants()
        return [
            describe(
                seen,
                self.config.settings_for(seen.bus_id, seen.uuid),
                self.power.cap(seen),
                tenants.get(seen.bus_id, {}),
                self._standing(seen),
            )
            for seen in self.inventory.sightings
        ]

    def _standing(self, seen: Sighting) -> Standing:
        known = self.roster.of(seen)
        return Standing(
            self.links.paths.get(seen.bus_id, ()),
            self.links.wires.get(seen.bus_id, ()),
            (known.quarantine or known.drain) if known else None,
            seen.slot.name if seen.slot else known.slot if known else None,
            self.prober.claims.get(seen.bus_id),
        )

    def status(self) -> Status:
        cards = self.cards()
        circuits, psus = self.power.budget_use(cards)
        held = self.jobs.entries("held")
        warnings = self._warnings(cards)
        for job in (running := self.jobs.open_jobs("running")):
            if job.stall:
                idle = text.duration(max(0, time.time() - job.stall.since_unix_s))
                warnings.append(
                    f"Job {job.id} has made no step for {idle}. `rigctl show {job.id}` has its stacks."
                )
        if self._config_trouble:
            warnings.append(text.unicode(self._config_trouble))
        if (listen.address if (listen := self.config.metrics.listen) else None) != self.metrics_address:
            how = "run `sudo rigctl install`" if self.machine.launcher.name == "systemd" else "restart rigd"
            warnings.append(f"[metrics] listen is not in force. See that its port is free, and {how}.")
        if troubles := self.store.troubles:
            warnings.append(f"rigd cannot store {', '.join(troubles)}: {next(iter(troubles.values()))}.")
        if outage := self._outage:
            recent = time.time() - outage.noticed_unix_s < OUTAGE_SHOWN_S
            if (
                any(entry.job.id in outage.job_ids and entry.job.gpus for entry in held)
                if outage.job_ids
                else recent
            ):
                warnings.append(energy.describe_outage(outage))
        return Status(
            simulated=self.simulated,
            driver_version=self.inventory.driver_version,
            gpus=cards,
            circuits=circuits,
            psus=psus,
            running_jobs=running,
            queued_jobs=len(self.jobs.entries("queued")),
            held_jobs=len(held),
            supervision=self.machine.launcher.name,
            config_file=text.unicode(str(self._config_file)),
            health=verdict(self.health.findings),
            last_outage=self._outage,
            warnings=warnings,
        )

    def _warnings(self, cards: list[Card]) -> list[str]:
        warnings = [*self.inventory.warnings, *self.power.warnings(cards)]
        present = {name for card in cards for name in (card.bus_id, card.uuid)}
        if absent := sorted(self.config.card_ids() - present):
            warnings.append(f"The configuration names cards that are not here: {', '.join(absent)}.")
        return warnings

    async def change_limit(self, caller: Caller, gpus: str, limit: PowerLimit | None) -> None:
        """Sets a cap, or with None resets it. Returns once the cards have been read back."""
        async with self.turn:
            chosen = cardlist.select(gpus, self.cards())
            uuids = None if cardlist.is_all(gpus) else [self._uuid(card) for card in chosen]
            if limit:
                self.power.set_limit(limit, uuids)
            else:
                self.power.reset_limit(uuids)
            which = "all cards" if uuids is None else name_cards(chosen)
            what = f"set the limit of {which} to {limit}" if limit else f"reset the limit of {which}"
            self.events.record("limit", f"{caller.name} {what}", [card.bus_id for card in chosen])
            await self.power.reconcile(START_DEADLINE_S)

    def preview_limit(self, gpus: str, limit: PowerLimit) -> Preview:
        cards = self.cards()
        chosen = None if cardlist.is_all(gpus) else [self._uuid(c) for c in cardlist.select(gpus, cards)]
        return self.power.preview(limit, chosen, cards)

    @staticmethod
    def _uuid(card: Card) -> str:
        if card.uuid is None:
            raise BadInput(f"{card.label} is {card.state}: {card.reason}.", "Leave it out of --gpus.")
        return card.uuid
