"""This rank's device, and its place among the others."""

import atexit
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from rigd.errors import RigError

SETTLE_S = 0.25


def device() -> torch.device:
    """This rank's card, or the CPU where torch sees none."""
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
    torch.cuda.set_device(index)  # or every rank would also open a context on card 0
    return torch.device("cuda", index)


class World:
    def __init__(self) -> None:
        self.device = device()
        self._on_cuda = self.device.type == "cuda"
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            if self._on_cuda:
                # Binding the group to the card makes NCCL connect now, where a failure is easy to place.
                dist.init_process_group("nccl", device_id=self.device)
            else:
                dist.init_process_group("gloo")
            atexit.register(_leave)
        self.size: int = dist.get_world_size() if dist.is_initialized() else 1
        self.rank: int = dist.get_rank() if dist.is_initialized() else 0

    def describe(self) -> str:
        kind = torch.cuda.get_device_name(self.device) if self._on_cuda else "the CPU"
        return (
            f"one process on {kind}"
            if self.size == 1
            else f"{self.size} ranks on {kind}, over {dist.get_backend()}"
        )

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """For each value, what every rank has for it. All ranks call this together."""
        if self.size == 1:
            return [[float(value)] for value in values]
        own = torch.tensor(values, dtype=torch.float64, device=self.device)
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(everyone, own)
        return list(torch.stack(everyone, dim=1).tolist())

    def barrier(self) -> None:
        self.gather([0])

    def mark(self) -> Any:
        """A moment in the device's own stream of work. It does not wait for the device."""
        if not self._on_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        if not self._on_cuda:
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


def _leave() -> None:
    # After a failure the peers may be stuck in a collective, and closing the group would wait for them.
    if dist.is_initialized() and not failing():
        # gloo's threads need the GIL to free a collective's tensors, a moment after it has returned. Until
        # they have, closing the group can deadlock with them, and Python's shutdown can abort the process.
        time.sleep(SETTLE_S)
        dist.destroy_process_group()


def failing() -> bool:
    """Whether the program is ending with an uncaught exception."""
    return hasattr(sys, "last_value")
