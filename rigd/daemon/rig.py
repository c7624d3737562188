"""The daemon's parts, wired together."""

import asyncio
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from rigd.base import text
from rigd.daemon.cards.cabling import Cabling
from rigd.daemon.cards.fans import Fans
from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.cards.registry import Registry
from rigd.daemon.configfile import ConfigFile
from rigd.daemon.events import Events
from rigd.daemon.health import Health
from rigd.daemon.history.reader import History
from rigd.daemon.history.recorder import Recorder
from rigd.daemon.history.trends import Trends
from rigd.daemon.jobs.book import Jobs
from rigd.daemon.jobs.dispatch import Dispatcher
from rigd.daemon.jobs.intruders import Intruders
from rigd.daemon.jobs.monitor import JobMonitor
from rigd.daemon.jobs.outages import Outages
from rigd.daemon.jobs.outlook import Outlook
from rigd.daemon.jobs.pruning import Pruner
from rigd.daemon.jobs.reports import Reports
from rigd.daemon.links import Links
from rigd.daemon.machine import Machine
from rigd.daemon.notify import Notifier
from rigd.daemon.power.control import Power
from rigd.daemon.power.energy import Meter
from rigd.daemon.power.limits import Limits
from rigd.daemon.probes.cudacheck import CudaCheck
from rigd.daemon.probes.prober import Prober
from rigd.daemon.results import ProbeResults
from rigd.daemon.schedule import Scheduled
from rigd.daemon.store.powerfile import PowerFile
from rigd.daemon.store.store import Store
from rigd.errors import BadInput, RigError
from rigd.host import package, sockets
from rigd.host.inhibitor import SleepInhibitor
from rigd.host.kernellog import KernelLog
from rigd.host.nvml_client import Nvml
from rigd.host.probe import Runner
from rigd.host.processes import CommandReader
from rigd.host.sysfs import Sysfs
from rigd.model.cards import Card, HostLoad, name_cards
from rigd.model.config import Config
from rigd.model.events import Event, Outbox
from rigd.model.health import GRAVITY, Finding
from rigd.model.jobs import Caller, Order
from rigd.model.power import Preview
from rigd.model.readings import Sighting
from rigd.model.values import PowerLimit
from rigd.policy.cabling import findings as cabling_findings
from rigd.policy.cards import cardlist
from rigd.policy.cards.states import Standing, describe
from rigd.policy.health import daemon_rules

START_DEADLINE_S = 5  # cards without persistence mode take seconds to wake


@dataclass(frozen=True)
class Base:
    """What needs no database, and lasts as long as the process does."""

    machine: Machine
    config_file: ConfigFile
    state_dir: Path
    power_file: PowerFile
    nvml: Nvml
    notifier: Notifier
    inhibitor: SleepInhibitor


