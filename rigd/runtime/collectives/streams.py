"""Runs the chunks of collectives in the background, taking turns between a few communication streams.

So one chunk is encoded or uploaded while the other is downloaded or decoded. Each stream works through its
chunks in order and frees their scratch memory as it goes, so there is scratch for only one chunk per stream.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

STREAMS = 2
THREADS = 3  # NCCL's order of collectives staggers two streams, but two threads would fall into step.

Finish = Callable[[int], None]  # exchanges and decodes a chunk, given the index of its stream
Task = Callable[[], Finish]  # encodes a chunk


class CudaStreams:
    """Both streams use the caller's process group. NCCL runs its collectives in the order of the calls."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.groups = [group] * STREAMS
        self._device = device
        self._streams = [torch.cuda.Stream(device, priority=-1) for _ in range(STREAMS)]
        self._turns = itertools.cycle(range(STREAMS))

    def run(self, tasks: Sequence[Task], result: Tensor) -> Future[Tensor]:
        """Queues the tasks behind the work on the current stream, and returns a future for all of them."""
        callers = torch.cuda.current_stream(self._device)
        done: Future[Tensor] = torch.futures.Future(devices=[self._device])
        used: list[torch.cuda.Stream] = []
        with torch.cuda.device(self._device):
            try:
                for task, index in zip(tasks, self._turns, strict=False):
                    if (stream := self._streams[index]) not in used:
                        stream.wait_stream(callers)
                        used.append(stream)
                    torch.cuda.set_stream(stream)
                    task()(index)
                for other in used:
                    if other != stream:
                        stream.wait_stream(other)
                done.set_result(result)  # This records an event on the current stream, for the waiter.
            finally:
                torch.cuda.set_stream(callers)
        return done


class Threads:
    """On the CPU a collective blocks, so each stream is a thread with a process group of its own."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        ranks = dist.get_process_group_ranks(group)
        self.groups = [dist.new_group(ranks, backend="gloo") for _ in range(THREADS)]
        self._threads = [ThreadPoolExecutor(1, "rigd-sync") for _ in range(THREADS)]
        self._latest: list[Future[Any] | None] = [None] * THREADS
        self._turns = itertools.cycle(range(THREADS))

    def run(self, tasks: Sequence[Task], result: Tensor) -> Future[Tensor]:
        def whole(task: Task, index: int) -> None:
            task()(index)

        def pass_on(latest: Future[Any], work: Any) -> None:
            # A future of torch's hides its value from the garbage collector, so it must not hold `work`.
            latest.set_result(work.exception())

        ended: list[Future[Any]] = []
        for task, index in zip(tasks, self._turns, strict=False):
            # The caller encodes for an idle thread, which would have to compete with it for the core.
            is_idle = not (latest := self._latest[index]) or latest.done()
            work = self._threads[index].submit(task() if is_idle else functools.partial(whole, task), index)
            self._latest[index] = latest = Future()
            work.add_done_callback(functools.partial(pass_on, latest))
            ended.append(latest)

        def finish(_: object) -> Tensor:
            for each in ended:
                if error := each.value():
                    raise error
            return result

        return torch.futures.collect_all(ended).then(finish)
