"""Limits torch's allocator to a job's --share."""

import os

import torch

from rigd.runtime import jobfiles
from rigd.runtime.sync import internals


def attach(_brief: jobfiles.Brief) -> None:
    if not (allowed := os.environ.get(jobfiles.ALLOCATOR_VARIABLE)):
        return

    def limit() -> None:
        # Setting it opens a context, so a rank does that on its own card alone.
        devices, rank = range(torch.cuda.device_count()), os.environ.get("LOCAL_RANK")
        for device in [int(rank)] if rank and int(rank) in devices else devices:
            total_bytes = torch.cuda.get_device_properties(device).total_memory
            with torch.cuda.device(device):  # Otherwise it would stay the current device.
                torch.cuda.set_per_process_memory_fraction(min(1.0, int(allowed) / total_bytes), device)

    internals.when_cuda_starts(limit)  # Starting it now would break a later fork.
