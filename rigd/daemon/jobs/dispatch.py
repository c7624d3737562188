"""Asks the queue's policy which jobs start, and launches them."""

import os
import secrets
import sqlite3
import time
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from rigd.base import text
from rigd.costmodel.batchplan import Plan
from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.events import Events
from rigd.daemon.health import Health
from rigd.daemon.jobs.book import Jobs
from rigd.daemon.jobs.monitor import JobMonitor
from rigd.daemon.jobs.openjob import OpenJob
from rigd.daemon.jobs.outages import Outages
from rigd.daemon.links import Links
from rigd.daemon.machine import Machine
from rigd.daemon.power.control import Power
from rigd.daemon.power.energy import Meter
from rigd.daemon.probes.prober import Prober
from rigd.daemon.results import ProbeResults
from rigd.daemon.schedule import Scheduled
from rigd.daemon.store.store import Store
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN, RigError
from rigd.host import hostfacts, sockets
from rigd.host.launchers import Spawn
from rigd.model.cards import Card, name_cards
from rigd.model.config import Config
from rigd.model.jobs import Forecast, Order, Want
from rigd.policy import schedule
from rigd.policy.cards.states import obstacle
from rigd.policy.health.host_rules import shared_memory
from rigd.policy.jobs import endless, kinds, launch, members, multirig, queue
from rigd.policy.jobs.decisions import Start, Wait
from rigd.policy.jobs.ending import Ending
from rigd.policy.jobs.forecast import describe_rig, forecast, is_measured, tuning_time
from rigd.policy.power import jobs as job_power

MEMORY_SHARE = 0.95  # Jobs may reserve this share of the host's memory by default.
HOST_PAUSE_S = 3  # No job starts for this long after the host has failed to start one.
LEADER_GONE_S = 900  # longer than a leader waits for a rig that has dropped out
MOST_DROPPED = 2000  # This bounds one pass, so that the caps never wait long.


class Surroundings(Protocol):
    """The parts of the daemon that the dispatcher uses."""

    machine: Machine
    store: Store
    events: Events
    inventory: Inventory
    links: Links
    results: ProbeResults
    health: Health
    power: Power
    prober: Prober
    jobs: Jobs
    monitor: JobMonitor
    outages: Outages
    meter: Meter
    scheduled: Scheduled

    @property
    def config(self) -> Config: ...
    @property
    def why_no_jobs(self) -> str | None: ...
    @property
    def why_no_cuda(self) -> str | None: ...
    def cards(self) -> list[Card]: ...
    def mend_folders(self) -> None: ...
    def wake(self) -> None: ...


