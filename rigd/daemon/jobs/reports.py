"""Takes in what a job's ranks report of themselves: its plan, its figures, and whether it has stalled."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from rigd.base import text
from rigd.costmodel.steptime import Timing
from rigd.daemon.events import Events
from rigd.daemon.jobs.book import Jobs
from rigd.daemon.jobs.openjob import OpenJob
from rigd.daemon.jobs.run import Run
from rigd.daemon.store.store import Store
from rigd.model.cards import Card
from rigd.model.jobs import Profile
from rigd.policy.jobs import observation
from rigd.policy.jobs.placement import link_busbw_gb_per_s
from rigd.runtime import jobfiles
from rigd.runtime.reports import Report


class Reports:
    def __init__(
        self,
        jobs: Jobs,
        store: Store,
        events: Events,
        busbw_gb_per_s: Callable[[Sequence[Card]], float | None],
    ) -> None:
        self._jobs = jobs
        self._store = store
        self._events = events
        self._busbw_gb_per_s = busbw_gb_per_s

    def take(self, entry: OpenJob, run: Run, cards: Sequence[Card]) -> None:
        with suppress(ValueError, ArithmeticError):  # the files are the user's, and may hold any figures
            self._take(entry, run, cards)

    def _take(self, entry: OpenJob, run: Run, cards: Sequence[Card]) -> None:
        if report := run.folder.read(jobfiles.REPORT, Report):
            self._from_helper(entry, run, cards, report)
        if ranks := run.folder.observations():
            self._from_hooks(entry, run, cards, ranks)
            if run.exited_at is None and entry.order.request.observe:
                self._notice_stall(entry, ranks)
        request, job = entry.order.request, entry.job
        if run.exited_at and run.succeeded and not (report or job.measuring):
            entry.job = observation.with_unused_flags(job, request, ranks)

    def _from_helper(self, entry: OpenJob, run: Run, cards: Sequence[Card], report: Report) -> None:
        entry.job = job = replace(entry.job, measured=report.measured)
        run.timing = report.timing
        if report.plan != job.plan:
            if report.ranks == len(job.gpus):
                self._remember(entry, run, cards, report.timing, report.micro_batch, 0)
            counted = None if entry.order.request.fills_accum else report.plan.micro_batches(report.ranks)
            self._jobs.note(entry, replace(job, plan=report.plan, micro_batches=counted or job.micro_batches))

    def _from_hooks(
        self, entry: OpenJob, run: Run, cards: Sequence[Card], ranks: observation.Observations
    ) -> None:
        request, first = entry.order.request, ranks[min(ranks)]
        if first.plan and first.plan != entry.job.plan:
            # A retry fills {accum} from this, so it follows the count only where {accum} is that total.
            as_filled = request.fills_accum and first.plan.accum_argument is None
            counted = entry.job.micro_batches if as_filled else first.plan.micro_batches(first.ranks)
            self._jobs.note(entry, replace(entry.job, plan=first.plan, micro_batches=counted))
        job = entry.job = replace(entry.job, measuring=entry.job.measuring or first.measuring)
        seat = entry.order.seat
        if first.trial:
            run.timing = first.trial
            if not (run.remembered or seat):
                self._remember(entry, run, cards, first.trial, request.sizing.micro_batch, 0)
        seen = observation.summarise(ranks, elsewhere=seat.world_size - len(job.gpus) if seat else 0)
        if not seen or not (request.observe or job.measuring):
            return
        if seen.layout == "helper":
            entry.job = replace(job, observed=seen)
            return
        run.timing = unit = observation.timing(seen, first, request, job.plan)
        busbw_gb_per_s = None if unit or seat else self._busbw_gb_per_s(cards)
        advice = observation.advise(seen, unit, request, job.plan.accum, busbw_gb_per_s)
        measured = observation.measured(seen, job.plan.global_batch)
        entry.job = replace(job, observed=seen, measured=measured, advice=tuple(advice))
        # Ever more rarely, since its figures settle.
        disturbed = request.tune or request.profile or request.wrap
        stored_steps, plan = run.remembered or (0, None)
        due = (
            seen.steps >= 2 * stored_steps
            or plan != job.plan
            or (run.exited_at and seen.steps > stored_steps)
        )
        if unit and due and seen.ranks == len(job.gpus) and (job.measuring or not disturbed):
            self._remember(entry, run, cards, unit, request.sizing.micro_batch, seen.steps)

    def _remember(
        self,
        entry: OpenJob,
        run: Run,
        cards: Sequence[Card],
        timing: Timing,
        micro_batch: int | None,
        steps: int,
    ) -> None:
        job, request = entry.job, entry.order.request
        driven = job.micro_batches and (request.is_driven or request.fills_accum)
        profile = Profile(
            job_id=job.id,
            measured_unix_s=time.time(),
            script=request.script,
            arguments=request.arguments,
            gpus=job.gpus,
            link_busbw_gb_per_s=link_busbw_gb_per_s(cards),
            micro_batch=micro_batch,
            timing=timing,
            script_digest=request.script_digest,
            sizing=request.sizing,
            accum=(job.micro_batches or 0) // len(job.gpus) if driven else None,
        )
        with self._store.attempting("what jobs measured"):
            self._store.save_profile(job.uid, profile)
            run.remembered = steps, job.plan

    def _notice_stall(self, entry: OpenJob, ranks: observation.Observations) -> None:
        job, stall = entry.job, observation.stall(ranks, time.time())
        entry.job = replace(job, stall=stall)
        if stall and not job.stall:
            idle = text.duration(max(0, time.time() - stall.since_unix_s))
            message = (
                f"job {job.id} has made no step for {idle}; `rigctl show {job.id}` has each rank's stack"
            )
            self._events.record("stall", message, job.gpus, job.id)
