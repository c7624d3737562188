"""Chooses k inside an unedited script, and says what it means."""

import dataclasses
import math

from rigd.costmodel import batchplan, fast, methods
from rigd.costmodel.batchplan import Choice, Plan
from rigd.costmodel.steptime import Timing
from rigd.errors import BadInput
from rigd.runtime.sync import plans, rates
from rigd.runtime.unedited.state import RankState


def choose(rank: RankState, ranks: int, passes: int, timing: Timing | None) -> Choice | None:
    """Returns how many units of this many passes make a step, or None where that takes a timing."""
    sizing, settled = rank.sizing, rank.brief["settled"]
    if settled:
        return Choice(*settled)
    micro_batch = sizing.micro_batch and sizing.micro_batch * passes
    try:
        return batchplan.choose_accum(dataclasses.replace(sizing, micro_batch=micro_batch), ranks, timing)
    except BadInput as error:
        own = f", as the script itself makes {passes} passes in a step" if passes > 1 else ""
        rank.stop(error.cause.removesuffix(".") + own, error.advice, what="the batch cannot be met")


def announce(
    rank: RankState, choice: Choice, passes: int, timing: Timing | None, own_accum: int, *more: str
) -> None:
    """Makes the plan and says it. `own_accum` is the k that the script would have had."""
    plan = _make_plan(rank, choice, passes, timing)
    if not (timing or rank.may_grow) and (foreseen := rank.brief["foreseen"]):
        plan = dataclasses.replace(plan, efficiency=foreseen[0], step_s=foreseen[1])
    notes = [*_consequences(rank, choice.accum / own_accum), *more]
    rank.plan = plans.announce(rank.say, rank.brief, rank.world(), plan, timing, notes)


def announce_change(rank: RankState, choice: Choice, timing: Timing, rate: str) -> None:
    plan = _make_plan(rank, choice, rank.counted_passes, timing)
    rank.say(*plan.reasons, rate)
    rank.plan = dataclasses.replace(plan, reasons=(*rank.brief["rig"], *plan.reasons, rate))


def compressed(rank: RankState, timing: Timing) -> Timing:
    """Returns a trial's timing with the method that the job has, or will choose."""
    if rank.syncing is None:
        return timing
    return fast.compressed(timing, rank.brief["compress"] or methods.AUTO)[0]


def _make_plan(rank: RankState, choice: Choice, passes: int, timing: Timing | None) -> Plan:
    micro_batch = rank.sizing.micro_batch and rank.sizing.micro_batch * passes
    unit = "the script's micro-batch" if passes == 1 else f"the script's {passes} micro-batches"
    plan = batchplan.make_plan(choice, rank.size, micro_batch, timing, rank.sizing, unit)
    return dataclasses.replace(
        plan, own_batch=rank.size if rank.may_grow else None, rate_gain=rank.rates.gain
    )


def _consequences(rank: RankState, ratio: float) -> list[str]:
    if ratio == 1:
        return []
    steps = (
        f"That is {ratio:.4g} x the script's own batch, so the same data makes {1 / ratio:.0%} as many "
        "optimizer steps."
    )
    if rank.rates.gain != 1:
        return [steps, rates.describe(rank.optimizers, rank.rates.gain)]
    return [
        steps,
        f"rigd does not change the learning rate. For such a batch, about {math.sqrt(ratio):.2g} x is usual "
        f"with Adam, and up to {ratio:.4g} x with SGD.",
    ]
