"""What each sync method costs one rank on a real card, for one bucket of a transformer's gradients.

    .venv/bin/python benchmarks/codec_cost.py

torch's fake process group stands in for the other ranks, so no time goes into sending.
"""

import math
import statistics
import time

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from rigd.runtime.ddp import hooks
from rigd.runtime.ddp.collectives import World
from rigd.runtime.ddp.lane import Lane

WIDTH = 768
MATRICES = ((4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (3 * WIDTH, WIDTH), (WIDTH, WIDTH))
SHAPES = (*MATRICES, *((rows,) for rows, _ in MATRICES))
ROUNDS = 11
BUSY_CYCLES = 10**8


def measure(lane: Lane, method: str) -> str:
    world, bucket = World(lane.device), torch.randn(sum(map(math.prod, SHAPES)), device=lane.device)
    torch.cuda.reset_peak_memory_stats()
    host_s, card_s = [], []
    for _ in range(ROUNDS):
        # The card is busy until all the work is queued, so its time includes no waiting for the host.
        torch.cuda._sleep(BUSY_CYCLES)
        start, began = world.mark(), time.perf_counter()
        lane.run(lambda: hooks.find(method)(lane, bucket, SHAPES), bucket).wait()
        host_s.append(time.perf_counter() - began)
        card_s.append(world.seconds(start, world.mark()))
    scratch_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return (
        f"{bucket.nbytes / 1e6:.0f} MB take {statistics.median(host_s) * 1000:.2f} ms of the host, "
        f"{statistics.median(card_s) * 1000:.2f} ms of the card and {scratch_bytes / 1e6:.0f} MB of scratch"
    )


def main() -> None:
    for ranks in (2, 8, 26):
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        lane = Lane(dist.group.WORLD, torch.device("cuda", 0))
        for method in ("bf16", "int8", "int4"):
            print(f"{ranks} ranks, {method}: {measure(lane, method)}.")
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
