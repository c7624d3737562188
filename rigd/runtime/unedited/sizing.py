"""Works out the k that the user's options give an unedited script, announces it, and keeps the job's plan."""

import math
from dataclasses import replace

from rigd.costmodel import batchplan
from rigd.costmodel.batchplan import Choice, Plan
from rigd.costmodel.steptime import Timing
from rigd.errors import BadInput
from rigd.runtime.sync import plans, rates
from rigd.runtime.sync.accumulation import AccumulationController, Change
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training


def choose(rank: Rank, ranks: int, passes: int, timing: Timing | None) -> Choice | None:
    """Returns how many units of this many passes make a step, or None where that takes a timing."""
    sizing, settled = rank.sizing, rank.brief["settled"]
    if settled:
        return Choice(*settled)
    micro_batch = sizing.micro_batch and sizing.micro_batch * passes
    try:
        return batchplan.choose_accum(replace(sizing, micro_batch=micro_batch), ranks, timing)
    except BadInput as error:
        own = f", as the script itself makes {passes} passes in a step" if passes > 1 else ""
        rank.stop(error.cause.removesuffix(".") + own, error.advice, what="the batch cannot be met")


class Announcer:
    """Owns the plan that the job reports."""

    def __init__(self, rank: Rank, training: Training, controller: AccumulationController) -> None:
        self.plan: Plan | None = None
        self._rank = rank
        self._training = training
        self._controller = controller
        self._passes = 1  # in one of the units that k counts

    def keep_batch(self, why: str, *more: str) -> None:
        if self.plan is None:
            self.correct(Plan(reasons=(f"Accumulation is left as it is: {why}.", *more)))

    def correct(self, plan: Plan) -> None:
        self.plan = plan
        self._rank.say(*plan.reasons)

    def announce(
        self, choice: Choice, passes: int, timing: Timing | None, own_accum: int, *more: str
    ) -> None:
        """`own_accum` is the k that the script would have had."""
        rank, self._passes = self._rank, passes
        plan = self._make_plan(choice, timing)
        if not (timing or self._controller.follows_noise) and (foreseen := rank.brief["foreseen"]):
            plan = replace(plan, efficiency=foreseen[0], step_s=foreseen[1])
        notes = [*self._consequences(choice.accum / own_accum), *more]
        self.plan = plans.announce(rank.say, rank.brief, self._training.world(), plan, timing, notes)

    def announce_change(self, change: Change) -> None:
        why = f"from the script's step {self._training.steps + 1:,} on: {change.choice.why}"
        plan = self._make_plan(replace(change.choice, why=why), change.timing)
        reasons = (*plan.reasons, rates.describe(self._training.optimizers, self._controller.rate_gain))
        self._rank.say(*reasons)
        self.plan = replace(plan, reasons=(*self._rank.brief["rig"], *reasons))

    def note_turned_off(self) -> None:
        self.plan = self._make_plan(Choice(1, "since --accum auto has turned itself off"), None)

    def _make_plan(self, choice: Choice, timing: Timing | None) -> Plan:
        rank, passes, controller = self._rank, self._passes, self._controller
        micro_batch = rank.sizing.micro_batch and rank.sizing.micro_batch * passes
        unit = "the script's micro-batch" if passes == 1 else f"the script's {passes} micro-batches"
        plan = batchplan.make_plan(choice, rank.size, micro_batch, timing, rank.sizing, unit)
        own_batch = rank.size if controller.follows_noise else None
        return replace(plan, own_batch=own_batch, rate_gain=controller.rate_gain)

    def _consequences(self, ratio: float) -> list[str]:
        if ratio == 1:
            return []
        steps = (
            f"That is {ratio:.4g} x the script's own batch, so the same data makes {1 / ratio:.0%} as many "
            "optimizer steps."
        )
        if self._controller.rate_gain != 1:
            return [steps, rates.describe(self._training.optimizers, self._controller.rate_gain)]
        return [
            steps,
            f"rigd does not change the learning rate. For such a batch, about {math.sqrt(ratio):.2g} x is "
            f"usual with Adam, and up to {ratio:.4g} x with SGD.",
        ]
