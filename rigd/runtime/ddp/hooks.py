"""DDP's communication hooks: one function for each method in rigd/costmodel/methods.py, under its name.

A hook gets the model's process group, or None for the default one, and a bucket of gradients. Its future
holds their mean over the ranks.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.futures import Future


def bf16(group: Any, bucket: GradBucket) -> Future[torch.Tensor]:
    return _mean_in_16_bits(group, bucket, torch.bfloat16)


def fp16(group: Any, bucket: GradBucket) -> Future[torch.Tensor]:
    return _mean_in_16_bits(group, bucket, torch.float16)


def _mean_in_16_bits(group: Any, bucket: GradBucket, dtype: torch.dtype) -> Future[torch.Tensor]:
    # It is divided first, so the sum stays in range.
    whole = bucket.buffer().div_(dist.get_world_size(group))
    short = whole if whole.is_sparse or whole.element_size() <= 2 else whole.to(dtype)
    work: Any = dist.all_reduce(short, group=group, async_op=True)
    widened: Future[torch.Tensor] = work.get_future().then(lambda done: whole.copy_(done.value()[0]))
    return widened
