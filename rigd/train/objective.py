"""Runs a micro-batch on the device, through the user's loss function and back, with or without a sync."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rigd.errors import BadInput
from rigd.runtime.sync import torchutil
from rigd.runtime.sync.torchutil import World

LossFunction = Callable[[Any], Tensor | tuple[Tensor, float | Tensor]]

# This stands for a batch on a rank that has none left in a short last step, and still has to join the sync.
NOTHING = object()


def count_samples(batch: Any) -> int | None:
    """Returns the leading dimension of the first tensor, or the length of a list of other things."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.dim() else None
    if not isinstance(batch, Mapping | tuple | list):
        return None
    parts = batch.values() if isinstance(batch, Mapping) else batch
    found = next(filter(None, map(count_samples, parts)), None)
    return len(batch) if found is None and isinstance(batch, list) else found


def to_device(batch: Any, device: torch.device, always_copy: bool = False) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=device.type == "cuda", copy=always_copy)
    if callable(getattr(batch, "to", None)):
        return (copy.copy(batch) if always_copy else batch).to(device)
    if isinstance(batch, Mapping):
        return {key: to_device(value, device, always_copy) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [to_device(part, device, always_copy) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


class _Loss(nn.Module):
    """DDP wraps this and not the model, so the user's code goes on calling its own model as before."""

    def __init__(self, model: nn.Module, loss_fn: LossFunction, touched: list[nn.Parameter]) -> None:
        super().__init__()
        self.model = model
        self.items: float | Tensor = 0.0  # how many the last batch had
        self._loss_fn = [loss_fn]  # Outside a list, a loss that is a module would become a part of this one.
        # A loss of zero depends on these parameters, since DDP syncs only once it has a gradient for each.
        self.touched = touched

    def forward(self, batch: Any) -> Tensor:
        if batch is NOTHING:
            return self._zero()
        result = self._loss_fn[0](batch)
        loss, items = (
            result if isinstance(result, tuple) and len(result) == 2 else (result, count_samples(batch) or 1)
        )
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise BadInput(
                "the loss function returned no single loss.",
                "Return the mean loss as a tensor, or (loss, items).",
            )
        if isinstance(items, Tensor):  # Reading it now would make the host wait for the forward pass.
            self.items = (
                items.detach()
                .reshape(())
                .to(loss.device, torch.float64, non_blocking=loss.is_cuda, copy=True)
            )
            return loss.reshape(())
        self.items = float(items)
        return loss.reshape(()) if self.items else self._zero()  # The mean over no items is NaN.

    def _zero(self) -> Tensor:
        self.items = 0.0
        return torch.stack([parameter.reshape(-1)[:0].sum().float() for parameter in self.touched]).sum()


def _masked(empty: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or not gradient.is_sparse:
        return None if gradient is None else gradient.masked_fill(empty, 0)
    rows = gradient.coalesce()
    values = rows.values().masked_fill(empty, 0)
    return torch.sparse_coo_tensor(rows.indices(), values, rows.shape, check_invariants=False)


@dataclass(frozen=True)
class Pass:
    loss: Tensor
    items: float | Tensor
    backward_start: torchutil.Mark


class Objective:
    def __init__(
        self, model: nn.Module, loss_fn: LossFunction, world: World, scaler: Any, find_unused_parameters: bool
    ) -> None:
        self.model = model.to(world.device)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise BadInput("the model has nothing to train.", "Some parameter has to have requires_grad set.")
        if isinstance(model, DistributedDataParallel):
            raise BadInput("the model is wrapped in DDP already.", "Pass the model itself; Loop wraps it.")
        self._world = world
        self._scaler = scaler
        self._some_unused = find_unused_parameters
        self._loss = _Loss(model, loss_fn, self.parameters)
        self.ddp: DistributedDataParallel | None = None
        if world.size > 1:
            self.ddp = DistributedDataParallel(self._loss, find_unused_parameters=find_unused_parameters)

    def run(self, batch: Any, sync: bool, items_per_step: float | None = None) -> Pass:
        """Adds the batch's gradients, weighted by its share of `items_per_step`."""
        # The forward pass belongs inside no_sync too: that is where DDP decides whether to sync.
        with self.ddp.no_sync() if self.ddp and not sync else nullcontext():
            loss = (self.ddp or self._loss)(to_device(batch, self._world.device))
            backward_start, items = self._world.mark(), self._loss.items
            kept_loss = loss.detach().clone()  # A CUDA graph's next replay would overwrite it.
            weighted = loss * (items / items_per_step) if items_per_step else loss
            new = [] if sync else [parameter for parameter in self.parameters if parameter.grad is None]
            with self._nothing_from_no_items(items):
                (self._scaler.scale(weighted) if self._scaler else weighted).backward()
            torchutil.keep_gradients(new)
        if sync and self._some_unused:
            # An unused parameter has to stay without a gradient, or weight decay would reach it.
            self._loss.touched = [p for p in self.parameters if p.grad is not None][:1] or self.parameters
        return Pass(kept_loss, items, backward_start)

    @contextmanager
    def _nothing_from_no_items(self, items: float | Tensor) -> Iterator[None]:
        """Zeroes, on the device, the gradients of a mean over no items. Even a weight of 0 leaves NaN."""
        with ExitStack() as hooks:
            if isinstance(items, Tensor):
                mask = functools.partial(_masked, items == 0)
                for parameter in self.parameters:
                    if parameter.requires_grad:  # The script may have frozen it since.
                        hooks.enter_context(parameter.register_hook(mask))
            yield

    def scale_gradients(self, factor: float) -> None:
        if factor != 1:
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
