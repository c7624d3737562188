"""One function for each method in rigd/costmodel/methods.py, under its name.

Each begins to replace a bucket of gradients of these shapes with their mean over the ranks, and returns what
the lane has left to do.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from rigd.runtime.ddp import fewbits
from rigd.runtime.ddp.lane import Lane, Rest
from rigd.runtime.ddp.tiles import Shape

Hook = Callable[[Lane, Tensor, tuple[Shape, ...]], Rest]


def find(method: str | None) -> Hook:
    hook: Hook = globals()[method or "none"]
    return hook


def none(lane: Lane, bucket: Tensor, _shapes: tuple[Shape, ...]) -> Rest:
    return lambda: dist.all_reduce(bucket.div_(lane.size), group=lane.group)


def bf16(lane: Lane, bucket: Tensor, _shapes: tuple[Shape, ...]) -> Rest:
    return lambda: _average_in_16_bits(lane, bucket, torch.bfloat16)


def fp16(lane: Lane, bucket: Tensor, _shapes: tuple[Shape, ...]) -> Rest:
    return lambda: _average_in_16_bits(lane, bucket, torch.float16)


def int8(lane: Lane, bucket: Tensor, shapes: tuple[Shape, ...]) -> Rest:
    return fewbits.average(lane, bucket, shapes, 8)


def int4(lane: Lane, bucket: Tensor, shapes: tuple[Shape, ...]) -> Rest:
    return fewbits.average(lane, bucket, shapes, 4)


def _average_in_16_bits(lane: Lane, bucket: Tensor, dtype: torch.dtype) -> None:
    for part in bucket.div_(lane.size).split(2**23):  # Dividing first keeps the sum in range.
        short = part if part.element_size() <= 2 else part.to(dtype)
        dist.all_reduce(short, group=lane.group)
        part.copy_(short)
