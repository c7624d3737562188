"""From what each rank observed to the job's figures, and to advice."""

import dataclasses
from collections.abc import Mapping

from msgspec.structs import replace

from rigd.base import text
from rigd.costmodel import batchplan, fast, methods, traffic
from rigd.costmodel.batchplan import Measured, Plan, Sizing
from rigd.costmodel.fast import WORTH_CHANGING, Syncing
from rigd.costmodel.iterations import Iteration
from rigd.costmodel.steptime import Timing
from rigd.model.jobs import Job, Observed, Request
from rigd.runtime.reports import Observation

SLOWER_BY = 1.1

Observations = Mapping[int, Observation]


def summarise(ranks: Observations, elsewhere: int = 0) -> Observed | None:
    """Joins what the ranks observed into the job's figures. `elsewhere` counts those on other machines."""
    timed = {number: each for number, each in ranks.items() if each.step_s and each.layout}
    if not timed:
        return None
    first = timed[min(timed)]
    # The slowest rank waits for nobody, so what it waits is the all-reduce alone.
    working_s = {number: (each.step_s or 0) - each.waited_s for number, each in timed.items()}
    slowest = max(working_s, key=lambda number: working_s[number])
    lag = working_s[slowest] / max(min(working_s.values()), 1e-9)
    synced = bool(first.syncs or first.traffic) and len(timed) + elsewhere == first.ranks > 1
    lost_s = min(each.waited_s for each in timed.values()) if synced else None
    assert first.layout and first.step_s
    return Observed(
        layout=first.layout,
        framework=first.framework,
        ranks=first.ranks,
        steps=first.steps,
        step_s=first.step_s,
        passes=first.passes,
        syncs=first.syncs,
        gradient_bytes=first.gradient_bytes,
        lost_s=lost_s and min(lost_s, first.step_s * 0.999),
        slowest_rank=slowest if len(timed) > 1 else None,
        slowest_ratio=lag if len(timed) > 1 else None,
        sent_bytes=round(first.traffic.sent_bytes) if first.traffic else None,
    )


def measured(seen: Observed, global_batch: int | None) -> Measured | None:
    if seen.lost_s is None and seen.ranks > 1:
        return None
    efficiency = 1 - (seen.lost_s or 0) / seen.step_s
    return Measured(seen.steps, seen.step_s, efficiency, global_batch and global_batch / seen.step_s)


def timing(seen: Observed, first: Observation, request: Request, plan: Plan) -> Timing | None:
    """Returns the timing of what k counts: a pass if the script takes k, or else its work between syncs."""
    if seen.layout not in ("ddp", "single") or not (seen.gradient_bytes and seen.passes):
        return None
    if seen.lost_s is None and seen.ranks > 1:
        return None
    syncs = max(seen.syncs, 1)
    units = seen.passes if seen.framework or request.fills_accum else max(first.merged_steps, 1) * syncs
    method = first.compression.method if first.compression else None
    iteration = Iteration(seen.step_s, first.backward_s, seen.lost_s or 0, seen.passes, syncs)
    found = (first.syncing or Syncing(seen.gradient_bytes)).observed(iteration, method, units)
    return dataclasses.replace(
        found, accum_is_total=plan.accum_argument is not None, noise_scale=first.noise_scale
    )


def with_unused_flags(job: Job, request: Request, ranks: Observations) -> Job:
    """Returns a job that has succeeded, with advice on each option that no rank is known to have applied."""
    lines = []
    if request.is_driven and not any(each.plan for each in ranks.values()):
        flag = (
            "--global-batch" if request.sizing.global_batch else f"--accum {request.sizing.accum or 'auto'}"
        )
        hidden = "" if ranks else " A command that replaces PYTHONPATH hides its ranks."
        lines.append(f"{flag} had no effect: rigd saw no step of plain DDP to apply it to.{hidden}")
        job = replace(job, plan=Plan(), micro_batches=None)
    compress = methods.resolve(request.compress, fast=False)
    asked = {"--fast": request.fast, "--fix-sync": request.fix_sync, "--compress": compress}
    for flag, given in asked.items():
        if given and not ranks:
            lines.append(
                f"{flag} had no effect: rigd saw no rank. A command that replaces PYTHONPATH hides them."
            )
    return replace(job, advice=tuple(dict.fromkeys((*job.advice, *lines))))


def describe(seen: Observed) -> str:
    words = f"Observed over {text.counted(seen.steps, 'step')}: {text.duration(seen.step_s)} a step"
    if seen.lost_s is not None:
        where = "lost to all-reduce" if seen.sent_bytes is None else "in collectives"
        words += f", {text.duration(seen.lost_s)} ({seen.lost_s / seen.step_s:.0%}) of it {where}"
    if seen.sent_bytes is None:
        words += f", {text.size(seen.gradient_bytes)} of gradients"
    else:
        words += f", {text.size(seen.sent_bytes)} sent by a card"
    if seen.slowest_ratio and seen.slowest_ratio >= SLOWER_BY and seen.lost_s is not None:
        words += (
            f". Rank {seen.slowest_rank} is the slowest, at {seen.slowest_ratio:.2f} x the fastest's time"
        )
    return words + "."


