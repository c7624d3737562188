"""Takes jobs in, starts them when the policy says so, and records how they end."""

import asyncio
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from rigd import jobfiles, text
from rigd.costmodel import Plan, Report
from rigd.daemon.events import Events
from rigd.daemon.openjob import OpenJob
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN, NotFound, RigError
from rigd.host import sockets
from rigd.host.jobfolder import JobFolder, publish_package
from rigd.model.cards import Card, name_cards
from rigd.model.config import EnergySettings
from rigd.model.jobs import Job, JobState, Order, Profile
from rigd.model.tuning import Tuning
from rigd.policy import launch, queue
from rigd.policy.ending import Ending, ending
from rigd.policy.energy import Span
from rigd.policy.forecast import Bench, forecast
from rigd.policy.placement import link_busbw_gb_per_s
from rigd.policy.power.admission import Watts
from rigd.policy.power.asks import Use
from rigd.store.store import Store


class Jobs:
    def __init__(
        self, store: Store, events: Events, state_dir: Path, site: launch.Site, wake: Callable[[], None]
    ) -> None:
        self.stopping = False
        self._store = store
        self._events = events
        self._site = site
        self._wake = wake
        self._jobs_dir = state_dir / "jobs"
        self._jobs_dir.mkdir(exist_ok=True)
        self._jobs_dir.chmod(0o711)
        self.package_dir = publish_package(state_dir / "lib")
        self._children: list[subprocess.Popen[bytes]] = []
        self._open = {job.id: OpenJob(job, order, self._jobs_dir) for job, order in store.open_jobs()}
        for entry in self._in("running"):
            entry.watch(wake)

    def folder(self, job: Job, attempt: int) -> JobFolder:
        return JobFolder(self._jobs_dir, job.id, attempt, job.uid)

    def get(self, job_id: int) -> Job:
        job = self._open[job_id].job if job_id in self._open else self._store.job(job_id)
        if job is None:
            raise NotFound(f"there is no job {job_id}.", "`rigctl jobs` lists them.")
        return job

    def open_jobs(self, state: JobState | None = None) -> list[Job]:
        return [entry.job for entry in self._open.values() if state in (None, entry.job.state)]

    def holders(self) -> dict[str, int]:
        """The job on each card, by bus address."""
        return {bus_id: entry.job.id for entry in self._in("running") for bus_id in entry.job.gpus}

    def uses(self) -> dict[str, Use]:
        return {bus_id: use for e in self._open.values() for bus_id, use in e.uses(self.stopping).items()}

    async def wait(self, job_id: int, until_ended: bool, timeout_s: float | None) -> Job:
        if entry := self._open.get(job_id):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for((entry.ended if until_ended else entry.started).wait(), timeout_s)
        return self.get(job_id)

    def plan(self, order: Order, cards: Sequence[Card], benches: Sequence[Bench]) -> Plan:
        # Only {accum} is sized from earlier runs; rigd.train measures afresh.
        profiles = self._store.profiles(order.caller.uid) if order.request.fills_accum else []
        return launch.plan_at_launch(order.request, forecast(order.request, cards, profiles, benches))

    def add(self, order: Order) -> int:
        request = order.request
        # The record is for people and for JSON; the order keeps the exact bytes.
        job = Job(
            id=0,
            name=text.printable(os.path.basename(request.script or request.command[0])),
            user=text.printable(order.caller.name),
            uid=order.caller.uid,
            command=tuple(map(text.unicode, request.command)),
            cwd=text.unicode(request.cwd),
            submitted_unix_s=time.time(),
        )
        job = self._store.add_job(_with_settings(job, order), order)
        self._open[job.id] = OpenJob(job, order, self._jobs_dir)
        return job.id

    def cancel(self, job_id: int) -> None:
        if not (entry := self._open.get(job_id)):
            return
        if entry.job.state != "running":
            when = "while it was held" if entry.job.state == "held" else "before it started"
            self._end(entry, Ending("cancelled", EXIT_CANCELLED, f"cancelled {when}"))
            self._wake()
        elif entry.stop():
            self._save(entry, cancelling=True)

    def stop_for(self, job_id: int, fault: str) -> None:
        """The whole job, since its other ranks would only wait for the one whose card has failed."""
        entry = self._open[job_id]
        entry.stop()
        if entry.job.fault is None:
            self._save(entry, fault=fault)

    def interrupted(self) -> list[int]:
        """The jobs that were running and have left no outcome. Ask it after a reboot."""
        return [entry.job.id for entry in self._in("running") if entry.exited_at and not entry.outcome]

    def hold(self, job_id: int) -> None:
        """The job may be what took the machine down, so it runs again only if its owner says so."""
        entry = self._open[job_id]
        if entry.job.cancelling:
            self._end(entry, Ending("cancelled", EXIT_CANCELLED, "cancelled"))
            return
        reason = f"the machine went down while it ran; `rigctl retry {job_id}` runs it again"
        ended_unix_s = entry.job.metered_unix_s or entry.job.started_unix_s
        self._save(entry, state="held", reason=reason, energy_complete=False, ended_unix_s=ended_unix_s)

    def held_order(self, job_id: int) -> Order:
        if (job := self.get(job_id)).state != "held":
            advice = "Submit it again with `rigctl run`." if job.ended else "`rigctl jobs` shows the queue."
            raise RigError(f"job {job_id} is not held; its state is {job.state}.", advice)
        return self._open[job_id].order

    def retry(self, job_id: int, order: Order) -> None:
        held = self._open[job_id]
        keep = (
            "id",
            "name",
            "user",
            "uid",
            "command",
            "cwd",
            "submitted_unix_s",
            "energy_j",
            "energy_complete",
        )
        job = _with_settings(
            Job(**{key: getattr(held.job, key) for key in keep}, attempt=held.job.attempt + 1), order
        )
        self._store.save_job(job, order)
        self._open[job_id] = entry = OpenJob(job, order, self._jobs_dir)
        entry.ended = held.ended  # for those who are waiting already
        self._events.record("job", f"job {job_id}: queued again, as attempt {job.attempt}", job_id=job_id)

    def schedule(self, cards: Sequence[Card], watts: Watts, stops: queue.Stops) -> None:
        """Decided afresh each time, so a card that falls sick before the start is simply not chosen again."""
        waiting = [(entry.job.id, entry.order.want) for entry in self._in("queued")]
        for job_id, decision in queue.schedule(waiting, cards, watts, stops):
            entry = self._open[job_id]
            entry.in_line = isinstance(decision, queue.Start) or decision.in_line
            entry.starting = decision if isinstance(decision, queue.Start) else None
            reason = (
                decision.reason
                if isinstance(decision, queue.Wait)
                else "waiting for its caps to be read back"
            )
            if entry.job.reason != reason:
                entry.job = replace(entry.job, reason=reason)

    @property
    def any_in_line(self) -> bool:
        return any(entry.in_line for entry in self._in("queued"))

    def starting(self) -> Iterator[OpenJob]:
        return (entry for entry in self._in("queued") if entry.starting)

    def start(
        self, entry: OpenJob, decision: queue.Start, setting: launch.Setting, benches: Sequence[Bench]
    ) -> None:
        try:
            self._start(entry, decision, setting, self.plan(entry.order, decision.cards, benches))
        except (RigError, OSError, subprocess.SubprocessError) as error:
            self.refuse(entry, str(error))

    def refuse(self, entry: OpenJob, why: str) -> None:
        self._end(entry, Ending("failed", EXIT_NOT_RUN, f"could not start: {why}"))
        self._wake()

    def observe(self, cards: Sequence[Card], spans: Mapping[str, Span], prices: EnergySettings) -> None:
        self._children = [child for child in self._children if child.poll() is None]
        for entry in self._in("running"):
            entry.meter(_own(entry, cards), spans, prices)
        for entry in self._in("running"):
            self._take_report(entry, _own(entry, cards))
            self._tune(entry, _own(entry, cards), spans)

    def finish(self, cards: Sequence[Card], read_since: Callable[[Sequence[str], float], bool]) -> None:
        for entry in self._in("running"):
            undoing = any(card.cap.state == "pending" and card.state == "busy" for card in _own(entry, cards))
            # On an older reading, the job's own last processes would pass for foreign use.
            if entry.exited_at is not None and read_since(entry.job.gpus, entry.exited_at) and not undoing:
                self._finish(entry)

    def _finish(self, entry: OpenJob) -> None:
        tuning = entry.tuner.conclude() if entry.tuner else None
        end = ending(
            entry.outcome, None if entry.outcome else entry.folder.last_words(), tuning, entry.job.fault
        )
        if (
            entry.tuner
            and tuning
            and end.state == "succeeded"
            and (best := entry.tuner.setpoint(tuning.auto_w))
        ):
            self._store.save_setpoint(entry.job.uid, entry.order.request.subject, best)
        entry.job = replace(entry.job, tuning=tuning)
        self._end(entry, end)

    def _in(self, state: JobState) -> list[OpenJob]:
        return [entry for entry in self._open.values() if entry.job.state == state]

    def _start(self, entry: OpenJob, decision: queue.Start, setting: launch.Setting, plan: Plan) -> None:
        request, cards = entry.order.request, decision.cards
        taken = [port for other in self._open.values() for port in other.ports]
        master_port = sockets.free_port(taken)
        entry.ports = ports = master_port, sockets.free_port([*taken, master_port])
        spec = launch.launch(
            entry.job.id,
            request,
            plan,
            cards,
            setting,
            ports,
            str(entry.folder.path),
            self.package_dir,
            self._site,
        )
        # On disk first: after a crash the job may be found lost, but it is never started twice.
        self._save(
            entry,
            state="running",
            gpus=tuple(card.bus_id for card in cards),
            gpu_indices=tuple(card.index for card in cards),
            ranks=len(spec["ranks"]),
            reason=None,
            notes=decision.notes,
            plan=plan,
            started_unix_s=time.time(),
        )
        entry.starting = None
        self._children.append(entry.folder.start(spec, entry.order.caller, self.package_dir))
        entry.watch(self._wake)
        job = entry.job
        self._events.record(
            "job", f"job {job.id}: {job.name} of {job.user} started on {name_cards(cards)}", job.gpus, job.id
        )

    def _take_report(self, entry: OpenJob, cards: Sequence[Card]) -> None:
        report = entry.folder.read(jobfiles.REPORT, Report)
        if report is None:
            return
        entry.job = replace(entry.job, measured=report.measured)
        if report.plan != entry.job.plan:
            request = entry.order.request
            profile = Profile(
                job_id=entry.job.id,
                measured_unix_s=time.time(),
                script=request.script,
                arguments=request.arguments,
                gpus=entry.job.gpus,
                link_busbw_gb_per_s=link_busbw_gb_per_s(cards),
                micro_batch=report.micro_batch,
                timing=report.timing,
            )
            if report.ranks == len(entry.job.gpus):
                self._store.save_profile(entry.job.uid, profile)
            self._save(entry, plan=report.plan)

    def _tune(self, entry: OpenJob, cards: Sequence[Card], spans: Mapping[str, Span]) -> None:
        if not (entry.tuner and cards) or entry.job.cancelling:
            return
        entry.tuner.advance(cards, spans)
        if entry.tuner.tuning != entry.job.tuning:
            self._save(entry, tuning=entry.tuner.tuning)
        if entry.tuner.tuning.complete or entry.tuner.tuning.refusal:
            entry.stop()

    def _save(self, entry: OpenJob, **changes: object) -> None:
        job = replace(entry.job, **changes)
        self._store.save_job(job)
        entry.job = job

    def _end(self, entry: OpenJob, end: Ending) -> None:
        reason = end.reason and text.printable(end.reason)
        self._save(
            entry,
            state=end.state,
            exit_code=end.exit_code,
            reason=reason,
            ended_unix_s=end.at_unix_s or entry.job.ended_unix_s or time.time(),
            cancelling=False,
        )
        job = entry.job
        del self._open[job.id]
        entry.started.set()
        entry.ended.set()
        why = f": {reason}" if reason and reason != end.state else ""
        self._events.record("job", f"job {job.id}: {end.state}{why}", job.gpus, job.id)


def _own(entry: OpenJob, cards: Sequence[Card]) -> list[Card]:
    return [card for card in cards if card.bus_id in entry.job.gpus]


def _with_settings(job: Job, order: Order) -> Job:
    request = order.request
    power = None if request.power is None else str(request.power)
    return replace(
        job, power=power, clock_mhz=request.clock_mhz, tuning=request.tune and Tuning(request.tune)
    )
