"""Times the job's own model on its own cards, and leaves no trace in it."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from rigd.costmodel.steptime import Timing
from rigd.runtime.ddp import randomness
from rigd.runtime.ddp.collectives import World, passes_to_time
from rigd.train import settings
from rigd.train.objective import Objective, Pass, to_device

WARM_UP_PASSES = 2  # the first tunes and compiles kernels, and DDP regroups its buckets in the second
UNEVEN = 1.2  # a smaller gap between ranks may be noise
UNEVEN_S = 0.01


def measure(objective: Objective, batch: Any, world: World, may_share_unevenly: bool) -> tuple[Timing, float]:
    """The timing, the same on all ranks, and the items in a typical micro-batch."""

    def run(sync: bool) -> Pass:
        # On a copy, since the loss function may change its batch in place.
        return objective.run(to_device(batch, world.device, always_copy=True), sync)

    with _undisturbed(objective, world):
        for _ in range(WARM_UP_PASSES):
            items = float(run(sync=True).items)
            objective.model.zero_grad()  # Under CUDA graphs, no gradient may be kept over a replay.
        count = passes_to_time(max(_time_passes(run, 1, world)[0]))
        micros_s, quickest_s, backward_s = _time_passes(run, count, world)
    timing = world.timing(objective.parameters, max(micros_s), backward_s, settings.compresses())
    # A rank that only had to wait for a core now and then is not slow.
    if may_share_unevenly and max(quickest_s) > max(UNEVEN * min(micros_s), min(micros_s) + UNEVEN_S):
        timing = replace(timing, micro_s=statistics.harmonic_mean(micros_s), micros_s=tuple(micros_s))
    return timing, max(world.gather([items])[0]) or 1


@contextmanager
def _undisturbed(objective: Objective, world: World) -> Iterator[None]:
    # No optimizer runs, so the weights are safe. Buffers are not: BatchNorm counts every pass.
    buffers = {name: buffer.clone() for name, buffer in objective.model.named_buffers()}
    with randomness.preserved(world.device):
        yield
    with torch.no_grad():
        for name, buffer in objective.model.named_buffers():
            before = buffers.get(name)
            # One that is new or has another shape is a cache, which the model relies on from now on.
            if before is not None and before.shape == buffer.shape and not torch.equal(buffer, before):
                buffer.copy_(before)
    objective.model.zero_grad()


def _time_passes(
    run: Callable[[bool], Pass], count: int, world: World
) -> tuple[list[float], list[float], float]:
    """Each rank's mean and quickest pass, and the backward part on the slowest, which the others wait for."""
    world.barrier()
    start = world.mark()
    backwards = [(run(False).backward_start, world.mark()) for _ in range(count)]
    passes_s = [world.seconds(*span) for span in pairwise([start, *(end for _, end in backwards)])]
    backward_s = sum(world.seconds(*span) for span in backwards) / count
    means_s, quickest_s, backwards_s = world.gather(
        [max(sum(passes_s) / count, 1e-6), min(passes_s), backward_s]
    )
    return means_s, quickest_s, backwards_s[means_s.index(max(means_s))]
