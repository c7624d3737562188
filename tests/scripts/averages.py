"""Runs the real collectives on awkward gradients, in so many forked ranks, and saves the results."""

import math
import os
import sys
import time

import devices
import gradients
import torch
import torch.distributed as dist
from gradients import CASES, MATRIX, ODD
from torch.utils._python_dispatch import TorchDispatchMode

from rigd.costmodel.fast import Setting
from rigd.runtime import collectives
from rigd.runtime.collectives import communicator, copyengine, quantize
from rigd.runtime.collectives.hostbuffer import Unavailable
from rigd.runtime.sync import ddp
from rigd.sim import copyengine as simulated_engine

FOR_MANY_RANKS = tuple(CASES)[:5]
IS_BRIEF = "--brief" in sys.argv
METHODS = "exact", "bf16", "int8", "int4"
CHUNK_BYTES = 2**17  # Most cases then take several chunks.
ON_TWO_RIGS = 6  # At this size the ranks are told that they are on two rigs, so they sum in teams.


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


def average(method, shapes, own, seed=0):
    return collectives.all_reduce(own.clone(), method=method, shapes=shapes, seed=seed).wait()


def exact_mean(own):
    exact = own.double() / dist.get_world_size()
    dist.reduce(exact, 0)
    return exact


def watched_average(values):
    """On the CPU the streams are threads, which a dispatch mode does not reach, so the tasks run here."""
    streams, watch = collectives.get_communicator(None, values.device)._streams, Watch()
    shapes = ((len(values) // 256, 256),)
    average("int4", shapes, values)  # The first call makes the table of tiles.
    if devices.DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    streams.run = lambda tasks, _: [task()(0) for task in tasks]
    with watch:
        collectives.all_reduce(values, method="int4", shapes=shapes)
    del streams.run
    if devices.DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    return watch.reads, watch.largest_bytes


def shard_results(rank, size, methods):
    shapes = ODD[:7]
    whole = torch.stack([gradients.noise(shapes) for _ in range(size)])
    total = whole.double()
    dist.all_reduce(total)
    found = {"sum": total[rank], "own": whole[rank].clone()}
    for method in methods:
        shard, gathered = torch.empty_like(whole[0]), torch.empty_like(whole)
        # Both are under way at once, as in a sharded model's backward pass.
        for pending in (
            collectives.reduce_scatter(shard, whole, method=method, shapes=shapes, average=False),
            collectives.all_gather(gathered, whole[rank], method=method, shapes=shapes),
        ):
            pending.wait()
        found[method] = shard, gathered
    return found


def results(rank, size):
    torch.manual_seed(1 + rank)
    methods = METHODS if size < 8 else METHODS[2:]
    found = {"shards": shard_results(rank, size, methods if size < 8 else methods[-1:])}
    for name in CASES if size < 8 and not IS_BRIEF else FOR_MANY_RANKS:
        shapes, own = CASES[name](rank == size - 1)
        found[name] = {"mean": exact_mean(own), **{each: average(each, shapes, own) for each in methods}}
    if size in (2, 7):
        own = gradients.shared_noise(MATRIX)
        found["repeated"] = torch.stack([average("int4", MATRIX, own, 2 * step) for step in range(50)]).mean(
            0
        )
        found["watch"] = [watched_average(torch.randn(length)) for length in (2**19, 2**20)]
    return found


def step_back_with_two_models(rank):
    """The ranks' gradients cancel. One rank is late with the second model, and the other is not."""
    models = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(128, 128)) for _ in range(2)]
    optimizer = torch.optim.SGD(models[0].parameters())
    adapter = ddp.DdpAdapter("auto", print, find_optimizers=lambda: [optimizer])
    for model in models:
        adapter.add(model, list(model.parameters()))
    adapter.use(Setting("int4"))
    inputs = torch.randn(128, 128, generator=torch.Generator(devices.DEVICE).manual_seed(0))
    for _ in range(8):
        hidden = models[0](inputs)
        hidden.register_hook(lambda _: time.sleep(0.1 * rank))
        sign = 1 - 2 * rank
        (models[1](hidden) * (sign * inputs + torch.randn(128, 128) / 100)).sum().backward()
        averaged = torch.cat([model.module.weight.grad for model in models])
        for model in models:
            model.zero_grad()
    return adapter.setting.method, averaged


def rank_main(rank, size):
    torch.set_num_threads(1)
    os.environ["GROUP_RANK"] = str(rank * 2 // size if size == ON_TWO_RIGS else 0)
    devices.join(f"file://{os.getcwd()}/store{size}", rank, size)
    communicator.CHUNK_BYTES = copyengine.CudaCopyEngine.chunk_bytes = CHUNK_BYTES
    quantize.CPU_CHUNK_VALUES = 2**17
    shared = collectives.get_communicator(None, torch.empty(0).device)
    found = {"group": results(rank, size)}
    if size == 2 and not IS_BRIEF:  # Under DETAIL, torch 2.13 crashes as it makes a DDP model on gloo.
        found["two models"] = step_back_with_two_models(rank)
    try:
        collectives.all_reduce(torch.ones(10), method="int4", shapes=MATRIX)
    except ValueError as error:
        found["wrong shapes"] = str(error)
    simulated_engine.attach(math.inf)
    try:
        shared.open_host_buffer()
        found["host"] = results(rank, size)
    except Unavailable as why:
        found["unavailable"] = str(why)
    found["kernel problem"] = shared.kernel_problem
    torch.save(found, f"{size}.{rank}.pt")
    devices.leave()


if __name__ == "__main__":
    for size in map(int, sys.argv[1 + IS_BRIEF :]):
        for rank in range(size):
            if not os.fork():
                rank_main(rank, size)
                os._exit(0)
        assert not any(os.wait()[1] for _ in range(size))
