"""Follows running jobs: what they use and report, how they end, and whether they run again."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence

from msgspec.structs import replace

from rigd.base import text
from rigd.daemon.jobs.book import Jobs
from rigd.daemon.jobs.openjob import OpenJob
from rigd.daemon.jobs.reports import Reports
from rigd.daemon.jobs.run import Run
from rigd.daemon.power.energy import Meter
from rigd.daemon.store.store import Store
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN, RigError
from rigd.host import evidence
from rigd.model.cards import Card
from rigd.model.config import J_PER_KWH, Config, EnergySettings
from rigd.model.health import OomKill
from rigd.model.jobs import Job, Source
from rigd.policy.jobs import causes, hints, kinds, multirig, records, retry
from rigd.policy.jobs.ending import Ending, ending, misstarted, overruled, unanswered, with_kept_blocks
from rigd.policy.power.energy import Span
from rigd.runtime import jobfiles


class JobMonitor:
    def __init__(
        self,
        jobs: Jobs,
        store: Store,
        reports: Reports,
        wake: Callable[[], None],
        pause_queue: Callable[[str], None],
        on_ending: Callable[[Job], None],
    ) -> None:
        """`on_ending` gets the record of each attempt as it ends."""
        self._on_ending = on_ending
        self._jobs = jobs
        self._store = store
        self._reports = reports
        self._wake = wake
        self._pause_queue = pause_queue

    def interrupted(self) -> list[OpenJob]:
        """Returns the running jobs that have left no outcome. Call it after a reboot, before `adopt`."""
        folders = ((entry, self._jobs.folder(entry.job)) for entry in self._jobs.entries("running"))
        return [entry for entry, folder in folders if not folder.is_supervised() and not folder.outcome()]

    def hold_after_outage(self, entry: OpenJob) -> None:
        """Holds a job whatever its --retries, as it may have taken the machine down. A service returns."""
        last_seen_unix_s = entry.job.metered_unix_s or entry.job.started_unix_s
        self._jobs.update(entry, replace(entry.job, energy_complete=False, ended_unix_s=last_seen_unix_s))
        why = "the machine went down while it ran"
        if kinds.returns_after_outage(entry.job, entry.order):
            self._restart(entry, Ending("lost", EXIT_NOT_RUN, why), was_cut_short=True)
        else:
            self._jobs.set_aside(entry, why)

    def adopt(self) -> None:
        for entry in self._jobs.entries("running"):
            self.follow(entry, None)

    def follow(self, entry: OpenJob, launch: Coroutine[None, None, None] | None) -> None:
        def on_change() -> None:
            entry.changed.notify_all()
            if run.exited_at is not None:
                self._wake()

        entry.gpus_seen_in_use = set()
        entry.run = run = Run(entry.job, self._jobs.folder(entry.job), launch, on_change)

    def stop_for(self, job_id: int, fault: str) -> None:
        """Stops the whole job, since its other ranks would only wait for the one whose card has failed."""
        entry = self._jobs.entry(job_id)
        if entry and entry.run and entry.job.fault is None:
            self._jobs.note(entry, replace(entry.job, fault=fault))
            entry.run.stop()

    def preempt(self, service_id: int, for_job_id: int) -> None:
        """Stops a service, or raises if the disk could not record the start of the job."""
        entry = self._jobs.entry(service_id)
        if entry and entry.run and not (entry.job.stepping_aside_for or entry.job.cancelling):
            self._jobs.require_disk_space()
            self._jobs.commit(entry, replace(entry.job, stepping_aside_for=for_job_id))
            entry.run.stop()

    def observe(self, cards: Sequence[Card], spans: Mapping[str, Span], config: Config, meter: Meter) -> None:
        shares: Counter[str] = Counter()
        for entry, _, _ in (running := self._running(cards)):
            shares.update(dict.fromkeys(entry.job.gpus, entry.job.share_bytes or 1))
        for entry, run, own in running:
            self._jobs.update(entry, _metered(entry.job, run, own, spans, shares, config.energy, meter))
            entry.gpus_seen_in_use.update(card.bus_id for card in own if _has_compute_process(card))
            run.enforce(config.jobs.cancel_grace_s)
            if entry.job.kind != "batch" or entry.job.interactive:
                run.take_load(own)
                idle_s = run.idle_s if run.idle_s >= config.jobs.idle_s else None
                self._jobs.update(entry, replace(entry.job, idle_s=idle_s))
            self._take_source(entry, run)
        for entry, run, own in running:
            self._reports.take(entry, run, own)
            self._tune(entry, run, own, spans)

    def _take_source(self, entry: OpenJob, run: Run) -> None:
        job = entry.job
        if (
            job.source_submitted
            and not job.source_started
            and (found := run.folder.read(jobfiles.SOURCE, Source))
        ):
            self._jobs.update(entry, replace(job, source_started=found))

    def finish(
        self,
        cards: Sequence[Card],
        read_since: Callable[[Sequence[str], float], bool],
        oom_kills: Callable[[], Sequence[OomKill]],
    ) -> None:
        for entry, run, own in self._running(cards):
            undoing = any(card.cap.state == "pending" and card.state == "busy" for card in own)
            # On an older reading, the job's own last processes would pass for foreign use.
            if run.exited_at is not None and read_since(entry.job.gpus, run.exited_at) and not undoing:
                self._reports.take(entry, run, own)
                with self._store.attempting(f"what became of job {entry.job.id}"):
                    self._finish(entry, run, cards, oom_kills())
        self._jobs.flush()

    def _running(self, cards: Sequence[Card]) -> list[tuple[OpenJob, Run, list[Card]]]:
        return [
            (entry, entry.run, [card for card in cards if card.bus_id in entry.job.gpus])
            for entry in self._jobs.entries("running")
            if entry.run
        ]

    def _finish(self, entry: OpenJob, run: Run, cards: Sequence[Card], oom_kills: Sequence[OomKill]) -> None:
        if run.outcome is None and run.folder.is_unused():
            self._never_started(entry, run)
            return
        entry.failed_launch = None
        job, tuning = entry.job, run.tuner.conclude() if run.tuner else None
        end = ending(run.outcome, None if run.outcome else run.folder.last_words(), tuning, job.fault)
        if run.outcome is None and not job.fault:
            end = unanswered(job.cancelling, run.has_timed_out) or end
        if run.tuner and tuning and end.state == "succeeded" and (best := run.tuner.setpoint(tuning.auto_w)):
            self._store.save_setpoint(job.uid, entry.order.request.subject, best)
        job = replace(job, tuning=tuning, idle_s=None, stall=None if run.succeeded else job.stall)
        if run.outcome and (unlogged_bytes := run.outcome.get("unlogged_bytes", 0)) > 0:
            note = f"{text.size(unlogged_bytes)} of its output could not be written to its log."
            job = replace(job, unlogged_bytes=unlogged_bytes, notes=(*job.notes, note))
        if end.state == "failed":
            end, job = causes.explain(end, job, evidence.of_failure(run.folder, job, run.outcome, oom_kills))
        job = hints.with_hints(job, entry.order, run.outcome, entry.all_cards, len(entry.gpus_seen_in_use))
        self._jobs.update(entry, job)
        end = with_kept_blocks(end, job)
        final: Ending | None = end
        objections = (run.folder.read(name, str) for name in (jobfiles.REFUSAL, jobfiles.NEVER_UPDATED))
        failure = overruled(end, *objections) or misstarted(run.outcome, entry.order)
        self._on_ending(records.ended(job, failure or end, time.time()))
        if failure and not (tuning and tuning.complete):
            final = failure
        elif job.retries_left and end.state in ("failed", "lost", "held") and not job.cancelling:
            final = self._retry(entry, end, cards)
        if final and job.kind == "service" and not job.cancelling:
            self._restart(entry, final)
        elif final and final.state == "held":
            self._jobs.update(entry, replace(entry.job, ended_unix_s=final.at_unix_s))
            self._jobs.set_aside(entry, final.reason or "")
        elif final:
            self._jobs.end(entry, final)

    def _restart(self, entry: OpenJob, end: Ending, was_cut_short: bool = False) -> None:
        before = entry.job
        why = end.reason or "it ended"
        if before.stepping_aside_for:
            why = f"it stepped aside for job {before.stepping_aside_for}"
        ended = records.ended(before, dataclasses.replace(end, reason=why), time.time())
        job, order = kinds.restarted(ended, entry.order, was_cut_short)
        for forgotten in before.earlier[: len(before.earlier) + 1 - len(job.earlier)]:
            self._jobs.folder(job, forgotten.attempt).remove()
        is_news = kinds.is_new_crash(ended, entry.order) or (end.state == "lost" and job.restarts == 1)
        self._jobs.requeue(entry, job, order, f"{why}; queued again, as attempt {job.attempt}", is_news)
        entry.restart_at = time.monotonic() + kinds.pause_s(job)

    def _retry(self, entry: OpenJob, end: Ending, cards: Sequence[Card]) -> Ending | None:
        ended = records.ended(entry.job, end, time.time())
        try:
            order = (multirig.again if entry.order.seat else retry.again)(ended, entry.order, cards)
        except RigError as error:
            self._jobs.update(entry, replace(entry.job, notes=(*entry.job.notes, error.advice)))
            why = error.cause.removesuffix(".")
            return dataclasses.replace(end, reason=f"{end.reason}; not retried, as {why}")
        job = records.again(ended, order, entry.job.retries_left - 1)
        self._jobs.requeue(entry, job, order, f"{end.reason}; queued again, as attempt {job.attempt}")
        return None

    def _never_started(self, entry: OpenJob, run: Run) -> None:
        job = entry.job
        if job.cancelling:
            self._jobs.end(entry, Ending("cancelled", EXIT_CANCELLED, "cancelled before it started"))
            return
        why, is_news = "its launch was cut short before it ran", False
        if not (run.adopted or job.fault):  # Nothing of the job itself has run, so the fault is the host's.
            is_news = entry.failed_launch is None
            cause = text.printable(run.failure or run.folder.last_words() or "its supervisor ended at once")
            why = f"could not start: {cause}"
            entry.try_again_later(cause)
            self._pause_queue(f"job {job.id} {why}")
        order = replace(entry.order, seat=None)
        again = records.again(replace(job, started_unix_s=None), order, job.retries_left)
        again = replace(again, restarts=job.restarts)
        self._jobs.requeue(entry, again, order, f"{why}; queued again", is_news)

    def _tune(self, entry: OpenJob, run: Run, cards: Sequence[Card], spans: Mapping[str, Span]) -> None:
        if not (run.tuner and cards) or entry.job.cancelling:
            return
        run.tuner.advance(cards, spans)
        if run.tuner.tuning != entry.job.tuning:
            self._jobs.note(entry, replace(entry.job, tuning=run.tuner.tuning))
        if run.tuner.tuning.complete or run.tuner.tuning.refusal:
            run.stop()


def _has_compute_process(card: Card) -> bool:
    return any(process.computes for process in card.processes or ())


def _metered(
    job: Job,
    run: Run,
    cards: Sequence[Card],
    spans: Mapping[str, Span],
    shares: Mapping[str, int],
    prices: EnergySettings,
    meter: Meter,
) -> Job:
    """Adds the latest energy. Jobs that share a card pay by the memory that they reserve."""
    since, until = run.metered_from, run.ended_at or math.inf
    job = replace(job, run_s=round(max(0, (run.ended_at or time.monotonic()) - run.started_at), 3))
    parts_j = {bus_id: spans[bus_id].within_j(since, until) for bus_id in job.gpus if bus_id in spans}
    gone = run.exited_at is not None and any(card.state != "busy" for card in cards)
    job = replace(job, energy_complete=job.energy_complete and None not in parts_j.values() and not gone)
    if more_j := sum(
        (part_j or 0) * (job.share_bytes or 1) / shares[bus_id] for bus_id, part_j in parts_j.items()
    ):
        energy_j = round((job.energy_j or 0) + more_j, 1)
        start = max(since, min(spans[bus_id].start for bus_id in parts_j))
        end = min(until, max(spans[bus_id].end for bus_id in parts_j))
        more, cost = meter.charge(job, start, max(end, start + 0.001), more_j), job.cost
        if cost is None and prices.price_per_kwh is not None:  # What it has used so far had no price.
            cost = (job.energy_j or 0) / J_PER_KWH * prices.price_per_kwh
        job = replace(
            job,
            energy_j=energy_j,
            metered_unix_s=time.time(),
            metered_monotonic_s=time.monotonic(),
            cost=cost if more.known_cost is None else round((cost or 0) + more.cost, 9),
            currency=prices.currency,
        )
    return job
