"""Lets the learning rate and the momentum follow a larger batch. They change only while an optimizer steps.

So the script's schedule reads, sets and saves its own values, and never sees rigd's.
"""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


def factor(optimizer: Optimizer, gain: float) -> float:
    """SGD's rate grows with the gain. Adam and its like divide by the gradient's size, and take the root."""
    is_sgd = isinstance(optimizer, torch.optim.SGD) or "SGD" in type(optimizer).__name__
    return gain if is_sgd else float(gain**0.5)


def _settings_for(optimizer: Optimizer, group: dict[str, Any], gain: float) -> dict[str, Any]:
    """Returns the settings with which one step of a parameter group stands for `gain` of the script's steps.

    A moving average decays as much as it would in that many steps. Otherwise it would lag k times as many
    samples behind. Only torch's own optimizers are known to use their momentum for nothing else.
    """
    if group.get("lr") is None:
        return {}
    settings = {"lr": group["lr"] * factor(optimizer, gain)}
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        settings["betas"] = tuple(beta**gain for beta in group["betas"])
    elif isinstance(optimizer, torch.optim.SGD) and 0 < (own := group["momentum"]) < 1:
        # SGD's buffer is a sum. The dampening keeps it at the size that the script's momentum gives it.
        settings["momentum"] = momentum = own**gain
        settings["dampening"] = 1 - (1 - group["dampening"]) * (1 - momentum) / (1 - own)
        if group["nesterov"]:  # Its step is the gradient plus `momentum` times the buffer.
            settings["lr"] = settings["lr"] / (1 - own + momentum)
    return settings


def describe(optimizers: Iterable[Optimizer], gain: float) -> str:
    factors = dict.fromkeys(f"{factor(each, gain):.3g} x for {type(each).__name__}" for each in optimizers)
    return f"Learning rate: the script's own, {' and '.join(factors) or 'unchanged'}."


class Rates:
    def __init__(self) -> None:
        self.gain = 1.0
        self._stepping: Optimizer | None = None
        self._depth = self._began_at_frames = 0
        # Each entry has a parameter group, a setting's name, the script's value and rigd's.
        self._changed: list[tuple[dict[str, Any], str, Any, Any]] = []
        self._hooks: list[Any] = []

    def attach(self, applies_to: Callable[[Optimizer], bool]) -> None:
        """Raises the rate of these optimizers from now on, through torch's global step hooks."""

        def before(optimizer: Optimizer, *_: object) -> None:
            if applies_to(optimizer):
                self.before_step(optimizer)

        def after(optimizer: Optimizer, *_: object) -> None:
            self.after_step(optimizer)

        self._hooks = self._hooks or [
            register_optimizer_step_pre_hook(torch.compiler.disable(before)),
            register_optimizer_step_post_hook(torch.compiler.disable(after)),
        ]

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def before_step(self, optimizer: Optimizer) -> None:
        frames = sum(1 for _ in traceback.walk_stack(None))
        if frames <= self._began_at_frames:  # This step is not inside the last, so that one has raised.
            self.restore()
        self._depth += optimizer is self._stepping  # A subclass's step may call its parent's.
        if self._stepping is None and self.gain != 1:  # An optimizer inside another gets its rate from that.
            self._stepping, self._depth, self._began_at_frames = optimizer, 1, frames
            for group in optimizer.param_groups:
                for name, value in _settings_for(optimizer, group, self.gain).items():
                    self._changed.append((group, name, group[name], value))
                    group[name] = value

    def after_step(self, optimizer: Optimizer) -> None:
        self._depth -= optimizer is self._stepping
        if not self._depth:
            self.restore()

    def restore(self) -> None:
        """Puts the script's settings back. No hook follows a step that raises, so others call this too."""
        for group, name, own, value in self._changed:
            if group[name] is value:  # Otherwise the optimizer has set a value of its own.
                group[name] = own
        self._stepping, self._depth, self._changed = None, 0, []
