"""Checks and times each sync method on both transports. `rigctl selftest` runs this as a job."""

import math
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rigd.base import text
from rigd.costmodel import methods
from rigd.costmodel.fast import Setting
from rigd.runtime import collectives
from rigd.runtime.collectives import kernelbuild
from rigd.runtime.collectives.hostbuffer import Unavailable
from rigd.runtime.sync import ddp, synctimes, torchutil
from rigd.runtime.sync.torchutil import World

# These bound the error's power over the average's, with up to 32 ranks.
MOST_ERRORS = {methods.EXACT: 1e-12, "bf16": 2e-4, "fp16": 4e-6, "int8": 2e-4, "int4": 0.03}
ON_CARDS, ON_CPU = 2048, 128  # This is the width of the matrices.
SETTLE_S = 0.25


class _Given(nn.Module):
    """Its gradients are the tensors that it is given."""

    def __init__(self, width: int) -> None:
        super().__init__()
        shapes = (width, width), (width, 3, 7, 7), (width,), (width + 1, width - 1)
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, gradients: list[Tensor]) -> Tensor:
        products = (each * gradient for each, gradient in zip(self.weights, gradients, strict=True))
        return torch.stack([product.sum() for product in products]).sum()


def _average(model: nn.Module, own: list[Tensor]) -> Tensor:
    model.zero_grad()
    model(own).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def _check(world: World, method: str, transport: str) -> tuple[str, bool]:
    net = _Given(ON_CARDS if world.on_cuda else ON_CPU).to(world.device)
    model, adapter = DistributedDataParallel(net), ddp.DdpAdapter(methods.OFF, lambda _: None, list)
    adapter.add(model, list(net.weights))
    adapter.use(Setting(method))
    own = [torch.randn_like(each) for each in net.weights]
    own[0][:, ::3] *= torch.arange(len(own[0]), device=world.device)[:, None] % 2  # as in a pruned layer
    exact = torch.cat([each.flatten() for each in own]) / world.size
    dist.all_reduce(exact)
    averages = [_average(model, own) for _ in range(3)]  # DDP regroups its buckets after the first.
    error = max(float((each - exact).square().sum() / exact.square().sum()) for each in averages)
    firsts = averages[-1].clone()
    dist.broadcast(firsts, 0)
    is_pruned = own[0].flatten() == 0
    own[0][0, 0] = math.inf if world.rank == world.size - 1 else 0
    faults = {
        "its error is too large": not error <= MOST_ERRORS[method],
        "the ranks got different bits": not torch.equal(firsts, averages[-1]),
        "a zero did not stay zero": bool(firsts[: len(is_pruned)][is_pruned].any()),
        "an overflow was lost": bool(_average(model, own).isfinite().all()),
    }
    found = [
        fault for fault, seen in zip(faults, world.gather(list(faults.values())), strict=True) if any(seen)
    ]
    weights = list(net.weights)
    time_s = synctimes.time_method(model.process_group, weights, method)
    line = (
        f"Measured {method} through {transport}: an error of {error:.2g} of the average's power; "
        f"{text.size(torchutil.size_bytes(weights))} take {text.duration(time_s)}"
    )
    return f"{line}. FAILED: {' and '.join(found)}." if found else f"{line}.", not found


def _check_all(world: World) -> list[tuple[str, bool]]:
    communicator = collectives.get_communicator(None, world.device)
    results = [_check(world, method, "NCCL" if world.on_cuda else "gloo") for method in MOST_ERRORS]
    try:
        communicator.open_host_buffer()
        results += [_check(world, method, "shared host memory") for method in MOST_ERRORS]
    except Unavailable as why:  # Jobs then keep to NCCL, so this is no failure.
        results.append((f"Shared host memory cannot be used, since {why}.", True))
    if problem := communicator.kernel_problem if world.on_cuda else kernelbuild.find_missing_tool():
        results.append((f"Fused kernels cannot be built, so int8 and int4 are slower: {problem}.", True))
    elif world.on_cuda:
        results.append(("Fused kernels: built, and they agree with the reference.", True))
    return results


def main() -> int:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        torchutil.avoid_nccl_hang()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    world = World(device)
    torch.manual_seed(world.rank)
    results = _check_all(world)
    if world.rank == 0:
        print(*(line for line, _ in results), sep="\n", flush=True)
    world.barrier()
    time.sleep(SETTLE_S)  # gloo's threads finish with a collective a moment after it returns.
    dist.destroy_process_group()
    return int(not all(is_sound for _, is_sound in results))


if __name__ == "__main__":
    sys.exit(main())