class Rig:
    def __init__(self, base: Base, store: Store, state_error: RigError | None = None) -> None:
        """Wires the parts together. With `state_error`, the store stands in for one that cannot be used."""
        self.machine = machine = base.machine
        self.simulated = machine.simulated
        self.store = store
        self.state_error = state_error
        self.config_file = base.config_file
        self.turn = asyncio.Lock()  # The loop holds it, as does whatever else writes to cards.
        self.woken = asyncio.Event()
        self.stirred_at = time.monotonic()  # This is when something last happened, or someone last asked.
        self.is_resting = False  # True if the loop has left out a pass since its last one.
        self.failed_phases: dict[str, str] = {}  # The error of each of the loop's phases that fails.
        self.metrics_address: tuple[str, int] | None = None  # The metrics are served here.
        self._base = base
        if base.config_file.config:
            base.power_file.update(config=base.config_file.config)
        self.cabling = Cabling(base.power_file, machine.circuits)
        self.inhibitor = base.inhibitor
        self.notifier = base.notifier
        self.notifier.configure(self.config.notify, store.record(Outbox))
        self.recorder = Recorder(store, machine.boot_id)
        self.history = History(store, self.recorder)
        self.trends = Trends(self.history)
        self.command_reader = CommandReader()
        self.events = events = Events(store, self._on_new_event, self._uuids_of)
        self.scheduled = Scheduled(events)
        self.host_load: HostLoad | None = None
        self.inventory = Inventory(base.nvml, Sysfs(machine.sysfs_root), self._resumed)
        self.meter = Meter(lambda: self.config, store, machine.boot_id)
        self.jobs = Jobs(store, events, base.state_dir / "jobs", self.wake)
        self._package_dir = package_dir = "" if state_error else self._prepare_folders()
        self._package_modules = package.modules_in(package_dir)
        runner = Runner(lambda: self.config, (package_dir, *machine.job_python_path), machine.probe_env)
        self.results = ProbeResults(store, machine.boot_id)
        self.cuda = CudaCheck(runner, self.results, events, self.wake)
        self.intruders = Intruders(self.jobs, events)
        self.dispatcher = Dispatcher(self, package_dir)
        self.monitor = JobMonitor(
            self.jobs,
            store,
            Reports(self.jobs, store, events),
            self.wake,
            self.dispatcher.pause,
            self.cuda.take_ending,
        )
        self.outlook = Outlook(self.jobs)
        self.pruner = Pruner(self.jobs, store)
        limits = Limits(self.cabling, base.power_file, store, events, machine.boot_id, not state_error)
        self.power = Power(
            self.cabling, limits, self.inventory, events, lambda: self.jobs.uses() | self.prober.uses()
        )
        self.registry = Registry(store, self.inventory, machine.boot_id)
        self.links = Links(lambda: self.config, self.results, self.registry.ledger.slots)
        self._log = KernelLog(machine.kernel_log, machine.boot_id)
        self.fans = Fans(lambda: self.config, self.inventory, base.power_file, store, machine.boot_id)
        self.health = Health(
            self.inventory,
            self.registry,
            self.links,
            self.results,
            events,
            self._log,
            machine.read_host,
            self.fans.reports,
            self.history.lead_up,
        )
        self.prober: Prober = Prober(self, runner, self.config.probes_unasked)
        self.outages = Outages(store, events, self.jobs, self.power)
        if shutdown := self.outages.notice(self.meter.before_boot, self.monitor, self.history):
            self.recorder.boot.after = shutdown
        self.monitor.adopt()

    def _uuids_of(self, bus_ids: Sequence[str]) -> list[str]:
        return [seen.uuid for seen in self.inventory.sightings if seen.uuid and seen.bus_id in bus_ids]

    def _on_new_event(self, event: Event) -> None:
        self.recorder.note(event)
        self.notifier.offer(event)
        self.notifier.save(self.store)

    def _prepare_folders(self) -> str:
        """Returns the folder from which jobs import rigd."""
        self.jobs.make_folder()
        in_use = {job.package for job in self.jobs.open_jobs("running")}
        return package.publish(self._base.state_dir / "lib", self.machine.boot_id, in_use)

    def mend_folders(self, thoroughly: bool = True) -> None:
        """Makes the folders that jobs need again, if someone has deleted them."""
        if self._package_dir:
            self.jobs.make_folder()
            if not all(map(os.path.exists, self._package_modules[: None if thoroughly else 1])):
                package.copy_to(Path(self._package_dir))

    @property
    def config(self) -> Config:
        """Returns the configuration in force, with each card named as it is today."""
        return self.cabling.config

    async def configure(self, config: Config) -> None:
        """Call it with the turn."""
        await self.power.configure(config)
        self._base.notifier.configure(config.notify)
        self.pruner.due_at = 0

    @property
    def why_no_jobs(self) -> str | None:
        if self.state_error:
            return "rigd cannot use its state; `rigctl health` says why"
        if self.config_file.config is None:
            return "the configuration has a mistake; `rigctl health` names it"
        if trouble := self._base.power_file.trouble:
            return f"its start cannot be recorded: {trouble}"
        return None

    @property
    def why_no_cuda(self) -> str | None:
        """Returns why no job or probe can use a card for now."""
        if self.health.mismatch:
            return self.health.mismatch.message
        if self.health.reboot_signs:
            return "reboot needed, since NVIDIA's driver has had a fatal error"
        return self.cuda.reason_to_wait

    def own_faults(self) -> list[Finding]:
        file, power_file = self.config_file, self._base.power_file
        caps_known = power_file.memory.config is not None and power_file.memory.limits is not None
        faults = [daemon_rules.failed_phase(doing, error) for doing, error in self.failed_phases.items()]
        if file.error:
            faults.append(daemon_rules.bad_config(file.error, file.config is None, caps_known))
        troubles = self.store.troubles | ({"the caps": power_file.trouble} if power_file.trouble else {})
        if self.state_error:
            faults.append(daemon_rules.unusable_state(self.state_error, caps_known))
        elif troubles:
            faults.append(daemon_rules.failed_writes(troubles))
        faults += (daemon_rules.failed_delivery(*each) for each in self.notifier.failures())
        if self.store.unreadable:
            faults.append(daemon_rules.unreadable_rows(self.store.unreadable))
        return [replace(fault, message=text.unicode(fault.message)) for fault in faults]

    def findings(self) -> list[Finding]:
        """Returns the latest review's findings, with rigd's own faults as they stand even if reviews fail."""
        others = (each for each in self.health.findings if each.check not in daemon_rules.CHECKS)
        return sorted((*self.own_faults(), *others), key=lambda finding: -GRAVITY[finding.severity])

    def queued_orders(self) -> Iterable[Order]:
        return (entry.order for entry in self.jobs.entries("queued"))

    def is_admin(self, caller: Caller) -> bool:
        return caller.uid in (0, os.geteuid()) or sockets.is_member(caller, self.config.access.admin_group)

    def wake(self) -> None:
        self.woken.set()

    async def attend(self, wants_readings: bool) -> None:
        """Ends the loop's rest for a request."""
        self.stirred_at = time.monotonic()
        if self.is_resting and wants_readings:
            await self.next_pass()
        elif self.is_resting:
            self.wake()

    @property
    def has_work(self) -> bool:
        """Returns True while anything needs a pass each second."""
        power_file = self._base.power_file
        in_trouble = self.failed_phases or self.store.troubles or power_file.trouble
        in_use = self.jobs.entries("running") or self.jobs.entries("queued") or self.prober.claims
        return bool(in_trouble or in_use or power_file.memory.fans)

    async def next_pass(self) -> None:
        """Returns once the loop has made a pass that began after this call."""
        self.wake()
        while self.woken.is_set() and not self.jobs.stopping:
            await asyncio.sleep(0.002)
        async with self.turn:
            pass

    def _resumed(self, slept_s: float) -> None:
        self.events.record(
            "resume", f"the machine was suspended for {text.duration(slept_s)}; checking every cap, and CUDA"
        )
        self.cuda.ask()
        self.wake()

    async def close(self) -> None:
        await self.prober.close()
        await self.cuda.close()
        self._log.close()

    def review(self) -> list[Card]:
        """Brings the findings up to date, and returns the cards."""

        def more_findings(cards: Sequence[Card]) -> list[Finding]:
            return [
                *self.own_faults(),
                *self.cuda.findings(),
                *cabling_findings.find(self.cabling.resolved, cards),
                *filter(None, [self.outages.finding]),
                *self.trends.findings(
                    cards, self.inventory.sightings, self.config.energy, self.registry.logbook.moved_unix_s
                ),
            ]

        return self.health.review(
            self.cards, self.power.recent_drifts(), self.prober.runner.note, more_findings
        )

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
        known = self.registry.of(seen)
        return Standing(
            self.links.paths.get(seen.bus_id, ()),
            self.links.wires.get(seen.bus_id, ()),
            (known.quarantine or known.drain) if known else None,
            seen.slot.name if seen.slot else known.slot if known else None,
            self.prober.claims.get(seen.bus_id),
            self.health.failing.get(seen.bus_id),
            self.registry.is_dismissed(seen) or (self.health.host.is_container and not known),
            self.fans.curve_in_force(seen),
        )

    async def change_limit(
        self, caller: Caller, gpus: str, limit: PowerLimit | None, clock_mhz: int | None = None
    ) -> None:
        """Sets a cap or a clock lock, or with neither resets both. Returns once the cards are read back."""
        async with self.turn:
            chosen = cardlist.select(gpus, self.cards())
            uuids = None if cardlist.is_all(gpus) else [self._uuid(card) for card in chosen]
            which, done = "all cards" if uuids is None else name_cards(chosen), []
            if limit:
                self.power.set_limit(limit, uuids)
                done.append(f"set the limit of {which} to {limit}")
            if clock_mhz:
                self.power.set_clock(clock_mhz, uuids)
                done.append(f"locked the clocks of {which} at {clock_mhz} MHz")
            if not done:
                self.power.reset_limit(uuids)
                done.append(f"reset the limit of {which}")
            self.events.record(
                "limit", f"{caller.name} {' and '.join(done)}", [card.bus_id for card in chosen]
            )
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