class Dispatcher:
    def __init__(self, rig: Surroundings, package_dir: str) -> None:
        self.in_order: list[OpenJob] = []  # The jobs that the latest pass has considered, in its order.
        self._rig = rig
        self._package_dir = package_dir
        self._pause: tuple[float, str] | None = None  # until when, and why
        self._last_start: dict[int, int] = {}  # For each user, the number of their latest job's start.

    @property
    def memory_bytes(self) -> int:
        gib = self._rig.config.jobs.memory_gib
        return round(gib * 2**30 if gib else hostfacts.memory_bytes() * MEMORY_SHARE)

    @property
    def any_in_line(self) -> bool:
        return any(entry.in_line for entry in self._rig.jobs.entries("queued"))

    def plan(self, order: Order, cards: Sequence[Card]) -> tuple[Plan, Forecast]:
        """Returns the plan, and the forecast behind it."""
        rig, request = self._rig, order.request
        if order.want.no_cards:
            return Plan(), Forecast((), None, None, None, None, None, None, (), None, None)
        if seat := order.seat:
            foreseen, measured = multirig.forecast(request, seat), multirig.is_measured(seat)
        else:
            takes_k = request.fills_accum or request.is_driven  # rigd.train measures afresh.
            profiles = rig.store.profiles(order.caller.uid) if takes_k else []
            foreseen = forecast(request, cards, profiles, rig.links.benches(rig.cards()))
            measured = is_measured(request, len(cards), profiles)
        return launch.plan_at_launch(request, foreseen, measured), foreseen

    def schedule(self) -> bool:
        """Starts what can start. Returns whether a job is waiting for its caps.

        All is decided afresh each time, so a card that falls sick before the start is not chosen again.
        """
        rig, jobs = self._rig, self._rig.jobs
        if not (jobs.entries("queued") and not jobs.stopping):
            jobs.starting, self.in_order = [], []
            return False
        rig.power.replan()
        self._decide(free := self._free_to_start())
        self.in_order = free
        rig.power.replan()
        if self._held_after_outage():
            return False
        if jobs.starting:
            cards = {card.bus_id: card for card in rig.cards()}
            for entry in jobs.starting:
                if not entry.awaits_seat:
                    self._try_start(entry, cards)
        return any(entry.starting for entry in jobs.starting)

    def _held_after_outage(self) -> bool:
        """Returns True if nothing starts in this pass, as the others may now get other cards and watts."""
        rig = self._rig
        with rig.store.attempting("the jobs that are held since a power cut"):
            if not rig.outages.hold_repeats(rig.jobs.starting):
                return False
            rig.wake()
        for entry in rig.jobs.starting:
            if entry.job.state == "queued":
                self._set_decision(entry, Wait("waiting for its turn", in_line=True))
        rig.jobs.starting = []
        return True

    def _free_to_start(self) -> list[OpenJob]:
        self._cancel_orphans()
        free, now = [], time.monotonic()
        for entry in sorted(self._rig.jobs.entries("queued"), key=lambda entry: entry.place):
            if entry.order.request.hosts and now >= entry.leased_until:
                self._stand_aside(entry)
            elif why := self._own_reason_to_wait(entry, now):
                self._set_decision(entry, Wait(why))
            else:
                free.append(entry)
        if len({entry.job.uid for entry in free}) > 1:
            return members.in_turns(free, lambda entry: (entry.place[:3], entry.job.uid), self._last_start)
        return free

    def _own_reason_to_wait(self, entry: OpenJob, now: float) -> str | None:
        if entry.gate and entry.gate.pending:
            return entry.gate.reason
        if (start_at_unix_s := entry.job.start_at_unix_s) and time.time() < start_at_unix_s:
            return f"waiting until {text.moment(start_at_unix_s)}, by its --at"
        if entry.failed_launch and now < entry.failed_launch[0]:
            return f"waiting to try again, since it could not start: {entry.failed_launch[1]}"
        job, order, scheduled, access = (
            entry.job,
            entry.order,
            self._rig.scheduled.now,
            self._rig.config.access,
        )
        if not (scheduled.start_jobs or order.request.now):
            when = schedule.until(scheduled.jobs_start_unix_s)
            return f"waiting {when} by the schedule; `rigctl release {job.id} --now` lets it through"
        is_rationed = access.max_monthly_kwh and order.want.member_uid is not None
        if (
            is_rationed
            and not order.want.no_cards
            and (why := members.over_energy(self._rig.meter.kwh_this_month(job.uid), access))
        ):
            return why
        if self._rig.prober.nccl_checks.has_failed(entry.order):
            return "waiting: reboot needed, since its torch's NCCL no longer starts after a card was lost"
        return None

    def _cancel_orphans(self) -> None:
        """Cancels the jobs that were to follow one that did not succeed, and those that follow them."""
        jobs = self._rig.jobs
        endings: dict[int, tuple[OpenJob, Ending]] = {}
        for entry in jobs.entries("queued"):
            gate = entry.gate
            # A job follows only earlier ones, so a chain is usually found from its first job to its last.
            if gate and (failed := gate.failed or (endings and gate.pending & endings.keys())):
                why = f"job {min(failed)}, which it was to follow, did not succeed"
                endings[entry.job.id] = entry, Ending("cancelled", EXIT_CANCELLED, why)
                if len(endings) == MOST_DROPPED:
                    break
        if endings:
            with self._rig.store.attempting("the end of a waiting job"):
                jobs.end_waiting(list(endings.values()))

    def _stand_aside(self, part: OpenJob) -> None:
        if part.order.seat:
            self._drop(part, Ending("failed", EXIT_NOT_RUN, f"could not start: it is {part.job.reason}"))
        elif time.monotonic() - part.heard_at > LEADER_GONE_S:
            self._drop(part, Ending("failed", EXIT_NOT_RUN, "the rigctl that led it has gone"))
        else:
            self._set_decision(part, Wait("waiting for its other rigs"))

    def _decide(self, waiting: Sequence[OpenJob]) -> None:
        rig = self._rig
        wants = ((entry.job.id, entry.order.want) for entry in waiting)
        decisions = queue.schedule(wants, rig.cards(), rig.power.watts(), self._host())
        for entry, (_, decision) in zip(waiting, decisions, strict=True):
            if isinstance(decision, Wait):
                try:
                    for service_id in decision.preempts:
                        rig.monitor.preempt(service_id, entry.job.id)
                except (OSError, sqlite3.Error) as error:
                    decision = self._pause_for_disk(error)
            elif time.monotonic() < entry.restart_at:
                pause, why = text.duration(kinds.pause_s(entry.job)), entry.job.earlier[-1].reason
                decision = Wait(f"waiting {pause} to start again: {why}", in_line=True)
            self._set_decision(entry, decision)
        rig.jobs.starting = [entry for entry in waiting if entry.starting]

    def _host(self) -> queue.Host:
        rig, settings = self._rig, self._rig.config.jobs
        running = rig.jobs.open_jobs("running")
        paused = self._pause[1] if self._pause and time.monotonic() < self._pause[0] else None
        if settings.scheduler != "rigd":
            paused = f"[jobs] scheduler leaves the cards to {settings.scheduler}"
        stops = queue.Stops(
            rig.why_no_jobs or paused,
            rig.why_no_cuda,
            "reboot needed, since NCCL no longer starts after a card was lost"
            if rig.results.record.nccl_broken
            else None,
            "a card was lost, and rigd first checks that NCCL still starts"
            if rig.prober.nccl_in_doubt
            else None,
        )
        ends_in_s = {
            job.id: max(0, job.time_limit_s + settings.cancel_grace_s - (job.run_s or 0))
            for job in running
            if job.time_limit_s
        }
        reserved_bytes = {job.id: job.memory_bytes for job in running if job.memory_bytes}
        return queue.Host(
            stops,
            ends_in_s,
            reserved_bytes,
            self.memory_bytes,
            settings.cancel_grace_s,
            settings.backfill_s,
            endless.among(running, settings.backfill_s),
            rig.config.access.max_cards,
            {job.id: job.uid for job in running},
            [job.id for job in running if not job.gpus],
            settings.max_without_gpus,
        )

    def preview(self, want: Want) -> Start | Wait:
        return queue.preview(want, self._rig.cards(), self._rig.power.watts(), self._host())

    def _try_start(self, entry: OpenJob, cards: dict[str, Card]) -> None:
        assert entry.starting
        own = tuple(cards[card.bus_id] for card in entry.starting.cards)
        try:
            if why := job_power.refusal(entry.order.request, own):
                raise RigError(why)
            if self._rig.power.ready(own) and not any(map(obstacle, own)):
                self._start(entry, own, entry.starting.notes)
        except (OSError, sqlite3.Error) as error:  # These are faults of the host, and none of the job's.
            self._set_decision(entry, self._pause_for_disk(error))
        except RigError as error:
            self._refuse_start(entry, error)

    def _refuse_start(self, entry: OpenJob, error: RigError) -> None:
        why = f"could not start: {error}"
        if not (entry.job.kind == "service" and entry.job.earlier):
            self._drop(entry, Ending("failed", EXIT_NOT_RUN, why))
            return
        # Only `cancel` ends a service that has run.
        if entry.failed_launch is None:
            self._rig.jobs.announce([(entry.job, why)], is_failure=True)
        entry.try_again_later(str(error))
        self._set_decision(entry, Wait(f"waiting to try again, since it {why}"))

    def _pause_for_disk(self, error: OSError | sqlite3.Error) -> Wait:
        self.pause(why := f"its start cannot be recorded: {getattr(error, 'strerror', None) or error}")
        return Wait(f"waiting: {why}")

    def pause(self, why: str) -> None:
        self._pause = time.monotonic() + HOST_PAUSE_S, why

    def _drop(self, entry: OpenJob, end: Ending) -> None:
        entry.starting = None
        with self._rig.store.attempting("the end of a waiting job"):
            self._rig.jobs.end_waiting([(entry, end)])

    def _start(self, entry: OpenJob, cards: Sequence[Card], notes: Sequence[str]) -> None:
        rig, order, launcher = self._rig, entry.order, self._rig.machine.launcher
        rig.mend_folders()
        folder, ticket = rig.jobs.folder(entry.job), secrets.token_hex(4)
        plan, foreseen = self.plan(order, cards)
        confined = launcher.confines and rig.config.jobs.confine and all(c.minor is not None for c in cards)
        setting, seat = self._setting(order, cards, str(folder.path), confined, foreseen), order.seat
        job = replace(
            entry.job,
            state="running",
            gpus=tuple(card.bus_id for card in cards),
            gpu_indices=tuple(card.index or 0 for card in cards),
            ranks=max(1, len(cards)) if order.request.launcher == "ddp" else 1,
            first_rank=seat.first_rank if seat else 0,
            reason=None,
            expected_start_unix_s=None,
            notes=(*order.notes, *notes, *self._notes(order, cards, setting)),
            plan=plan,
            micro_batches=plan.micro_batches(seat.world_size if seat else len(cards)),
            ports=setting.ports,
            unit=launcher.unit(entry.job.id, ticket),
            started_unix_s=time.time(),
            started_monotonic_s=time.monotonic(),
            run_s=0,
            terminal_folder=str(folder.path) if entry.job.interactive else None,
            package=os.path.basename(self._package_dir),
        )
        machine, settings = rig.machine, rig.config.jobs
        site = launch.Site(
            self._package_dir,
            machine.job_python_path,
            machine.job_env,
            machine.job_prefix,
            settings,
            rig.inventory.driver_version,
        )
        folder.prepare(launch.launch(job, order, setting, site), ticket, order.caller, order.request.attached)
        rig.jobs.commit(entry, job, order if seat else None)
        minors = tuple(card.minor or 0 for card in cards) if confined else None
        spawn = Spawn(
            folder,
            ticket,
            self._package_dir,
            order.caller,
            job.unit,
            minors,
            job.memory_bytes,
            settings.cancel_grace_s,
        )
        rig.monitor.follow(entry, launcher.start(spawn))
        self._last_start[job.uid] = max(self._last_start.values(), default=0) + 1
        message = f"job {job.id}: {job.name} of {job.user} started on {name_cards(cards) or 'no card'}"
        rig.events.record("job", message, job.gpus, job.id)

    def _setting(
        self, order: Order, cards: Sequence[Card], folder: str, confined: bool, foreseen: Forecast
    ) -> launch.Setting:
        rig, running = self._rig, self._rig.jobs.open_jobs("running")
        master_port, ras_port = sockets.free_ports(2, (port for job in running for port in job.ports))
        own = {card.bus_id for card in cards}
        works = rig.results.record.workaround if len(cards) > 1 else None
        near = {seen.bus_id: seen.slot.cpus for seen in rig.inventory.sightings if seen.slot}
        return launch.Setting(
            cards=launch.card_names(order.request, cards, confined),
            unconfined=launch.card_names(order.request, cards, is_confined=False),
            card_uuids=[card.uuid or "" for card in cards],
            # A card that has left keeps its old minor number, which may now be that of the job's own.
            other_minors=[
                card.minor for card in rig.cards() if card.index is not None and card.bus_id not in own
            ],
            cpus=[near.get(card.bus_id, ()) for card in cards],
            rig=multirig.describe(order.seat) if order.seat else describe_rig(cards) if cards else [],
            folder=folder,
            ports=(master_port, ras_port),
            nccl_env={k: v for k, v in works.env.items() if k not in order.request.env} if works else {},
            may_use_mps=all(job.uid == order.caller.uid for job in running if job.share_bytes),
            foreseen=foreseen,
        )

    def _notes(self, order: Order, cards: Sequence[Card], setting: launch.Setting) -> list[str]:
        notes = job_power.notes(order.request, cards)
        if order.request.tune:
            notes += tuning_time(order.request, self._rig.store.profiles(order.caller.uid))
        if setting.nccl_env:
            notes.append(
                f"NCCL gets {text.variables(setting.nccl_env)}, without which `rigctl bench` failed."
            )
        if order.request.script or len(cards) > 1:
            notes += (f"{found.message} {found.advice}" for found in shared_memory(self._rig.health.host))
        return notes

    def _set_decision(self, entry: OpenJob, decision: Start | Wait) -> None:
        if isinstance(decision, Start):
            reason = "waiting for " + ("its other rigs" if entry.awaits_seat else "its caps to be read back")
            entry.starting, entry.in_line = decision, True
        else:
            entry.starting, entry.in_line, reason = None, decision.in_line, decision.reason
        if entry.job.reason != reason:
            self._rig.jobs.update(entry, replace(entry.job, reason=reason))