def advise(
    seen: Observed,
    first: Observation,
    unit: Timing | None,
    request: Request,
    accum: float | None,
) -> list[str]:
    if seen.layout == "helper":
        return []
    lines = [describe(seen)]
    if seen.layout == "copies":
        lines.append(
            f"The script does not sync gradients, so it ran as {seen.ranks} separate copies. "
            "Use --gpus 1, or wrap the model in DistributedDataParallel or rigd.train."
        )
    elif seen.layout == "ddp" and seen.ranks > 1 and not seen.syncs:
        lines.append(
            "No pass was synced, so the ranks trained apart. Call the DDP wrapper, not the module inside it."
        )
    elif seen.layout not in ("ddp", "single"):
        lines += _advise_on_traffic(seen, first, request)
    elif unit and seen.lost_s is not None:
        lines += outcome(first, request)
        lines += _gains(seen, seen.lost_s, unit, request, accum)
    return lines


def outcome(first: Observation, request: Request) -> list[str]:
    flag = "--fast" if request.fast else f"--compress {request.compress}"
    return fast.outcome(flag, first.gain, first.awaits_gain)


def _gains(seen: Observed, lost_s: float, unit: Timing, request: Request, accum: float | None) -> list[str]:
    working_s = seen.step_s - lost_s
    now = working_s / seen.step_s
    lines = [] if request.fast else _gains_at_this_batch(seen, lost_s, unit, request)
    sizing, own_accum = request.sizing, seen.passes if seen.framework or request.fills_accum else accum or 1
    best = batchplan.choose_accum(
        Sizing(None, None, None, sizing.max_accum, sizing.efficiency), seen.ranks, unit
    )
    is_sized = (request.accumulate or request.fills_accum) and sizing.follows_noise
    if best and best.accum > own_accum and not sizing.global_batch:
        gain = unit.efficiency(best.accum) / now
        if is_sized and unit.noise_scale is not None and (seen.framework or request.fills_accum):
            lines.append(f"By the gradient's noise in this run, the next new one takes k = {best.accum}.")
        elif gain >= WORTH_CHANGING and not is_sized:
            lines.append(
                f"--accum {best.accum} would give {gain:.1f} x the samples a second, but a batch "
                f"{best.accum / own_accum:.3g} x as large changes what the model learns. "
                "--accum auto goes only as far as that pays."
            )
    if now * seen.ranks < 1:
        lines.append("As it ran, one card alone would have been faster.")
    return lines or ["No other flag would gain much."]


def _gains_at_this_batch(seen: Observed, lost_s: float, unit: Timing, request: Request) -> list[str]:
    working_s, lines = seen.step_s - lost_s, []
    once = dataclasses.replace(unit, micro_s=working_s)
    sent, method = (once, None) if request.compress else fast.compressed(once, methods.AUTO)
    once_s = working_s + lost_s / seen.syncs
    changes = (
        [f"sync once in a step, not {seen.syncs} times"] if seen.syncs > 1 and not request.fix_sync else []
    )
    if changes and seen.step_s / once_s >= WORTH_CHANGING:
        lines.append(
            f"--fix-sync would give {seen.step_s / once_s:.1f} x the samples a second. "
            f"It syncs {seen.syncs} times in a step, and once will do."
        )
    changes += [f"send gradients as {method}"] if method else []
    gain = seen.step_s / (sent.step_s(1) if method else once_s)
    return [fast.advice("--fast", gain, changes), *lines] if changes and gain >= WORTH_CHANGING else []


def _advise_on_traffic(seen: Observed, first: Observation, request: Request) -> list[str]:
    """Names the one change that would save most of the collectives that were counted."""
    counted, lines = first.traffic, outcome(first, request)
    if not (counted and counted.sent_bytes and seen.lost_s) or seen.layout == "model_parallel":
        return lines

    def speedup(saved_bytes: float) -> float:
        return traffic.speedup(seen.step_s, seen.lost_s or 0, saved_bytes / counted.sent_bytes)

    if first.library == "fsdp2" and request.fast:
        return lines
    if first.library == "fsdp2":
        exact = counted.once_in_a_step(seen.passes)
        least, most = (
            speedup(counted.sent_bytes - each.compressed_bytes("int4", True)) for each in (counted, exact)
        )
        if most >= WORTH_CHANGING:
            room = f", or {least:.1f} x with no spare memory" if most >= WORTH_CHANGING * least else ""
            return [*lines, f"--fast would reach the same loss about {most:.1f} x as fast{room} (estimated)."]
    else:
        change, saved_bytes = traffic.find_best_change(counted, first.library, seen.passes)
        if (gain := speedup(saved_bytes)) >= WORTH_CHANGING:
            return [
                *lines,
                f"It would run about {gain:.1f} x as fast (estimated) with this change: {change}.",
            ]
    return lines
