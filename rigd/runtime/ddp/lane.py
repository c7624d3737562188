"""Runs the work of a gradient sync beside the backward pass, one bucket after another."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rigd.runtime.ddp.codec import Rotations

# A chunk has up to this many values. It sets the scratch memory, and how many collectives a bucket takes.
CARD_CHUNK_VALUES, CPU_CHUNK_VALUES = 2**22, 2**20

Rest = Callable[[], object]  # It finishes a bucket.


class Lane:
    """All ranks make a lane together, and give it the same work in the same order.

    On a card it is a stream: waiting for a collective there holds up that stream alone, and never the host.
    On the CPU waiting blocks, so it is a thread. That has a process group of its own, since its collectives
    would otherwise race with the script's.
    """

    def __init__(self, models_group: Any, device: torch.device) -> None:
        self.device = device
        self.models_group = models_group
        self.size: int = models_group.size()
        self.rank: int = models_group.rank()
        self.rotations = Rotations(device)
        self.members: list[int] = dist.get_process_group_ranks(models_group)
        if device.type == "cuda":
            self.group, self.chunk_values = models_group, CARD_CHUNK_VALUES
            self.can_send = "cuda:nccl" in dist.get_backend_config(models_group)
            self._stream = torch.cuda.Stream(device, priority=-1)
        else:
            self.group, self.chunk_values = dist.new_group(self.members, backend="gloo"), CPU_CHUNK_VALUES
            self.can_send = True
            self._thread = ThreadPoolExecutor(1, "rigd-sync")

    def run(self, begin: Callable[[], Rest], result: Tensor) -> Future[Tensor]:
        """Starts work that fills `result` in place, and returns the future that DDP waits for.

        `begin` runs at once, waits for nothing, and may use only the model's group. What it returns runs
        after the buckets before it, and may use only the lane's.
        """
        with torch.autocast(self.device.type, enabled=False), torch.no_grad():
            if self.device.type == "cuda":
                return self._on_stream(begin, result)
            rest = begin()
        done: Future[Any] = Future()
        self._thread.submit(rest).add_done_callback(done.set_result)

        def unwrap(ended: Future[Any]) -> Tensor:
            ended.value().result()  # This raises what the work has raised.
            return result

        return done.then(unwrap)

    def _on_stream(self, begin: Callable[[], Rest], result: Tensor) -> Future[Tensor]:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        done: Future[Tensor] = Future(devices=[self.device])
        with torch.cuda.stream(self._stream):
            rest = begin()
            rest()
            done.set_result(result)  # It records an event on this stream, for which DDP's own then waits.
        return done
