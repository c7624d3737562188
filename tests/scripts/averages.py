"""Averages awkward gradients with the real codecs, in so many forked ranks, and saves the results."""

import math
import os
import sys
import time

import devices
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from rigd.runtime.ddp import compress, hooks
from rigd.runtime.ddp.lane import Lane

ODD = ((67, 129), (1,), (5, 3), (0, 4), (1001, 7), (3, 2001), (33, 17, 3, 3), (1, 70, 65), (), (70_001,))
MATRIX = ((192, 128),)


def noise(shapes):
    return torch.randn(sum(map(math.prod, shapes)))


def rare_rows(width):
    """Most rows are zero on every rank, some are small, and a few are a million times as large."""
    rows = torch.randn(600, width) * (torch.arange(600) % 3 == 0)[:, None]
    rows[::150] *= 1e6
    return ((600, width),), rows.flatten()


def odd_columns():
    matrix = torch.randn(MATRIX[0])
    matrix[:, 5], matrix[:, 9] = 0, matrix[:, 9] * 1e4
    return MATRIX, matrix.flatten()


def spoiled(value, place):
    values = noise(ODD)
    values[place] = value if dist.get_rank() == dist.get_world_size() - 1 else 0
    return ODD, values


CASES = {
    "odd sizes": lambda: (ODD, noise(ODD)),
    "rare rows": lambda: rare_rows(96),
    "inf": lambda: spoiled(math.inf, 100),
    "alike": lambda: (
        MATRIX,
        torch.randn(192 * 128, generator=torch.Generator(devices.DEVICE).manual_seed(0)),
    ),
    "short rare rows": lambda: rare_rows(16),
    "odd columns": odd_columns,
    "zeros": lambda: (ODD, noise(ODD) * 0),
    "nan": lambda: spoiled(math.nan, -5),
    "tiny": lambda: (MATRIX, noise(MATRIX) * 1e-30),
    "huge": lambda: (MATRIX, noise(MATRIX) * 1e30),
    "bfloat16": lambda: (ODD, noise(ODD).bfloat16()),
    "float16": lambda: (ODD, (noise(ODD) * 1e4).half()),
    "float64": lambda: (MATRIX, noise(MATRIX).double()),
}
FOR_MANY_RANKS = tuple(CASES)[:4]


class Watch(TorchDispatchMode):
    """Notes what a card could not do without waiting, and the largest tensor that is made."""

    def __init__(self):
        super().__init__()
        self.reads, self.largest_bytes = 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.reads += any(
            name in str(function) for name in ("_local_scalar", "nonzero", "equal", "lift_fresh")
        )
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest_bytes = max(self.largest_bytes, result.nbytes)
        return result


def average(lane, method, shapes, own):
    bucket = own.clone()
    return lane.run(lambda: hooks.find(method)(lane, bucket, shapes), bucket).wait()


def step_back_with_two_models(rank):
    """The ranks' gradients cancel. One rank is late with the second model, and the other is not."""
    models = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(128, 128)) for _ in range(2)]
    compressor = compress.Compressor("auto", print)
    compressor.method = "int4"
    for model in models:
        compressor.register(model)
    inputs = torch.randn(128, 128, generator=torch.Generator(devices.DEVICE).manual_seed(0))
    for _ in range(8):
        hidden = models[0](inputs)
        hidden.register_hook(lambda _: time.sleep(0.1 * rank))
        sign = 1 - 2 * rank
        (models[1](hidden) * (sign * inputs + torch.randn(128, 128) / 100)).sum().backward()
        gradients = torch.cat([model.module.weight.grad for model in models])
        for model in models:
            model.zero_grad()
    return compressor.method, gradients


def rank_main(rank, size):
    torch.set_num_threads(1)
    devices.join(f"file://{os.getcwd()}/store{size}", rank, size)
    torch.manual_seed(1 + rank)
    lane, found = Lane(dist.group.WORLD, torch.empty(0).device), {}
    lane.chunk_values = 2**15 if size < 8 else 2**17
    for name in CASES if size < 8 else FOR_MANY_RANKS:
        shapes, own = CASES[name]()
        exact = own.double() / size
        dist.reduce(exact, 0)
        found[name] = {
            "exact": exact,
            **{each: average(lane, each, shapes, own) for each in ("int8", "int4")},
        }
    if size in (2, 7):
        shapes, own = CASES["alike"]()
        found["repeated"] = torch.stack([average(lane, "int4", shapes, own) for _ in range(50)]).mean(0)
        large = torch.randn(2**18)
        with Watch() as watch:
            hooks.int4(lane, large, ((2**10, 2**8),))()
        found["watch"] = watch.reads, watch.largest_bytes / (4 * lane.chunk_values)
    if size == 2:
        found["two models"] = step_back_with_two_models(rank)
    torch.save(found, f"{size}.{rank}.pt")
    devices.leave()


if __name__ == "__main__":
    for size in map(int, sys.argv[1:]):
        for rank in range(size):
            if not os.fork():
                rank_main(rank, size)
                os._exit(0)
        assert not any(os.wait()[1] for _ in range(size))
