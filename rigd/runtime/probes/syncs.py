"""Checks each sync method against the exact average, and times it. `rigctl selftest` runs it as a job."""

import math
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rigd.base import text
from rigd.costmodel.methods import SENT_BYTES
from rigd.runtime.ddp import collectives, compress, synctimes
from rigd.runtime.ddp.collectives import World

# These bound the error's power over the average's, with up to 32 ranks.
MOST_ERRORS = {"bf16": 2e-4, "fp16": 4e-6, "int8": 1e-3, "int4": 0.1}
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


def _check(world: World, method: str) -> tuple[str, bool]:
    net = _Given(ON_CARDS if world.on_cuda else ON_CPU).to(world.device)
    model, compressor = DistributedDataParallel(net), compress.Compressor(method, print)
    compressor.register(model)
    own = [torch.randn_like(each) for each in net.weights]
    exact = torch.cat([each.flatten() for each in own]) / world.size
    dist.all_reduce(exact)
    averages = [_average(model, own) for _ in range(3)]  # DDP regroups its buckets after the first.
    error = max(float((each - exact).square().sum() / exact.square().sum()) for each in averages)
    firsts = averages[-1].clone()
    dist.broadcast(firsts, 0)
    own[0][0, 0] = math.inf if world.rank == world.size - 1 else 0
    faults = {
        "its error is too large": not error <= MOST_ERRORS[method],
        "the ranks got different bits": not torch.equal(firsts, averages[-1]),
        "an overflow was lost": bool(_average(model, own).isfinite().all()),
    }
    found = [
        fault for fault, seen in zip(faults, world.gather(list(faults.values())), strict=True) if any(seen)
    ]
    lane, weights = compressor.lane(model), list(net.weights)
    timing = synctimes.time_codecs(lane, weights, synctimes.time_plain(lane, weights), [method]).timing(1, 0)
    sent = timing.with_method(method)
    line = (
        f"{method}: an error of {error:.2g} of the average's power; {text.size(timing.gradient_bytes)} take "
        f"{text.duration(sent.allreduce_s + sent.codec_s)}, against {text.duration(timing.allreduce_s)}"
    )
    return f"{line}. FAILED: {' and '.join(found)}." if found else f"{line}.", not found


def main() -> int:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        collectives.avoid_nccl_hang()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    world = World(device)
    torch.manual_seed(world.rank)
    results = [_check(world, method) for method in SENT_BYTES]
    if world.rank == 0:
        print(*(f"Measured {line}" for line, _ in results), sep="\n", flush=True)
    world.barrier()
    time.sleep(SETTLE_S)  # gloo's threads finish with a collective a moment after it returns.
    dist.destroy_process_group()
    return int(not all(is_sound for _, is_sound in results))


if __name__ == "__main__":
    sys.exit(main())
