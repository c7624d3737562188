"""The book of jobs. What is promised to a user, or cannot be found out again, is on disk before it counts."""

import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from rigd.base import text
from rigd.daemon.events import Events
from rigd.daemon.jobs.openjob import OpenJob
from rigd.daemon.store.store import Store
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN, NotFound, RigError
from rigd.host.jobfolder import JobFolder
from rigd.model.jobs import Caller, Job, JobState, Order
from rigd.policy.cards.states import Tenants
from rigd.policy.jobs import records
from rigd.policy.jobs.ending import Ending
from rigd.policy.power.asks import JobUse

Until = Literal["started", "ended"]


class Jobs:
    def __init__(self, store: Store, events: Events, jobs_dir: Path, wake: Callable[[], None]) -> None:
        self.stopping = False
        self.starting: list[OpenJob] = []
        self._store = store
        self._events = events
        self._wake = wake
        self._jobs_dir = jobs_dir
        self._by_state: dict[JobState, dict[int, OpenJob]] = {"queued": {}, "held": {}, "running": {}}
        self._unsaved: dict[int, OpenJob] = {}
        for job, order in store.open_jobs():
            self._by_state[job.state][job.id] = OpenJob(job, order)

    def make_folder(self) -> None:
        self._jobs_dir.mkdir(exist_ok=True)
        self._jobs_dir.chmod(0o711)

    def folder(self, job: Job, attempt: int | None = None) -> JobFolder:
        return JobFolder(self._jobs_dir, job.id, attempt or job.attempt, job.uid)

    def entry(self, job_id: int) -> OpenJob | None:
        queued, held, running = self._by_state.values()
        return queued.get(job_id) or held.get(job_id) or running.get(job_id)

    def entries(self, state: JobState) -> Collection[OpenJob]:
        return self._by_state[state].values()

    def get(self, job_id: int) -> Job:
        entry = self.entry(job_id) or self._unsaved.get(job_id)
        if job := entry.job if entry else self._store.job(job_id):
            return job
        if 1 <= job_id <= self._store.last_job_id:
            raise NotFound(f"job {job_id} has been pruned.", "[jobs] keep_ended and keep_days say when.")
        raise NotFound(f"there is no job {job_id}.", "`rigctl jobs` lists them.")

    def order(self, job_id: int) -> Order:
        return entry.order if (entry := self.entry(job_id)) else self._store.order(job_id)

    def open_jobs(self, state: JobState | None = None) -> list[Job]:
        return [entry.job for each in self._by_state if state in (None, each) for entry in self.entries(each)]

    def listing(self, most_ended: int | None) -> list[Job]:
        unsaved = (entry.job for entry in self._unsaved.values())
        by_id = {job.id: job for job in (*self._store.ended_jobs(most_ended), *unsaved, *self.open_jobs())}
        return [by_id[job_id] for job_id in sorted(by_id)]

    def tenants(self) -> dict[str, Tenants]:
        found: dict[str, dict[int, int | None]] = {}
        for job in self.open_jobs("running"):
            for bus_id in job.gpus:
                found.setdefault(bus_id, {})[job.id] = job.share_bytes
        return dict(found)

    def uses(self) -> dict[str, JobUse]:
        """Returns what jobs want of each card. On a shared one, a running job outranks a starting one."""
        entries = (*self.starting, *self.entries("running"))
        return {bus_id: use for entry in entries for bus_id, use in entry.uses(self.stopping).items()}

    async def wait(self, job_id: int, until: Until, timeout_s: float | None) -> Job:
        if not (entry := self.entry(job_id)):
            return self.get(job_id)
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while not (entry.under_way if until == "started" else entry.job.ended):
            if deadline is not None and time.monotonic() >= deadline:
                break
            await entry.changed.wait(deadline and deadline - time.monotonic())
        return entry.job

    def add(self, orders: Sequence[Order]) -> list[int]:
        now, first_id = time.time(), self._store.last_job_id + 1
        new = [(records.new(job_id, order, now), order) for job_id, order in enumerate(orders, first_id)]
        if orders[0].request.hold:
            new = [(_held(job, _by(order.caller)), order) for job, order in new]
        self._store.add_jobs(new)
        for job, order in new:
            self._by_state[job.state][job.id] = OpenJob(job, order)
        return [job.id for job, _ in new]

    def commit(self, entry: OpenJob, job: Job, order: Order | None = None) -> None:
        """Stores the record and then takes it. Where the disk refuses, nothing has changed."""
        self._store.save_job(job, order)
        self._unsaved.pop(job.id, None)
        entry.order = order or entry.order
        self._reindex(entry, job)

    def note(self, entry: OpenJob, job: Job) -> None:
        """Takes a change that a later daemon could find out again, and stores it when the disk allows."""
        self._unsaved[job.id] = entry
        self._reindex(entry, job)
        self.flush()

    def update(self, entry: OpenJob, job: Job) -> None:
        """Changes figures that are refreshed in each pass. They reach the disk with the job's next write."""
        assert job.state == entry.job.state
        entry._job = job

    def flush(self) -> None:
        with self._store.attempting("jobs"):
            for job_id, entry in list(self._unsaved.items()):
                self._store.save_job(entry.job)
                del self._unsaved[job_id]

    def _reindex(self, entry: OpenJob, job: Job) -> None:
        if job.state != entry.job.state:
            self._by_state.get(entry.job.state, {}).pop(job.id, None)
            self._by_state.get(job.state, {})[job.id] = entry
            entry.starting, entry.in_line, entry.run = None, False, None
        entry._job = job
        entry.changed.notify_all()

    def cancel(self, job_id: int, ctrl_c: bool = False) -> None:
        if not (entry := self.entry(job_id)):
            return
        if entry.run:
            self.note(entry, replace(entry.job, cancelling=True))  # a full disk must not prevent this
            entry.run.stop(ctrl_c)
        else:
            when = "while it was held" if entry.job.state == "held" else "before it started"
            self.end(entry, Ending("cancelled", EXIT_CANCELLED, f"cancelled {when}"))

    def hold(self, job_id: int, caller: Caller) -> None:
        entry = self._waiting(job_id)
        if entry.job.hosts:
            raise RigError(f"job {job_id} is a part of a job on several rigs.", "It can only be cancelled.")
        if entry.job.state == "queued":
            self.commit(entry, _held(entry.job, _by(caller)))

    def hold_all(self, entries: Sequence[OpenJob], why: str) -> None:
        """Holds all of these queued jobs, or none where the disk refuses."""
        held = [_held(entry.job, why) for entry in entries]
        self._store.save_jobs(held)
        for entry, job in zip(entries, held, strict=True):
            self._reindex(entry, job)

    def release(self, job_id: int) -> None:
        entry = self._waiting(job_id)
        self.commit(entry, replace(entry.job, state="queued", reason=None))

    def prioritise(self, job_id: int, priority: int) -> None:
        entry = self._waiting(job_id)
        self.commit(entry, replace(entry.job, priority=priority))

    def _waiting(self, job_id: int) -> OpenJob:
        if (entry := self.entry(job_id)) and entry.job.state != "running":
            return entry
        advice = (
            f"`rigctl {'cancel' if entry else 'retry'} {job_id}` {'stops it' if entry else 'runs it again'}."
        )
        raise RigError(f"job {job_id} is not waiting; its state is {self.get(job_id).state}.", advice)

    def set_aside(self, entry: OpenJob, why: str) -> None:
        """Holds a job that was cut short, so that it runs again only if its user says so."""
        job = entry.job
        if job.cancelling:
            self.end(entry, Ending("cancelled", EXIT_CANCELLED, "cancelled"))
        elif job.hosts:
            self.end(entry, Ending("lost", EXIT_NOT_RUN, why))
        else:
            reason = f"{why}; `rigctl retry {job.id}` runs it again"
            self.commit(entry, replace(job, state="held", reason=reason))

    def requeue(self, job: Job, order: Order, why: str) -> None:
        entry = self.entry(job.id) or OpenJob(self.get(job.id), order)
        self.commit(entry, job, order)
        entry.waits_for = set(order.request.after)
        entry.leased_until, entry.heard_at = 0, time.monotonic()
        self._events.record("job", f"job {job.id}: {why}", job_id=job.id)

    def end(self, entry: OpenJob, end: Ending) -> None:
        job = records.ended(entry.job, end, time.time())
        # Others can wait for the next pass, or cancelling thousands would take a pass each.
        if entry.starting:
            self._wake()
        (self.note if entry.run else self.commit)(entry, job)
        why = f": {job.reason}" if job.reason and job.reason != job.state else ""
        self._events.record("job", f"job {job.id}: {job.state}{why}", job.gpus, job.id)


def _by(caller: Caller) -> str:
    return f"held by {text.printable(caller.name)}"


def _held(job: Job, why: str) -> Job:
    return replace(job, state="held", reason=f"{why}; `rigctl release {job.id}` queues it")
