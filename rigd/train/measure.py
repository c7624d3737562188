"""Times the job's own model on its own cards, and leaves no trace in it."""

import copy
import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from rigd import costmodel
from rigd.costmodel import Timing
from rigd.train import randomness
from rigd.train.objective import NOTHING, Objective
from rigd.train.world import World

WARM_UP_PASSES = 2  # the first tunes and compiles kernels, and DDP regroups its buckets in the second
MEASURE_FOR_S = 1
PASSES = range(3, 31)
ALLREDUCE_ROUNDS = 3
TIMED_BUCKETS = 8


def measure(objective: Objective, batch: Any, world: World) -> tuple[Timing, float]:
    """The timing, the same on all ranks, and the items in a typical micro-batch."""

    def fresh() -> Any:
        return batch if batch is NOTHING else copy.deepcopy(batch)  # the loss function may change it in place

    with _undisturbed(objective, world):
        for _ in range(WARM_UP_PASSES):
            items = objective.run(fresh(), sync=True).items
        first_s, _ = _time_passes(objective, [fresh()], world)
        count = min(max(math.ceil(MEASURE_FOR_S / first_s), PASSES[0]), PASSES[-1])
        micro_s, backward_s = _time_passes(objective, [fresh() for _ in range(count)], world)
    gradient_bytes = sum(parameter.numel() * parameter.element_size() for parameter in objective.parameters)
    timing = Timing(gradient_bytes, micro_s, backward_s, _time_allreduce(gradient_bytes, world))
    return timing, max(world.gather([items])[0]) or 1


@contextmanager
def _undisturbed(objective: Objective, world: World) -> Iterator[None]:
    # No optimizer runs, so the weights are safe. Buffers are not: BatchNorm counts every pass.
    modules = objective.model.modules()
    buffers = [(m, name, b, b.clone()) for m in modules for name, b in m.named_buffers(recurse=False)]
    with randomness.preserved(world.device):
        yield
    with torch.no_grad():
        for module, name, buffer, before in buffers:
            setattr(module, name, buffer)
            if buffer.shape != before.shape or not torch.equal(buffer, before):
                buffer.resize_as_(before).copy_(before)
    objective.model.zero_grad()


def _time_passes(objective: Objective, batches: list[Any], world: World) -> tuple[float, float]:
    """The mean pass and its backward part on the slowest rank, which all the others wait for."""
    world.barrier()
    start = world.mark()
    backwards = [(objective.run(batch, sync=False).backward_start, world.mark()) for batch in batches]
    total_s = world.seconds(start, backwards[-1][1])
    backward_s = sum(world.seconds(*span) for span in backwards)
    slowest_s, its_backward_s = max(zip(*world.gather([total_s, backward_s]), strict=True))
    return max(slowest_s / len(batches), 1e-6), its_backward_s / len(batches)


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
