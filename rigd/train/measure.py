"""Times the job's own model on its own cards, and leaves no trace in it."""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from rigd import costmodel
from rigd.costmodel import Timing
from rigd.train import randomness
from rigd.train.objective import Objective, Pass, to_device
from rigd.train.world import World

WARM_UP_PASSES = 2  # the first tunes and compiles kernels, and DDP regroups its buckets in the second
MEASURE_FOR_S = 1
MIN_PASSES, MAX_PASSES = 3, 30
ALLREDUCE_ROUNDS = 3
TIMED_BUCKETS = 8


def measure(objective: Objective, batch: Any, world: World) -> tuple[Timing, float]:
    """The timing, the same on all ranks, and the items in a typical micro-batch."""

    def run(sync: bool) -> Pass:
        # On a copy, since the loss function may change its batch in place.
        return objective.run(to_device(batch, world.device, always_copy=True), sync)

    with _undisturbed(objective, world):
        for _ in range(WARM_UP_PASSES):
            items = run(sync=True).items
        first_s, _ = _time_passes(run, 1, world)
        count = min(max(math.ceil(MEASURE_FOR_S / first_s), MIN_PASSES), MAX_PASSES)
        micro_s, backward_s = _time_passes(run, count, world)
    gradient_bytes = sum(parameter.numel() * parameter.element_size() for parameter in objective.parameters)
    timing = Timing(gradient_bytes, micro_s, backward_s, _time_allreduce(gradient_bytes, world))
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


def _time_passes(run: Callable[[bool], Pass], count: int, world: World) -> tuple[float, float]:
    """The mean pass and its backward part on the slowest rank, which all the others wait for."""
    world.barrier()
    start = world.mark()
    backwards = [(run(False).backward_start, world.mark()) for _ in range(count)]
    total_s = world.seconds(start, backwards[-1][1])
    backward_s = sum(world.seconds(*span) for span in backwards)
    slowest_s, its_backward_s = max(zip(*world.gather([total_s, backward_s]), strict=True))
    return max(slowest_s / count, 1e-6), its_backward_s / count


def _time_allreduce(gradient_bytes: int, world: World) -> float:
    """In DDP's own pieces, so it needs one bucket of memory and not a second copy of the gradients."""
    if world.size == 1:
        return 0
    buckets = costmodel.bucket_count(gradient_bytes)
    timed = min(buckets, TIMED_BUCKETS)
    bucket = torch.zeros(max(1, gradient_bytes // buckets // 4), dtype=torch.float32, device=world.device)
    rounds_s = []
    for _ in range(ALLREDUCE_ROUNDS):
        world.barrier()
        start = world.mark()
        for _ in range(timed):
            dist.all_reduce(bucket)
        # The rank that came last waited for nobody.
        rounds_s.append(min(world.gather([world.seconds(start, world.mark())])[0]))
    return statistics.median(rounds_s) * buckets / timed
