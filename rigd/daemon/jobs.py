"""Takes jobs in, starts them when the policy says so, and records how they end."""

import asyncio
import logging
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from rigd import jobfiles, text
from rigd.costmodel import Plan, Report
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN, NotFound, RigError
from rigd.host import sockets
from rigd.host.jobfolder import JobFolder, publish_package
from rigd.model.cards import Card, name_cards
from rigd.model.jobs import Job, JobState, Order, Profile
from rigd.policy import launch, queue
from rigd.policy.forecast import forecast
from rigd.policy.placement import link_busbw_gb_per_s
from rigd.store.store import Store

log = logging.getLogger("rigd")


@dataclass
class _Open:
    """A job that is queued or running."""

    job: Job
    order: Order
    folder: JobFolder
    started: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    control: int | None = None  # open while its supervisor is known to live
    exited_at: float | None = None
    ports: tuple[int, ...] = ()
    metered_at: float | None = None  # None once some of its energy has gone uncounted


class Jobs:
    def __init__(self, store: Store, state_dir: Path, site: launch.Site, wake: Callable[[], None]) -> None:
        self._store = store
        self._site = site
        self._wake = wake
        self._jobs_dir = state_dir / "jobs"
        self._jobs_dir.mkdir(exist_ok=True)
        self._jobs_dir.chmod(0o711)
        self._package_dir = publish_package(state_dir / "lib")
        self._children: list[subprocess.Popen[bytes]] = []
        self._open = {job.id: _Open(job, order, self.folder(job)) for job, order in store.open_jobs()}
        for entry in self._running():
            entry.job = replace(entry.job, energy_j=None)
            self._watch(entry)

    def folder(self, job: Job) -> JobFolder:
        return JobFolder(self._jobs_dir, job.id, job.uid)

    def get(self, job_id: int) -> Job:
        job = self._open[job_id].job if job_id in self._open else self._store.job(job_id)
        if job is None:
            raise NotFound(f"there is no job {job_id}.", "`rigctl jobs` lists them.")
        return job

    def open_jobs(self) -> list[Job]:
        return [entry.job for entry in self._open.values()]

    def holders(self) -> dict[str, int]:
        """The job on each card, by bus address."""
        return {bus_id: entry.job.id for entry in self._running() for bus_id in entry.job.gpus}

    async def wait(self, job_id: int, until_ended: bool, timeout_s: float | None) -> Job:
        if entry := self._open.get(job_id):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for((entry.ended if until_ended else entry.started).wait(), timeout_s)
        return self.get(job_id)

    def plan(self, order: Order, cards: Sequence[Card]) -> Plan:
        # Only {accum} is sized from earlier runs; rigd.train measures afresh.
        profiles = self._store.profiles(order.caller.uid) if order.request.fills_accum else []
        return launch.plan_at_launch(order.request, forecast(order.request, cards, profiles))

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
        job = self._store.add_job(job, order)
        self._open[job.id] = _Open(job, order, self.folder(job))
        log.info("job %d: %s submitted by %s", job.id, job.name, job.user)
        return job.id

    def cancel(self, job_id: int) -> None:
        if not (entry := self._open.get(job_id)):
            return
        if entry.job.state == "queued":
            self._end(entry, "cancelled", EXIT_CANCELLED, "cancelled before it started")
            self._wake()
        elif entry.control is not None:
            with suppress(BrokenPipeError, BlockingIOError):
                os.write(entry.control, b"c")
            self._save(entry, cancelling=True)

    def schedule(self, cards: Sequence[Card], cpus: dict[str, tuple[int, ...]]) -> None:
        waiting = [(job_id, e.order.want) for job_id, e in self._open.items() if e.job.state == "queued"]
        for job_id, decision in queue.schedule(waiting, cards):
            entry = self._open[job_id]
            if isinstance(decision, queue.Wait):
                if entry.job.reason != decision.reason:
                    entry.job = replace(entry.job, reason=decision.reason)
                continue
            try:
                self._start(entry, decision, cpus)
            except (RigError, OSError, subprocess.SubprocessError) as error:
                self._end(entry, "failed", EXIT_NOT_RUN, f"could not start: {error}")
                self._wake()

    def observe(self, cards: Sequence[Card], read_since: Callable[[Sequence[str], float], bool]) -> None:
        self._children = [child for child in self._children if child.poll() is None]
        for entry in self._running():
            own = [card for card in cards if card.bus_id in entry.job.gpus]
            self._meter(entry, own)
            self._take_report(entry, own)
            # On an older reading, the job's own last processes would pass for foreign use.
            if entry.exited_at is not None and read_since(entry.job.gpus, entry.exited_at):
                self._finish(entry)

    def _finish(self, entry: _Open) -> None:
        outcome = entry.folder.read(jobfiles.OUTCOME, jobfiles.Outcome)
        if outcome is None:
            why = entry.folder.last_words() or "it was killed, or the machine went down"
            self._end(entry, "lost", EXIT_NOT_RUN, f"its supervisor left no record: {why}")
            return
        code = outcome["exit_code"]
        state: JobState = "cancelled" if outcome["cancelled"] else "failed" if code else "succeeded"
        self._end(entry, state, code, outcome["reason"] or None, outcome["ended_unix_s"])

    def _running(self) -> list[_Open]:
        return [entry for entry in self._open.values() if entry.job.state == "running"]

    def _start(self, entry: _Open, decision: queue.Start, cpus: dict[str, tuple[int, ...]]) -> None:
        request, cards = entry.order.request, decision.cards
        plan = self.plan(entry.order, cards)
        taken = [port for other in self._open.values() for port in other.ports]
        master_port = sockets.free_port(taken)
        entry.ports = ports = master_port, sockets.free_port([*taken, master_port])
        spec = launch.launch(
            entry.job.id,
            request,
            plan,
            cards,
            cpus,
            ports,
            str(entry.folder.path),
            self._package_dir,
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
        self._children.append(entry.folder.start(spec, entry.order.caller, self._package_dir))
        entry.metered_at = time.monotonic()
        self._watch(entry)
        log.info("job %d: started on %s", entry.job.id, name_cards(cards))

    def _watch(self, entry: _Open) -> None:
        entry.started.set()
        entry.control = control = entry.folder.open_control()
        if control is None:
            entry.exited_at = time.monotonic()
            self._wake()
            return
        loop = asyncio.get_running_loop()

        def on_exit() -> None:
            loop.remove_reader(control)
            os.close(control)
            entry.control, entry.exited_at = None, time.monotonic()
            self._wake()

        # The writing end of a FIFO reports an error to poll once the reader has gone.
        loop.add_reader(control, on_exit)

    def _meter(self, entry: _Open, cards: Sequence[Card]) -> None:
        if entry.metered_at is None:
            return
        draws_w = [card.power_w for card in cards if card.power_w is not None]
        now = time.monotonic()
        if len(draws_w) < len(entry.job.gpus):
            entry.job, entry.metered_at = replace(entry.job, energy_j=None), None
            return
        energy_j = (entry.job.energy_j or 0) + sum(draws_w) * (now - entry.metered_at)
        entry.job, entry.metered_at = replace(entry.job, energy_j=round(energy_j, 1)), now

    def _take_report(self, entry: _Open, cards: Sequence[Card]) -> None:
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

    def _save(self, entry: _Open, **changes: object) -> None:
        job = replace(entry.job, **changes)
        self._store.save_job(job)
        entry.job = job

    def _end(
        self,
        entry: _Open,
        state: JobState,
        exit_code: int,
        reason: str | None,
        at_unix_s: float | None = None,
    ) -> None:
        ended_unix_s, reason = at_unix_s or time.time(), reason and text.printable(reason)
        self._save(
            entry,
            state=state,
            exit_code=exit_code,
            reason=reason,
            ended_unix_s=ended_unix_s,
            cancelling=False,
        )
        del self._open[entry.job.id]
        entry.started.set()
        entry.ended.set()
        log.info("job %d: %s%s", entry.job.id, state, f": {reason}" if reason else "")
