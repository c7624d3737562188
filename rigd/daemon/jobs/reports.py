"""Takes in what a job's ranks report of themselves: its plan, its progress, and whether it has stalled."""

import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from rigd.base import text
from rigd.costmodel.steptime import Timing
from rigd.daemon.events import Events
from rigd.daemon.jobs.book import Jobs
from rigd.daemon.jobs.openjob import OpenJob
from rigd.daemon.jobs.run import Run
from rigd.daemon.store.store import Store
from rigd.host import evidence
from rigd.model.cards import Card
from rigd.model.jobs import Profile, Stall
from rigd.policy.jobs import causes, hangs, observation, progress
from rigd.policy.jobs.placement import link_busbw_gb_per_s
from rigd.policy.jobs.reports import Reported, fold
from rigd.runtime import jobfiles
from rigd.runtime.reports import Report

AFTER_DATE_CHANGE_S = 30


class Reports:
    def __init__(self, jobs: Jobs, store: Store, events: Events) -> None:
        self._jobs = jobs
        self._store = store
        self._events = events
        self._date_offset_s, self._date_set_at = time.time() - time.monotonic(), -float("inf")

    def take(self, entry: OpenJob, run: Run, cards: Sequence[Card]) -> None:
        if entry.job.kind == "batch":
            with suppress(ValueError, ArithmeticError):  # the files are the user's, and may hold any figures
                self._take(entry, run, cards)

    def _take(self, entry: OpenJob, run: Run, cards: Sequence[Card]) -> None:
        before, reported = (
            entry.job,
            Reported(run.folder.read(jobfiles.REPORT, Report), run.folder.observations()),
        )
        has_succeeded = run.exited_at is not None and run.succeeded
        folded = fold(before, entry.order, reported, len(before.gpus), has_succeeded)
        if (report := reported.report) and report.plan != before.plan and report.ranks == entry.all_cards:
            self._remember(entry, run, cards, report.timing, report.micro_batch, 0)
        if folded.job.plan != before.plan:
            self._jobs.note(entry, folded.job)
        else:
            self._jobs.update(entry, folded.job)
        if folded.observed_timing:
            self._remember_if_due(entry, run, cards, folded.observed_timing)
        if (nan_step := entry.job.progress.nan_step) and not before.progress.nan_step:
            self._report_nan(entry, nan_step)
        may_stall = entry.order.request.observe and not before.interactive  # A debugger stops it on purpose.
        if reported.ranks and run.exited_at is None and may_stall and not entry.job.fault:
            self._notice_stall(entry, run, reported.ranks)
        if stall := entry.job.stall:
            self._drop_forecasts(entry, stall)

    def _remember_if_due(self, entry: OpenJob, run: Run, cards: Sequence[Card], timing: Timing) -> None:
        """Stores what was observed ever more rarely, since the figures settle."""
        job, request, seen = entry.job, entry.order.request, entry.job.observed
        assert seen
        disturbed = request.tune or request.profile or request.wrap
        stored_steps, plan = run.remembered or (0, None)
        due = seen.steps >= 2 * stored_steps or plan != job.plan or run.exited_at is not None
        if due and seen.ranks == entry.all_cards and (request.measure or not disturbed):
            self._remember(entry, run, cards, timing, request.sizing.micro_batch, seen.steps)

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
            accum=None if request.measure else _accum_to_resume_with(entry),
            hosts=request.hosts,
            network_gb_per_s=entry.order.seat.network_gb_per_s if entry.order.seat else None,
            k_is_set_once=request.fills_accum or bool(job.observed and job.observed.framework),
            finished=run.exited_at is not None and run.succeeded and not run.halt,
        )
        with self._store.attempting("what jobs measured"):
            self._store.save_profile(job.uid, profile)
            run.remembered = steps, job.plan

    def _report_nan(self, entry: OpenJob, nan_step: int) -> None:
        """Tells of the first time only, since a script that rolls back may go NaN again and again."""
        job = entry.job
        if not any(map(progress.is_nan_warning, job.warnings)):
            self._jobs.note(entry, replace(job, warnings=(*job.warnings, progress.nan_warning(nan_step))))
            message = f"job {job.id}: its loss became NaN at step {nan_step:,} ({job.name} of {job.user})"
            self._events.record("nan", message, job.gpus, job.id)

    def _drop_forecasts(self, entry: OpenJob, stall: Stall) -> None:
        """The time left and the slowest rank were measured before the stall, and would mislead."""
        job, advice = entry.job, (causes.UNEVEN_ADVICE,) if stall.is_uneven else ()
        if not (entry.run and entry.run.succeeded):
            self._jobs.update(entry, replace(job, advice=advice, progress=replace(job.progress, eta_s=None)))

    def _notice_stall(self, entry: OpenJob, run: Run, ranks: observation.Observations) -> None:
        # The ranks give their deadlines as dates, which mean nothing until they have written them anew.
        if abs((offset_s := time.time() - time.monotonic()) - self._date_offset_s) > 1:
            self._date_offset_s, self._date_set_at = offset_s, time.monotonic()
        if time.monotonic() - self._date_set_at < AFTER_DATE_CHANGE_S:
            return
        job = entry.job
        stall = hangs.stall(evidence.of_ranks(run.folder, job, ranks), time.time())
        self._jobs.update(entry, replace(job, stall=stall))
        if not stall:
            return
        stalled = (
            f"has made no step for {text.duration(max(0, time.time() - stall.since_unix_s))}{stall.blame}"
        )
        if not job.stall:
            message = f"job {job.id} {stalled}; `rigctl show {job.id}` says where each rank is"
            self._events.record("stall", message, job.gpus, job.id)
        if job.on_stall == "fail" and stall.is_total and not job.cancelling:
            fault = f"--on-stall is fail and it {stalled}"
            # Without the record, a later daemon would take the job for cancelled, and not retry it.
            with self._store.attempting(f"why job {job.id} is stopped"):
                self._jobs.commit(entry, replace(entry.job, fault=fault, stopped_for_stall=True))
                run.stop()


def _accum_to_resume_with(entry: OpenJob) -> int | None:
    """Returns the k that the job's framework or {accum} had, whether rigd chose it or the script did."""
    job, request = entry.job, entry.order.request
    if not (request.is_driven or request.fills_accum) or job.plan.own_batch:
        return None
    if job.micro_batches:
        return job.micro_batches // entry.all_cards
    return job.observed.passes if job.observed and job.observed.framework else None
