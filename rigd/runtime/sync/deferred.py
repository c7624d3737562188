"""Adds up the gradients of one FSDP2 block over a step's passes, so that they are reduced only once.

A pass that is deferred gives FSDP zeros as its result. The last pass adds the sums to its own gradients
before they are reduced. The sums have at least the precision of the script's own shards.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from rigd.runtime.sync import fsdpinternals


class GradientSums:
    def __init__(self, slots: Sequence[Any], ranks: int) -> None:
        self._slots = [slot for slot in slots if slot.sharded_param.requires_grad]
        self._ranks = ranks
        self._sums: dict[Any, Tensor] = {}  # a row for each rank
        self._is_kept = False
        # The parameters that are owed a reduction. The value is False once the script has zeroed the
        # gradient. It may do that on one rank alone, and the keys have to stay the same on all ranks.
        self._owed: dict[Any, bool] = {}

    @property
    def size_bytes(self) -> int:
        return sum(self._ranks * _values(slot) * _sum_type(slot).itemsize for slot in self._slots)

    @property
    def kept_bytes(self) -> int:
        return self.size_bytes if self._sums else 0

    @property
    def owed(self) -> list[Any]:
        return [slot for slot in self._slots if slot in self._owed] if self._owed else []

    def keep(self) -> None:
        self._is_kept = True
        self._sums = self._sums or {
            slot: fsdpinternals.shard_of(slot).new_empty(self._ranks, _values(slot), dtype=_sum_type(slot))
            for slot in self._slots
        }

    def give_back(self) -> None:
        """Frees the memory as soon as nothing is owed."""
        self._is_kept = False
        if not self._owed:
            self._sums = {}

    def can_defer(self, slots: Sequence[Any]) -> bool:
        return self._is_kept and all(
            slot in self._sums and not fsdpinternals.has_gradient_hooks(slot) for slot in slots
        )

    def defer(self, slots: Sequence[Any], gradients: Tensor) -> None:
        for slot, part in self._split(slots, gradients):
            if self._owed.get(slot):
                self._sums[slot].add_(part)
            else:
                self._sums[slot].copy_(part)
            self._owed[slot] = True

    def add_to(self, slots: Sequence[Any], gradients: Tensor) -> None:
        """Adds what is owed to gradients that are about to be reduced."""
        for slot, part in self._split(slots, gradients) if self._owed else ():
            if self._owed.pop(slot, False):
                part.add_(self._sums[slot])
                if part.is_cuda and not self._is_kept:  # It is about to be freed, and this is FSDP's stream.
                    self._sums[slot].record_stream(torch.cuda.current_stream())
        if not self._is_kept:
            self.give_back()

    def discard(self, parameters: Collection[Tensor]) -> None:
        for slot in self._owed:
            self._owed[slot] &= slot.sharded_param not in parameters

    def _split(self, slots: Sequence[Any], gradients: Tensor) -> list[tuple[Any, Tensor]]:
        parts = gradients.view(self._ranks, -1).split([_values(slot) for slot in slots], dim=1)
        return list(zip(slots, parts, strict=True))


def _values(slot: Any) -> int:
    return math.prod(fsdpinternals.shard_shape(slot))


def _sum_type(slot: Any) -> torch.dtype:
    reduced = slot.reduce_dtype or fsdpinternals.gathered_type(slot)
    return torch.promote_types(slot.sharded_param.dtype, reduced)
