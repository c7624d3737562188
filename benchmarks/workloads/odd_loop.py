"""Loops of unusual shapes, which time their own iterations.

Arguments: `two-models`, or the seed of a loop in tests/scripts/generated.py, and the number of iterations.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import common  # noqa: F401 (it detaches the simulator)

# isort: split
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import transformer

WIDTH = 256


def train_generated(seed: int, iterations: int, tick: Callable[[], None]) -> None:
    sys.path.append(str(Path(__file__).absolute().parents[2] / "tests" / "scripts"))
    generated: Any = import_module("generated")
    generated.WIDTH, generated.STEPS = WIDTH, iterations
    loop = generated.Loop(generated.draw(seed), 1)
    advance = loop.schedules[0].step

    def advance_and_tick() -> None:
        advance()
        tick()

    loop.schedules[0].step = advance_and_tick
    loop.train()


def train_two_models(iterations: int, tick: Callable[[], None]) -> None:
    """A language model and a small critic, whose optimizers take turns."""
    net, optimizer = transformer.build(1e-3)
    model, order = DistributedDataParallel(net), torch.Generator().manual_seed(dist.get_rank())
    critic = DistributedDataParallel(nn.Linear(WIDTH, 1))
    critics_optimizer = torch.optim.AdamW(critic.parameters())
    for _ in range(iterations):
        loss = transformer.loss_of(model, order, True)
        for _ in range(2):
            critic(torch.randn(4, WIDTH)).square().mean().backward()
        critics_optimizer.step()
        (loss + critic(torch.randn(4, WIDTH)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        critics_optimizer.zero_grad()
        tick()


if __name__ == "__main__":
    name, count = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    ticks = [time.perf_counter()]
    if name == "two-models":
        train_two_models(count, lambda: ticks.append(time.perf_counter()))
    else:
        train_generated(int(name), count, lambda: ticks.append(time.perf_counter()))
    if dist.get_rank() == 0:
        print(json.dumps({"ticks": ticks}))
    dist.barrier()
    dist.destroy_process_group()
