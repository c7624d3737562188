"""DDP's own all-reduce as a communication hook, for a model whose hook cannot be taken off again."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rigd.runtime.sync import internals


def average(model: Any, gradients: Tensor) -> Future[Tensor]:
    """torch's `allreduce_hook` always divides by the group's size, which under join() can be wrong."""
    group = model.process_group
    ranks = group.size()
    if internals.averages_over_active_ranks(model):
        # A rank that has joined calls the hook outside any backward pass.
        ranks = gradients.new_full((), internals.is_in_backward(), dtype=torch.float32)
        dist.all_reduce(ranks, group=group)
    work: Any = dist.all_reduce(gradients.div_(ranks), group=group, async_op=True)
    summed: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return summed
