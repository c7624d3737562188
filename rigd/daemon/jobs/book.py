"""The book of jobs. What is promised to a user, or cannot be found out again, is on disk before it counts."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from rigd.base import text
from rigd.daemon.events import Events
from rigd.daemon.jobs.gates import Gates
from rigd.daemon.jobs.openjob import OpenJob
from rigd.daemon.store.store import Store
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN, NotFound
from rigd.host.jobfolder import JobFolder
from rigd.model.jobs import Job, JobState, Order
from rigd.policy.cards.states import Tenants
from rigd.policy.jobs import records
from rigd.policy.jobs.ending import Ending
from rigd.policy.power.asks import JobUse

Until = Literal["started", "ended"]
AT_ONCE = 500  # A request handles so many jobs before it lets the loop go on.
MOST_CHARACTERS = 1000
START_BYTES = 2**18  # More than a start writes.


class Change(NamedTuple):
    entry: OpenJob
    job: Job
    order: Order | None = None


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
        self.gates = Gates(self._state_of)
        for entries in self._by_state.values():
            for entry in entries.values():
                entry.gate = self.gates.gate_for(entry.order.request.after)

    def _state_of(self, job_id: int) -> JobState:
        try:
            return self.get(job_id).state
        except NotFound:
            return "lost"

    def make_folder(self) -> None:
        if not self._jobs_dir.is_dir() or self._jobs_dir.stat().st_mode & 0o777 != 0o711:
            self._jobs_dir.mkdir(parents=True, exist_ok=True)
            self._jobs_dir.chmod(0o711)

    def require_disk_space(self) -> None:
        """Raises an OSError if a job's folder could not be written now."""
        with tempfile.TemporaryFile(dir=self._jobs_dir) as file:
            file.write(bytes(START_BYTES))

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

    def current(self, job: Job) -> Job:
        """Returns a job as it stands now, without reading one again that had ended and has not returned."""
        return job if job.ended and not self.entry(job.id) else self.get(job.id)

    def order(self, job_id: int) -> Order:
        return entry.order if (entry := self.entry(job_id)) else self._store.order(job_id)

    def open_jobs(self, state: JobState | None = None) -> list[Job]:
        return [entry.job for each in self._by_state if state in (None, each) for entry in self.entries(each)]

    async def listing(self, most_ended: int | None) -> list[Job]:
        by_id = {job.id: job for job in (*(each.job for each in self._unsaved.values()), *self.open_jobs())}
        for number, job in enumerate(self._store.ended_jobs(most_ended), 1):
            by_id.setdefault(job.id, job)
            if not number % AT_ONCE:
                await asyncio.sleep(0)
        return [by_id[job_id] for job_id in sorted(by_id)]

    def tenants(self) -> dict[str, Tenants]:
        found: dict[str, dict[int, int | None]] = {}
        for job in self.open_jobs("running"):
            for bus_id in job.gpus:
                found.setdefault(bus_id, {})[job.id] = job.share_bytes
        return dict(found)

    def by_supervisor(self) -> dict[tuple[str, int] | None, OpenJob]:
        """Returns the running jobs by what `launchers.supervisor_of` gives for their processes."""
        return {
            (str(each.run.folder.path), each.job.uid): each for each in self.entries("running") if each.run
        }

    def uses(self) -> dict[str, JobUse]:
        """Returns what jobs want of each card.

        On a shared one, a running job outranks a starting one, and both outrank a service that is idle.
        """
        entries = (*self.starting, *self.entries("running"))
        uses = (each for entry in entries for each in entry.uses(self.stopping).items())
        return dict(sorted(uses, key=lambda each: not each[1].lends_watts))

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
            new = [(records.held_by(job, order.caller), order) for job, order in new]
        self._store.add_jobs(new)
        for job, order in new:
            self._by_state[job.state][job.id] = entry = OpenJob(job, order)
            entry.gate = self.gates.gate_for(order.request.after)
        return [job.id for job, _ in new]

    def commit(self, entry: OpenJob, job: Job, order: Order | None = None) -> None:
        self.commit_all([Change(entry, job, order)])

    def commit_all(self, changes: Sequence[Change]) -> None:
        """Stores the records and then takes them. Where the disk refuses, nothing has changed."""
        self._store.save_jobs((job, order) for _, job, order in changes)
        for entry, job, order in changes:
            self._unsaved.pop(job.id, None)
            self._reindex(entry, job)
            if order:
                entry.order, entry.gate = order, self.gates.gate_for(order.request.after)

    def note(self, entry: OpenJob, job: Job) -> None:
        """Takes a change that a later daemon could find out again, and stores it when the disk allows."""
        self._unsaved[job.id] = entry
        self._reindex(entry, job)
        self.flush()

    def update(self, entry: OpenJob, job: Job) -> None:
        """Changes figures that are refreshed in each pass. They reach the disk with the job's next write."""
        assert job.state == entry.job.state
        entry._job = job

    def set_costs(self, costs: Mapping[int, float | None], currency: str) -> None:
        self._store.set_costs(costs, currency)
        for job_id, cost in costs.items():
            if entry := self.entry(job_id) or self._unsaved.get(job_id):
                self.update(entry, replace(entry.job, cost=cost, currency=currency))

    def flush(self) -> None:
        with self._store.attempting("jobs"):
            for job_id, entry in list(self._unsaved.items()):
                self._store.save_jobs([(entry.job, None)])
                del self._unsaved[job_id]

    def _reindex(self, entry: OpenJob, job: Job) -> None:
        if job.state != entry.job.state:
            self._by_state.get(entry.job.state, {}).pop(job.id, None)
            self._by_state.get(job.state, {})[job.id] = entry
            entry.starting, entry.in_line, entry.run = None, False, None
            entry.gate = None if job.ended else entry.gate
            self.gates.follow(job.id, job.state)
        entry._job = job
        entry.changed.notify_all()

    def stop(self, entry: OpenJob, ctrl_c: bool) -> None:
        assert entry.run
        self.note(entry, replace(entry.job, cancelling=True))  # A full disk must not prevent this.
        entry.run.stop(ctrl_c)

    def set_aside(self, entry: OpenJob, why: str) -> None:
        """Holds a job that was cut short, so that it runs again only if its user says so."""
        job = entry.job
        if job.cancelling:
            self.end(entry, Ending("cancelled", EXIT_CANCELLED, "cancelled"))
        elif job.hosts or job.interactive:
            self.end(entry, Ending("lost", EXIT_NOT_RUN, why))
        else:
            reason = f"{why}; `rigctl retry {job.id}` runs it again"
            self.commit(entry, replace(job, state="held", reason=reason))
            self.announce([(entry.job, _how_it_ended(entry.job))])

    def requeue(self, entry: OpenJob, job: Job, order: Order, why: str, is_failure: bool = False) -> None:
        self.commit(entry, job, order)
        entry.leased_until, entry.heard_at = 0, time.monotonic()
        self.announce([(job, why)], is_failure)

    def end(self, entry: OpenJob, end: Ending) -> None:
        """Ends a job that was running. A later daemon could find that out again, so it waits for no disk."""
        self.note(entry, job := records.ended(entry.job, end, time.time()))
        self.announce([(job, _how_it_ended(job))])

    def end_waiting(self, endings: Sequence[tuple[OpenJob, Ending]]) -> None:
        # Others can wait for the next pass, or thousands of single cancels would take a pass each.
        if len(endings) > 1 or any(entry.starting for entry, _ in endings):
            self._wake()
        changes = [Change(entry, records.ended(entry.job, end, time.time())) for entry, end in endings]
        self.commit_all(changes)
        self.announce([(job, _how_it_ended(job)) for _, job, _ in changes])

    def announce(self, news: Sequence[tuple[Job, str]], is_failure: bool = False) -> None:
        """Records one event, however many jobs it concerns."""
        if not news:
            return
        (job, words), gpus = news[0], tuple[str, ...]()
        if len(news) == 1:
            is_failure |= job.state in ("failed", "lost", "timed_out")
            message, gpus = f"job {job.id}: {words} ({_describe_run(job)})", job.gpus
        else:
            jobs = text.numbered("job", (each.id for each, _ in news))[:MOST_CHARACTERS]
            message = f"{jobs}: {words if all(words == other for _, other in news) else job.state}"
        job_ids = [each.id for each, _ in news] if len(news) > 1 else []
        self._events.record(
            "job", message, gpus, job.id, is_failure=is_failure, is_ending=job.ended, job_ids=job_ids
        )


def _describe_run(job: Job) -> str:
    """Returns the job's name and user, and how long its latest attempt ran."""
    run_s = job.run_s
    if run_s is None and job.earlier and (last := job.earlier[-1]).ended_unix_s and last.started_unix_s:
        run_s = max(0, last.ended_unix_s - last.started_unix_s)
    return f"{job.name} of {job.user}" + ("" if run_s is None else f", ran {text.duration(run_s)}")


def _how_it_ended(job: Job) -> str:
    return f"{job.state}: {job.reason}" if job.reason and job.reason != job.state else job.state
