"""Lets the ranks of a job exchange figures and time their work, and has small tools for their tensors."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from rigd.runtime.sync import internals

ALLREDUCE_ROUNDS = 3
TIMED_BUCKETS = 8
CLOSED = -(2**62)  # a count in the store that no number of arrivals makes positive

Mark = Any  # a CUDA event, or on the CPU a reading of the clock


class World:
    """The default process group, or this process alone, as seen from one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_cuda = device.type == "cuda"
        joined = dist.is_available() and dist.is_initialized()
        self.size: int = dist.get_world_size() if joined else 1
        self.rank: int = dist.get_rank() if joined else 0

    def describe(self) -> str:
        kind = torch.cuda.get_device_name(self.device) if self.on_cuda else "the CPU"
        return (
            f"one process on {kind}"
            if self.size == 1
            else f"{self.size} ranks on {kind}, over {dist.get_backend()}"
        )

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """Returns, for each value, what every rank has for it. All ranks call this together."""
        if self.size == 1:
            return [[float(value)] for value in values]
        own = torch.tensor(values, dtype=torch.float64, device=self.device)
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(everyone, own)
        return list(torch.stack(everyone, dim=1).tolist())

    def barrier(self) -> None:
        self.gather([0])

    def mark(self) -> Mark:
        """Marks this moment in the device's own stream of work, without waiting for the device."""
        if not self.on_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def has_passed(self, mark: Mark) -> bool:
        return not self.on_cuda or bool(mark.query())

    def wait_for(self, mark: Mark) -> None:
        if self.on_cuda:
            mark.synchronize()

    def seconds(self, start: Mark, end: Mark) -> float:
        if not self.on_cuda:
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def time_allreduce(self, size_bytes: int, buckets: int) -> float:
        """Returns the seconds that an all-reduce of this size takes.

        It is timed in DDP's own pieces, so it needs one bucket of memory and no second copy of the gradients.
        """
        if self.size == 1:
            return 0
        timed = min(buckets, TIMED_BUCKETS)
        bucket = torch.zeros(max(1, size_bytes // buckets // 4), dtype=torch.float32, device=self.device)
        rounds_s = []
        for _ in range(ALLREDUCE_ROUNDS):
            self.barrier()
            start = self.mark()
            for _ in range(timed):
                dist.all_reduce(bucket)
            # The rank that came last waited for nobody.
            rounds_s.append(min(self.gather([self.seconds(start, self.mark())])[0]))
        # Every job imports this file, and `statistics` is a likely name for a file of the user's own.
        return sorted(rounds_s)[ALLREDUCE_ROUNDS // 2] * buckets / timed


def wait_for_ranks(key: str, arrivals: int, patience_s: float | None) -> bool:
    """Waits for `arrivals` calls in all through the store, so that it cannot be mismatched with a collective.

    All ranks get the same answer: one that runs out of patience closes the key, and every call that is
    waiting or comes later returns False. With no patience given, the call only counts this rank as arrived.
    """
    store, deadline = internals.default_store(), time.monotonic() + (patience_s or 0)
    arrived = int(store.add(key, 1))
    while patience_s is not None and 0 < arrived < arrivals:
        if time.monotonic() > deadline:
            arrived = int(store.compare_set(key, str(arrived), str(CLOSED)))
        else:
            time.sleep(0.001)
            arrived = store.add(key, 0)
    return patience_s is None or arrived >= arrivals


def is_capturing() -> bool:
    """Returns True while a CUDA graph is being recorded, when nothing may wait for the card."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """Moves gradients into memory of their own, so that the next pass can add to them.

    Under CUDA graphs, a first gradient lies in the graph's memory, which its next replay overwrites.
    """
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()


def avoid_nccl_hang() -> None:
    """Keeps NCCL blocking. torch 2.7.0 makes it non-blocking for a group with a device_id, which can hang."""
    if torch.__version__.startswith("2.7.0"):
        os.environ.setdefault("TORCH_NCCL_USE_COMM_NONBLOCKING", "0")


def size_bytes(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def tensors_in(value: Any, depth: int = 6) -> list[torch.Tensor]:
    """Returns the tensors in a model's output, whatever they are wrapped in."""
    if isinstance(value, torch.Tensor):
        return [value]
    parts = (
        value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else None
    )
    parts = getattr(value, "__dict__", {}).values() if parts is None else parts
    return [tensor for part in parts if depth for tensor in tensors_in(part, depth - 1)]
