"""Trains a layer that behaves as one under CUDA graphs does, and then an ordinary one, and prints both.

Its loss and its gradient lie in memory that each replay overwrites. The argument picks the loop.
"""

import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

# Through NumPy each output gets a storage of its own over the same memory, as it does from a CUDA graph.
LOSS, GRADIENT = np.zeros((), np.float32), np.zeros(8, np.float32)


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(context, weights, inputs):
        GRADIENT.fill(np.nan)
        errors = inputs @ weights - 1
        context.gradient = 2 * errors @ inputs / len(inputs)
        return torch.from_numpy(LOSS).copy_(errors.square().mean())

    @staticmethod
    def backward(context, scale):
        return torch.from_numpy(GRADIENT).copy_(context.gradient * scale), None


class Layer(torch.nn.Module):
    def __init__(self, replays):
        super().__init__()
        self.weights, self.replays = torch.nn.Parameter(torch.zeros(8)), replays

    def forward(self, inputs):
        if self.replays:
            return Replay.apply(self.weights, inputs)
        return (inputs @ self.weights - 1).square().mean()


class NoWaiting(TorchDispatchMode):
    """Fails where the host reads a value between a forward pass and its backward pass."""

    in_pass = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not (self.in_pass and function is torch.ops.aten._local_scalar_dense.default)
        return function(*args, **kwargs or {})


def plain(layer, batches, own_accum=1):
    model, optimizer = (
        torch.nn.parallel.DistributedDataParallel(layer),
        torch.optim.SGD(layer.parameters(), 0.1),
    )
    for number, batch in enumerate(batches[dist.get_rank() :: 2], 1):
        model(batch).backward()
        if number % own_accum == 0:
            optimizer.step()
            optimizer.zero_grad()


def accelerate(layer, batches):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), 0.1))
    for batch in batches[dist.get_rank() :: 2]:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch))
            optimizer.step()
            optimizer.zero_grad()


def with_loop(layer, batches):
    from rigd.train import Loop

    watch = NoWaiting()

    def loss_fn(batch):
        items = (batch[:, 0] > 0.5).sum()
        is_empty, watch.in_pass = not items, True
        # The mean over no items is NaN, and so is its gradient.
        return layer(batch) * items / items if is_empty else layer(batch), items

    layer.weights.register_hook(lambda _: setattr(watch, "in_pass", False))
    loop = Loop(layer, loss_fn)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    with watch:
        for step in loop.steps(batches):
            optimizer.step()
            last_loss = step.loss
    return last_loss


dist.init_process_group("gloo")
torch.manual_seed(0)
data = list(torch.randn(24, 4, 8))
loops = {
    "plain": plain,
    "accelerate": accelerate,
    "rigd.train": with_loop,
    "naive": lambda *given: plain(*given, 3),
}
for replays in (True, False):
    trained = Layer(replays)
    loss = loops[sys.argv[1]](trained, data)
    if dist.get_rank() == 0:
        print(f"result {trained.weights.sum():.5f} {loss or 0:.5f}")
dist.barrier()
time.sleep(0.3)  # gloo's threads finish with a collective a moment after it returns
