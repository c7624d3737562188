"""Picks this rank's device, and joins and leaves the other ranks."""

import atexit
import os
import sys
import time

import torch
import torch.distributed as dist

from rigd.errors import RigError
from rigd.runtime.sync.torchutil import World, avoid_nccl_hang

SETTLE_S = 0.25


def device() -> torch.device:
    """Returns this rank's card, or the CPU where torch sees none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        return torch.device("cuda", torch.cuda.current_device())
    index = int(os.environ["LOCAL_RANK"])
    if index >= torch.cuda.device_count():
        raise RigError(
            f"local rank {index} has no card, since torch sees {torch.cuda.device_count()}.",
            "Start one rank for each visible card.",
        )
    torch.cuda.set_device(index)  # Otherwise every rank would also open a context on card 0.
    return torch.device("cuda", index)


def join() -> World:
    """Joins the other ranks, unless there are none or the script has done so already."""
    own = device()
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if own.type == "cuda":
            avoid_nccl_hang()
            # Binding the group to the card makes NCCL connect now, where a failure is easy to place.
            dist.init_process_group("nccl", device_id=own)
        else:
            dist.init_process_group("gloo")
        atexit.register(_leave)
    return World(own)


def _leave() -> None:
    # After a failure the peers may be stuck in a collective, and closing the group would wait for them.
    if dist.is_initialized() and not failing():
        # gloo's threads need the GIL to free a collective's tensors, a moment after it has returned. Until
        # they have, closing the group can deadlock with them, and Python's shutdown can abort the process.
        time.sleep(SETTLE_S)
        dist.destroy_process_group()


def failing() -> bool:
    """Returns True if the program is ending with an uncaught exception."""
    return hasattr(sys, "last_value")
