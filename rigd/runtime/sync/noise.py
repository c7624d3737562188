"""Measures a gradient's noise, from how the ranks' own gradients differ from their mean.

It needs no extra pass, and waits for the card only when it is read.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rigd.costmodel import growth
from rigd.costmodel.noise import Noise
from rigd.runtime.sync import internals
from rigd.runtime.sync.torchutil import World


class NoiseMeter:
    def __init__(self) -> None:
        self.rests = False  # It then only counts the steps.
        self._hooks: list[Any] = []
        self._own_norms: dict[Tensor, Tensor] = {}
        self._powers: Tensor | None = None  # It holds this step's mean power and spread so far.
        self._steps: list[tuple[Tensor | None, int, float]] = []
        self._loss_sum: Tensor | float = 0.0
        self._losses = 0

    @property
    def unread_steps(self) -> int:
        return len(self._steps)

    @property
    def is_due(self) -> bool:
        return len(self._steps) >= (growth.REST_STEPS if self.rests else growth.REVIEW_EVERY)

    def before_sync(self, parameters: Sequence[Tensor]) -> None:
        """Arranges to see each gradient in the next backward call, just before DDP takes it."""
        self._unhook()
        self._own_norms = {}
        if self.rests:
            return
        trained = (parameter for parameter in parameters if parameter.requires_grad)
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._note) for parameter in trained]

    def after_sync(self) -> None:
        self._unhook()
        own, self._own_norms = self._own_norms, {}
        if own:
            mean_power = _power([_row_norms(internals.gradient_of(parameter)) for parameter in own])
            # A step's passes may be synced one by one. Then each adds its own spread.
            spread = (
                _power(list(own.values())) - mean_power + (0 if self._powers is None else self._powers[1])
            )
            self._powers = torch.stack([mean_power, spread])

    def add_loss(self, loss: Tensor | float) -> None:
        self._loss_sum = self._loss_sum + (loss.detach().float() if isinstance(loss, Tensor) else loss)
        self._losses += 1

    def end_step(self, batch: int, unevenness: float = 1) -> None:
        self._steps.append((self._powers, batch, unevenness))
        self._powers = None

    def read(self, world: World, noise: Noise) -> tuple[Noise, float | None, bool]:
        """Adds the steps since the last reading. It is collective.

        Returns their mean loss too, and whether it and the latest gradient were finite on every rank.
        """
        steps, self._steps = self._steps, []
        own_loss = self._loss_sum / self._losses if self._losses else math.nan
        has_losses, self._loss_sum, self._losses = bool(self._losses), 0.0, 0
        unknown = torch.full((2,), torch.nan, dtype=torch.float64, device=world.device)
        rows = [unknown if powers is None else powers.to(world.device) for powers, _, _ in steps]
        loss = torch.as_tensor(own_loss).to(unknown)
        known = [*(rows[-1] if steps and steps[-1][0] is not None else ()), *([loss] if has_losses else [])]
        figures = torch.stack([*rows, torch.stack([loss, sum(known, torch.zeros_like(loss))])])
        dist.all_reduce(figures.div_(world.size))
        *readings, (mean_loss, known_sum) = figures.tolist()
        for (mean_power, spread), (_, batch, unevenness) in zip(readings, steps, strict=True):
            noise = noise.with_reading(mean_power, spread, world.size, batch, unevenness)
        return noise, mean_loss if math.isfinite(mean_loss) else None, math.isfinite(known_sum)

    def _note(self, parameter: Tensor) -> None:
        if (gradient := internals.gradient_of(parameter)) is not None and not gradient.is_sparse:
            self._own_norms[parameter] = _row_norms(gradient)

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _row_norms(gradient: Tensor | None) -> Tensor:
    """One sum over millions of values would round away the small difference that is looked for."""
    assert gradient is not None
    wide = torch.promote_types(gradient.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(
        gradient.detach(), dim=tuple(range(1, gradient.dim())) or None, dtype=wide
    )
    return norms.flatten()


def _power(norms: list[Tensor]) -> Tensor:
    return torch.cat(norms).double().square().sum()
