"""Compressed collectives on a tensor and a process group. They know nothing of DDP, FSDP or jobs.

All ranks of the group make the same calls in the same order. Each call returns a future for its result, and
its tensors must be left alone until that future has been waited for. On a card, neither the call nor the wait
blocks the host, apart from the set-up in the first call with a method.

`method` is "bf16", "fp16", "int8", "int4", or "exact" to send the values in their own type. `shapes`
describes the tensors that lie one after another in a shard, so that quantization can follow their rows and
columns. `seed` picks the random rotation. It must be the same on all ranks, and should change at each step.

All ranks get the same bits, and a value that is zero on every rank stays zero.
"""

import functools

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rigd.runtime.collectives.communicator import EXACT, Communicator
from rigd.runtime.collectives.tiles import Shape

Group = dist.ProcessGroup | None  # None is the default group.


def get_communicator(group: Group, device: torch.device) -> Communicator:
    """Returns the state that the collectives of this group share. The first call is collective."""
    return _communicator(group or dist.group.WORLD, device)


_communicator = functools.cache(Communicator)


def all_reduce(
    tensor: Tensor,
    group: Group = None,
    *,
    method: str = EXACT,
    shapes: tuple[Shape, ...] | None = None,
    seed: int = 0,
    average: bool = True,
) -> Future[Tensor]:
    """Replaces a contiguous tensor with its mean over the ranks, or its sum. `shapes` covers all of it."""
    return get_communicator(group, tensor.device).all_reduce(tensor, method, shapes, seed, average)


def reduce_scatter(
    out: Tensor,
    tensor: Tensor,
    group: Group = None,
    *,
    method: str = EXACT,
    shapes: tuple[Shape, ...] | None = None,
    seed: int = 0,
    average: bool = True,
) -> Future[Tensor]:
    """`tensor` holds one shard per rank. Rank r gets the mean of shard r in `out`, or its sum."""
    return get_communicator(group, tensor.device).reduce_scatter(out, tensor, method, shapes, seed, average)


def all_gather(
    out: Tensor,
    tensor: Tensor,
    group: Group = None,
    *,
    method: str = EXACT,
    shapes: tuple[Shape, ...] | None = None,
    seed: int = 0,
) -> Future[Tensor]:
    """Fills shard r of `out` with rank r's `tensor`. A rank's own shard is rounded like the others."""
    return get_communicator(group, tensor.device).all_gather(out, tensor, method, shapes, seed)
