"""Runs a trial on a Loop's model, and finds out whether its cards differ in speed."""

import statistics
from dataclasses import replace
from typing import Any

from rigd.costmodel.fast import Syncing
from rigd.costmodel.steptime import Timing
from rigd.runtime.sync import trial
from rigd.runtime.sync.torchutil import World
from rigd.train.objective import Objective, Pass, to_device

# Ranks differ in speed where the gap between them exceeds both of these. A smaller one may be noise.
UNEVEN = 1.2
UNEVEN_S = 0.01


def time_model(
    objective: Objective, batch: Any, world: World, syncing: Syncing, may_share_unevenly: bool
) -> tuple[Timing, float]:
    """Returns the job's timing without compression, and the items in a typical micro-batch."""
    items = 0.0

    def run(sync: bool) -> Pass:
        # It runs on a copy, since the loss function may change its batch in place.
        return objective.run(to_device(batch, world.device, always_copy=True), sync)

    def warm_up() -> None:
        nonlocal items
        items = float(run(sync=True).items)
        objective.model.zero_grad()  # Under CUDA graphs, no gradient may be kept over a replay.

    passes = trial.time_passes(
        world, objective.model, objective.parameters, warm_up, lambda: run(sync=False).backward_start
    )
    timing = trial.time_sync(world, passes, syncing)
    means_s, fastest_s = passes.means_s, min(passes.means_s)
    # A rank that only had to wait for a core now and then is not slow.
    if may_share_unevenly and max(passes.quickest_s) > max(UNEVEN * fastest_s, fastest_s + UNEVEN_S):
        timing = replace(timing, micro_s=statistics.harmonic_mean(means_s), micros_s=tuple(means_s))
    return timing, max(world.gather([items])[0]) or 1
