"""Turns a single-GPU training loop into a DDP loop whose accumulation is sized to the links.

    loop = Loop(model, loss_fn)
    for step in loop.steps(loader):
        optimizer.step()

The same script runs under `rigctl run`, torchrun and plain python. docs/accumulation.md is the manual.
"""

from rigd.train.loop import Loop, Step
from rigd.train.settings import micro_batch
from rigd.train.world import device

__all__ = ["Loop", "Step", "device", "micro_batch"]
