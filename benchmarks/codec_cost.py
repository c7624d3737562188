"""What an all-reduce of one bucket through the host buffer costs a rank, apart from the time on the link.

    .venv/bin/python benchmarks/codec_cost.py            # needs a card
    .venv/bin/python benchmarks/codec_cost.py --count    # counts kernels, copies and collectives, without one

torch's fake process group stands in for the other ranks. If torchft is installed (the `peers` extra), its
fused 8-bit kernels are timed on the same buckets.
"""

import argparse
import functools
import importlib.util
import math
import runpy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from rigd.runtime.collectives import communicator, copyengine, kernelbuild
from rigd.runtime.collectives.communicator import Communicator
from rigd.runtime.collectives.members import Members
from rigd.runtime.collectives.streams import STREAMS, Task
from rigd.runtime.collectives.tiles import Shape

WIDTH = 768
MATRICES = ((4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (3 * WIDTH, WIDTH), (WIDTH, WIDTH))
BLOCK: tuple[Shape, ...] = (*MATRICES, *((rows,) for rows, _ in MATRICES))
BUCKETS: dict[str, tuple[tuple[Shape, ...], torch.dtype]] = {
    "a transformer block": (BLOCK, torch.float32),
    "two blocks in bf16": (BLOCK * 2, torch.bfloat16),
    "600 small tensors": (((16, 1024), (1024, 16), (1024,), (96, 32, 3, 3), (77,)) * 120, torch.float32),
    "one embedding": (((50257, WIDTH),), torch.float32),
}
RANKS = 2, 8, 26
METHODS = "exact", "bf16", "int8", "int4"
ROUNDS = 24
COPIES = 4  # Rounds take turns between this many buckets, so that none is still in the card's cache.


@contextmanager
def lone_rank(ranks: int, device: torch.device) -> Iterator[Communicator]:
    dist.init_process_group("fake", rank=ranks // 2, world_size=ranks, store=FakeStore())
    assert dist.group.WORLD
    with ExitStack() as patches:
        # Rank 0 makes the buffer, and the sums of a fake group cannot be checked.
        patches.enter_context(mock.patch.object(communicator, "CHECKED_ROUNDS", 0))
        patches.enter_context(mock.patch.object(Members, "exchange", lambda _, own: [own] * ranks))
        lone = Communicator(dist.group.WORLD, device)
        with mock.patch.object(lone._members, "rank", 0):
            lone.open_host_buffer()
        yield lone
    lone.close_host_buffer()
    dist.destroy_process_group()


class Launches(TorchDispatchMode):
    """Counts torch's operations and collectives, and stands in for the copy engines, kernels and streams."""

    chunk_bytes = copyengine.CudaCopyEngine.chunk_bytes
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (function.is_view or "empty" in str(function))
        return function(*args, **kwargs or {})

    def launch(self, *_: object, **__: object) -> None:
        self.count += 1

    upload = download = launch

    def __getitem__(self, _grid: object) -> Callable[..., None]:
        return self.launch

    def pin(self, *_: object) -> None:
        pass

    unpin = pin


class InThisThread:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.groups = [group] * STREAMS

    def run(self, tasks: Sequence[Task], _result: Tensor) -> None:
        for number, task in enumerate(tasks):
            task()(number % STREAMS)


def count() -> None:
    from rigd.runtime.collectives import kernels

    launches, bucket = Launches(), torch.randn(sum(map(math.prod, BLOCK)))  # type: ignore[no-untyped-call]
    with (
        mock.patch.dict(copyengine.ENGINES, cpu=lambda _: launches),
        mock.patch.multiple(kernels, encode=launches, reduce=launches, decode=launches),
        mock.patch.multiple(kernelbuild, DEVICE_TYPES={"cpu"}, build=lambda *_: None),
        mock.patch.object(communicator, "Threads", InThisThread),
    ):
        for ranks in RANKS:
            with lone_rank(ranks, bucket.device) as lone:
                for method in METHODS:
                    lone.all_reduce(bucket, method, BLOCK)  # This makes the table of tiles.
                    launches.count = 0
                    with launches:
                        lone.all_reduce(bucket, method, BLOCK)
                    print(f"{ranks} ranks, {method}: {launches.count} launches")


def measure(work: Callable[[Tensor], object], buckets: Sequence[Tensor]) -> tuple[str, float]:
    """Returns the figures of one call in words, and its kernels' time."""
    host_s = []
    torch.cuda.reset_peak_memory_stats()
    for number in range(ROUNDS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work(buckets[number % COPIES])
        host_s.append(time.perf_counter() - began)
    scratch_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for number in range(ROUNDS):
            work(buckets[number % COPIES])
            torch.cuda.synchronize()
    on_card = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
    is_on_link = ("HtoD", "DtoH")
    kernels_us = sum(each.device_time for each in on_card if not any(way in each.name for way in is_on_link))
    return (
        f"host {statistics.median(host_s) * 1000:.2f} ms, kernels {kernels_us / ROUNDS / 1000:.3f} ms, "
        f"{len(on_card) / ROUNDS:.0f} kernels and copies, scratch {scratch_bytes / 1e6:.0f} MB"
    ), kernels_us


def load_torchft() -> dict[str, Any] | None:
    """Runs its kernels' file alone, since the package also starts its fault tolerance."""
    spec = importlib.util.find_spec("torchft")
    return (
        runpy.run_path(str(Path(spec.origin).with_name("quantization.py")), run_name="torchft")
        if spec and spec.origin
        else None
    )


def time_bucket(lone: Communicator, ranks: int, name: str, torchft: dict[str, Any] | None) -> None:
    shapes, dtype = BUCKETS[name]
    sizes = list(map(math.prod, shapes))
    buckets = [torch.randn(sum(sizes), dtype=dtype, device=lone.device) for _ in range(COPIES)]
    print(f"\n{ranks} ranks, {name} ({buckets[0].nbytes / 1e6:.0f} MB)")
    kernels_us = {}

    def own(method: str, bucket: Tensor) -> None:
        lone.all_reduce(bucket, method, shapes).wait()

    for method in METHODS if shapes is BLOCK else METHODS[2:]:
        lone.prepare(method, dtype)
        words, kernels_us[method] = measure(functools.partial(own, method), buckets)
        print(f"  {method}: {words}", flush=True)
        for bucket in buckets:  # The missing ranks have sent zeros, so the values have shrunk.
            bucket.normal_()
    if torchft:
        matrices = {
            bucket: [
                part.view(shape[0] if shape[1:] else 1, -1)
                for part, shape in zip(bucket.split(sizes), shapes, strict=True)
            ]
            for bucket in buckets
        }

        def peer(bucket: Tensor) -> None:
            message = torchft["fused_quantize_into_fp8"](matrices[bucket], ranks)
            torchft["fused_reduce_fp8"](matrices[bucket], message, ranks, 0, dist.ReduceOp.AVG)
            torchft["fused_dequantize_from_fp8"](matrices[bucket], message, ranks)

        words, peers_us = measure(peer, buckets)
        print(f"  torchft: {words}; int8's kernels are {peers_us / kernels_us['int8']:.2f} x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", action="store_true")
    if parser.parse_args().count:
        return count()
    torchft = load_torchft()
    for ranks in RANKS:
        with lone_rank(ranks, torch.device("cuda", 0)) as lone:
            for name in BUCKETS if ranks == RANKS[-1] else list(BUCKETS)[:1]:
                time_bucket(lone, ranks, name, torchft)
            if lone.kernel_problem:
                raise SystemExit(f"These figures are without the fused kernels: {lone.kernel_problem}.")
    return None


if __name__ == "__main__":
    main()
