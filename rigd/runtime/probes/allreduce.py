"""All-reduce over NCCL and through shared host memory, with a process for each card, as in a job."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

from rigd.base import prctl
from rigd.costmodel.steptime import ring_bytes
from rigd.runtime import collectives
from rigd.runtime.collectives.hostbuffer import Unavailable
from rigd.runtime.probes import cards
from rigd.runtime.probes.report import Task, describe, report
from rigd.runtime.sync import torchutil

SIZE_BYTES = 32 * 2**20  # This is about the size of one of DDP's buckets.
ROUNDS = 10


def run(task: Task) -> int:
    """Forks a rank for each card, and returns 1 if any fails.

    They are forked before CUDA starts, so they share one copy of torch and need no time to import it.
    """
    # The ranks meet in an unnamed file, which needs no port and leaves nothing behind. Some of conda's
    # Pythons lack os.memfd_create.
    with tempfile.TemporaryFile() as nameless:
        meeting = f"/proc/self/fd/{os.dup(nameless.fileno())}"
    ranks = []
    for rank in range(len(task["cards"])):
        if not (pid := os.fork()):
            prctl.die_with_parent()
            os._exit(_rank(task, rank, meeting))
        ranks.append(pid)
    # After one failure the others would wait for good. They end with this process.
    return int(any(os.wait()[1] for _ in ranks))


def _rank(task: Task, rank: int, meeting: str) -> int:
    size, started = len(task["cards"]), False
    try:
        with suppress(OSError):
            os.sched_setaffinity(0, task["cards"][rank]["cpus"])
        cards.require(task)
        torchutil.avoid_nccl_hang()
        if not dist.is_nccl_available():
            raise RuntimeError(f"torch {torch.__version__} has no NCCL")
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        values = torch.empty(SIZE_BYTES // 4, dtype=torch.float32, device=device).fill_(rank + 1)
        store, started = FileStore(meeting, size), True
        report("Doing", step="connect", card=None)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
        dist.all_reduce(values)
        if not float(values.min()) == float(values.max()) == size * (size + 1) / 2:
            raise RuntimeError(f"all-reduce gave rank {rank} a wrong sum")
        report("Doing", step="reduce", card=None)
        values.zero_()
        time_s = _timed(lambda: dist.all_reduce(values))
        host = _through_host(values, device, size) if task["with_host_buffer"] else {}
        if rank == 0:
            busbw, algbw = ring_bytes(SIZE_BYTES, size) / time_s / 1e9, SIZE_BYTES / time_s / 1e9
            report("Reduced", busbw_gb_per_s=busbw, algbw_gb_per_s=algbw, size_bytes=SIZE_BYTES, **host)
        # A rank that left now could take memory away from a peer that is still reading it.
        store.set(f"done{rank}", "")
        store.wait([f"done{other}" for other in range(size)])
        return 0
    except Exception as error:
        report("Failed", card=None, message=describe(error), started=started)
        return 1


def _through_host(values: torch.Tensor, device: torch.device, ranks: int) -> dict[str, object]:
    communicator = collectives.get_communicator(None, device)
    try:
        communicator.open_host_buffer()
    except Unavailable as why:
        return {"host_problem": str(why)}
    time_s = _timed(lambda: communicator.all_reduce(values))
    return {"host_busbw_gb_per_s": ring_bytes(SIZE_BYTES, ranks) / time_s / 1e9}


def _timed(all_reduce: Callable[[], Any]) -> float:
    """Times all-reduces that follow each other as a job's buckets do. Each may return a future."""

    def mark_after(rounds: int) -> torch.cuda.Event:
        for pending in filter(None, [all_reduce() for _ in range(rounds)]):
            pending.wait()
        return cards.mark(torch.cuda.current_stream())

    start = mark_after(2)  # This warms up, and also lines the ranks up.
    return cards.seconds(start, mark_after(ROUNDS)) / ROUNDS
