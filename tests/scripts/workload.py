"""An ordinary DDP script whose compute is a sleep, so that two cores are no bottleneck. It times itself."""

import argparse
import itertools
import json
import os
import time
from contextlib import nullcontext
from typing import Any

os.environ.pop("RIGD_SIM_DIR", None)

import torch
import torch.distributed as dist

LAYERS = 4
LAYER_PARAMETERS = 250_000
MICRO_S = 0.06


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: torch.Tensor, weights: torch.Tensor, seconds: float) -> torch.Tensor:
        time.sleep(seconds / 3)
        context.seconds = seconds
        return value + weights[0]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        time.sleep(context.seconds * 2 / 3)
        return gradients[0], gradients[0].expand(LAYER_PARAMETERS), None


class Model(torch.nn.Module):
    def __init__(self, micro_s: float) -> None:
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.zeros(LAYER_PARAMETERS) for _ in range(LAYERS))
        self.micro_s = micro_s

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        work: Any = Work.apply
        for weights in self.layers:
            value = work(value, weights, self.micro_s / LAYERS)
        return value


def plain(options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Model(MICRO_S))
    optimizer, weights = torch.optim.SGD(model.parameters(), lr=0.1), next(model.parameters())
    updates: list[tuple[float, int]] = []  # when the weights changed, and the passes by then
    for step in itertools.count(1):
        before = weights[0].item()
        for left in reversed(range(options.passes)):
            with (
                model.no_sync()
                if options.sync == "never" or (options.sync == "last" and left)
                else nullcontext()
            ):
                model(torch.zeros(())).backward()
        optimizer.step()
        optimizer.zero_grad()
        if weights[0].item() != before:
            updates.append((time.perf_counter(), step * options.passes))
        if len(updates) > options.updates + 1:
            break
    report(updates[1:], options)


def with_loop(options: argparse.Namespace) -> None:
    import rigd.train

    model = Model(MICRO_S * (1 + int(os.environ["RANK"]) % 2))
    loop = rigd.train.Loop(model, lambda batch: model(batch[0]), accum=6)
    updates = []
    for step in loop.steps(itertools.repeat(torch.zeros(1)), sharded=options.loop == "equal"):
        updates.append((time.perf_counter(), step.number * 6))
        if step.number > options.updates:
            break
    report(updates, options)


def report(updates: list[tuple[float, int]], options: argparse.Namespace) -> None:
    (start, first), (end, last) = updates[0], updates[-1]
    if dist.get_rank() == 0:
        print(
            json.dumps(
                {"step_s": (end - start) / options.updates, "passes_per_s": (last - first) / (end - start)}
            )
        )
    dist.barrier()
    time.sleep(0.3)  # gloo's threads finish with a collective a moment after it returns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--passes", type=int, default=1)
    parser.add_argument("--sync", choices=("always", "last", "never"), default="always")
    parser.add_argument(
        "--loop", choices=("equal", "dealt"), help="rigd.train, with every other rank half as fast"
    )
    arguments = parser.parse_args()
    (with_loop if arguments.loop else plain)(arguments)
