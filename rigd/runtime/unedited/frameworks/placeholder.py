"""Counts what a script makes of the number in {accum}, and corrects the plan where that is not k."""

import os
from dataclasses import replace

from rigd.costmodel import batchplan
from rigd.costmodel.batchplan import Choice
from rigd.runtime.unedited.events import Backward, Listener
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.sizing import Announcer
from rigd.runtime.unedited.training import COUNTED_STEPS, Training


class Placeholder(Listener):
    def __init__(self, rank: Rank, training: Training, announcer: Announcer) -> None:
        self._rank = rank
        self._training = training
        self._announcer = announcer
        self._passes = 0

    def after_backward(self, backward: Backward) -> None:
        rank, training, filled = self._rank, self._training, self._rank.brief["filled_accum"]
        if not filled or training.steps or not training.optimizers:
            return
        if training.passes == filled:
            rank.expect_update(None)  # Whatever keeps it from stepping now, it is not our number.
        elif training.backwards == 1:
            cause = f"the model was never updated, since the script made fewer than {filled} passes"
            rank.expect_update(f"{cause}. Give a smaller --accum.")

    def end_step(self) -> None:
        rank, training, filled = self._rank, self._training, self._rank.brief["filled_accum"]
        if not filled or training.steps >= COUNTED_STEPS:
            return
        rank.expect_update(None)
        self._passes = passes = max(self._passes, training.passes)
        planned = int(os.environ.get("RIGD_ACCUM_STEPS") or filled)
        is_total = rank.size > 1 and passes == filled // rank.size
        as_planned = passes == planned and rank.size == rank.brief["cards"]
        if as_planned or not (passes > 1 or is_total or training.steps):
            return
        if self._announcer.plan and self._announcer.plan.accum == passes:
            return
        how = f"divides it among its {rank.size} ranks" if is_total else f"makes {passes} on each rank"
        choice = Choice(passes, f"as counted: {{accum}} was {filled}, and the script {how}")
        plan = batchplan.make_plan(choice, rank.size, rank.sizing.micro_batch, None, rank.sizing)
        lines = list(plan.reasons)
        if rank.sizing.global_batch not in (None, plan.global_batch):
            lines.append(
                f"Warning: that is not the global batch of {rank.sizing.global_batch:,} that was asked for."
            )
            if is_total:
                lines.append(f"For that one, give --accum {filled * rank.size} in place of --global-batch.")
        self._announcer.correct(
            replace(plan, reasons=tuple(lines), accum_argument=filled if is_total else None)
        )
