"""Lets the learning rate follow a larger batch. It is raised only while an optimizer steps.

So the script's schedule reads, sets and saves its own rates, and never sees rigd's.
"""

import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer


def factor(optimizer: Optimizer, gain: float) -> float:
    """SGD's rate grows with the gain. Adam and its like divide by the gradient's size, and take the root."""
    is_sgd = isinstance(optimizer, torch.optim.SGD) or "SGD" in type(optimizer).__name__
    return gain if is_sgd else float(gain**0.5)


def describe(optimizers: Iterable[Optimizer], gain: float) -> str:
    factors = dict.fromkeys(f"{factor(each, gain):.3g} x for {type(each).__name__}" for each in optimizers)
    return f"Learning rate: the script's own, {' and '.join(factors) or 'unchanged'}."


class Rates:
    def __init__(self) -> None:
        self.gain = 1.0
        self._stepping: Optimizer | None = None
        self._depth = self._began_at_frames = 0
        self._raised: list[tuple[dict[str, Any], Any, Any]] = []  # Each has a group, its own rate and rigd's.

    def before_step(self, optimizer: Optimizer) -> None:
        frames = sum(1 for _ in traceback.walk_stack(None))
        if frames <= self._began_at_frames:  # This step is not inside the last, so that one has raised.
            self.restore()
        self._depth += optimizer is self._stepping  # A subclass's step may call its parent's.
        if self._stepping is None and self.gain != 1:  # An optimizer inside another gets its rate from that.
            self._stepping, self._depth, self._began_at_frames = optimizer, 1, frames
            for group in optimizer.param_groups:
                if (own := group.get("lr")) is not None:
                    group["lr"] = own * factor(optimizer, self.gain)
                    self._raised.append((group, own, group["lr"]))

    def after_step(self, optimizer: Optimizer) -> None:
        self._depth -= optimizer is self._stepping
        if not self._depth:
            self.restore()

    def restore(self) -> None:
        """Puts the script's rates back. No hook follows a step that raises, so others call this too."""
        for group, own, raised in self._raised:
            if group["lr"] is raised:  # Otherwise the optimizer has set a rate of its own.
                group["lr"] = own
        self._stepping, self._depth, self._raised = None, 0, []
