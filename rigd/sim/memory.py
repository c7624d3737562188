"""Gives a simulated job's CPU ranks their card's memory, or their --share of it.

What a rank has allocated through malloc since it imported torch counts as its tensors. That is sampled as
each backward pass begins, when the activations are largest. A rank that is over its limit fails as on a card.
"""

import ctypes
import os
from collections.abc import Callable
from typing import Any

import torch

from rigd.base import text
from rigd.runtime import jobfiles
from rigd.runtime.sync import memory
from rigd.runtime.unedited.patching import patch

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


def attach(card_bytes: int) -> None:
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _MallocInfo

    def allocated_bytes() -> int:
        info = read()
        return int(info.uordblks + info.hblkhd)

    capacity_bytes = int(os.environ.get(jobfiles.ALLOCATOR_VARIABLE) or card_bytes)
    first_bytes, peak_bytes = allocated_bytes(), 0

    def sample(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        nonlocal peak_bytes
        used_bytes = allocated_bytes() - first_bytes
        if used_bytes > capacity_bytes:
            raise torch.cuda.OutOfMemoryError(
                f"CUDA out of memory (simulated): {text.gib(used_bytes)} of {text.gib(capacity_bytes)}"
            )
        peak_bytes = max(peak_bytes, used_bytes)
        backward(*args, **kwargs)

    patch(torch.autograd, "backward", sample)
    memory.GAUGES["cpu"] = lambda _: (capacity_bytes, peak_bytes)
