"""A trial times a model on the batch in hand, before its first step, and leaves no trace in it.

All ranks call these functions together, and get the same figures.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from rigd.costmodel import steptime
from rigd.costmodel.fast import Syncing
from rigd.runtime.sync import randomness
from rigd.runtime.sync.torchutil import Mark, World

# The first compiles and tunes kernels. In the second, DDP regroups its buckets and CUDA graphs are recorded.
WARM_UP_PASSES = 2
TIME_FOR_S = 1
MIN_PASSES, MAX_PASSES = 3, 30


@dataclass(frozen=True)
class PassTimes:
    """How long a forward and a backward pass take together, with no sync."""

    means_s: list[float]  # by rank
    quickest_s: list[float]  # by rank
    backward_s: float  # the backward part on the slowest rank, which the others wait for


def time_passes(
    world: World,
    model: nn.Module,
    parameters: Sequence[Tensor],
    warm_up: Callable[[], object],
    run_pass: Callable[[], Mark],
) -> PassTimes:
    """Times `run_pass`, which returns the moment at which its backward pass began.

    `parameters` are those whose gradients have to be put back afterwards.
    """
    with _undisturbed(model, parameters), randomness.preserved(world.device):
        for _ in range(WARM_UP_PASSES):
            warm_up()
        first_s = max(_time(world, run_pass, 1).means_s)
        return _time(world, run_pass, min(max(math.ceil(TIME_FOR_S / first_s), MIN_PASSES), MAX_PASSES))


def time_sync(world: World, passes: PassTimes, syncing: Syncing) -> steptime.Timing:
    """Returns the slowest rank's pass with the plain all-reduce, which is timed unless that has been done."""
    if syncing.plain_s is None:
        size_bytes = syncing.gradient_bytes
        syncing = replace(
            syncing, plain_s=world.time_allreduce(size_bytes, steptime.bucket_count(size_bytes))
        )
    return syncing.timing(max(passes.means_s), passes.backward_s)


def _time(world: World, run_pass: Callable[[], Mark], count: int) -> PassTimes:
    world.barrier()
    start = world.mark()
    backwards = [(run_pass(), world.mark()) for _ in range(count)]
    passes_s = [world.seconds(*span) for span in pairwise([start, *(end for _, end in backwards)])]
    backward_s = sum(world.seconds(*span) for span in backwards) / count
    means_s, quickest_s, backwards_s = world.gather(
        [max(sum(passes_s) / count, 1e-6), min(passes_s), backward_s]
    )
    return PassTimes(means_s, quickest_s, backwards_s[means_s.index(max(means_s))])


@contextmanager
def _undisturbed(model: nn.Module, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Puts back the gradients, the modules' plain attributes, and buffers such as BatchNorm's.

    No optimizer runs, so the weights are safe.
    """
    gradients = {parameter: parameter.grad for parameter in parameters}
    buffers = {name: buffer.detach().clone() for name, buffer in model.named_buffers()}
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    containers = [
        (value, copy.copy(value))
        for _, values in attributes
        for value in values.values()
        if type(value) in (list, dict)
    ]
    for parameter in gradients:
        parameter.grad = None
    yield
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
    for module, values in attributes:
        vars(module).clear()
        vars(module).update(values)
    for container, content in containers:
        container.clear()
        if isinstance(container, list):
            container.extend(content)
        else:
            container.update(content)
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            before = buffers.get(name)
            # One that is still new or of another shape is a cache, which the model relies on from now on.
            if before is not None and before.shape == buffer.shape and not torch.equal(buffer, before):
                buffer.copy_(before)
