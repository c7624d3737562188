"""Folds what a job's ranks have reported into its record, for the daemon and `rigctl exec` alike."""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from rigd.costmodel.batchplan import Plan
from rigd.costmodel.iterations import Gain
from rigd.costmodel.steptime import Timing
from rigd.model.jobs import Job, Order
from rigd.policy.jobs import observation, progress
from rigd.policy.jobs.observation import Observations
from rigd.runtime.reports import Report


@dataclass(frozen=True)
class Reported:
    """What an attempt's folder holds."""

    report: Report | None  # It comes from rigd.train.
    ranks: Observations


@dataclass(frozen=True)
class Folded:
    job: Job
    observed_timing: Timing | None = None  # It is known only for an unedited script that has made steps.


def fold(job: Job, order: Order, reported: Reported, cards: int, has_succeeded: bool) -> Folded:
    """Returns the job with its ranks' latest figures. `cards` counts its cards on this machine."""
    if reported.report:
        job = _with_report(job, order, reported.report)
    job = replace(job, progress=progress.summarise(reported.ranks)) if reported.ranks else job
    folded = _with_observations(job, order, reported.ranks, cards)
    if has_succeeded and not reported.report:
        return Folded(
            observation.with_unused_flags(folded.job, order.request, reported.ranks), folded.observed_timing
        )
    return folded


def _with_report(job: Job, order: Order, report: Report) -> Job:
    if report.plan != job.plan:
        counted = None if order.request.fills_accum else report.plan.micro_batches(report.ranks)
        job = replace(job, plan=report.plan, micro_batches=counted or job.micro_batches)
    return replace(job, measured=report.measured, fast_speedup=_fast_speedup(order, report.gain))


def _fast_speedup(order: Order, gain: Gain | None) -> float | None:
    return gain.speedup if gain and order.request.fast else None


def _with_compression(plan: Plan, compression: Plan) -> Plan:
    """Adds the method. Its figures are the later ones, unless k has grown since."""
    figures = plan if plan.own_batch and plan.step_s else compression if compression.step_s else plan
    return dataclasses.replace(
        plan,
        compress=compression.compress,
        host_buffer=compression.host_buffer,
        rounds_weights=compression.rounds_weights,
        kept_bytes=compression.kept_bytes,
        efficiency=figures.efficiency,
        step_s=figures.step_s,
        reasons=tuple(dict.fromkeys((*plan.reasons, *compression.reasons))),
    )


def _with_observations(job: Job, order: Order, ranks: Observations, cards: int) -> Folded:
    if not ranks:
        return Folded(job)
    request, seat, first = order.request, order.seat, ranks[min(ranks)]
    if first.plan:
        # A retry fills {accum} from this, so it follows the count only where {accum} is that total.
        as_filled = request.fills_accum and first.plan.accum_argument is None
        counted = job.micro_batches if as_filled else first.plan.micro_batches(first.ranks)
        job = replace(job, plan=first.plan, micro_batches=counted)
    if first.compression:
        plan = _with_compression(job.plan, first.compression)
        job = replace(job, plan=plan, fast_speedup=_fast_speedup(order, first.gain))
    seen = observation.summarise(ranks, elsewhere=seat.world_size - cards if seat else 0)
    if not seen or not request.observe:
        lines = observation.outcome(first, request)
        return Folded(replace(job, advice=tuple(lines)) if first.compression else job)
    if seen.layout == "helper":
        return Folded(replace(job, observed=seen))
    timing = observation.timing(seen, first, request, job.plan)
    advice = observation.advise(seen, first, timing, request, job.plan.accum)
    measured = observation.measured(seen, job.plan.global_batch)
    return Folded(replace(job, observed=seen, measured=measured, advice=tuple(advice)), timing)
