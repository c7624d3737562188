"""Keeps the gathered weights of one FSDP2 block in memory, and knows when they are out of date.

FSDP still puts the sharded parameters back into their modules, so the script sees no difference. It only does
not free the gathered ones. A checksum of each rank's shards shows a change, whatever has made it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rigd.runtime.sync import fsdpinternals

# A frozen parameter of any other module may hold packed bits that only pose as floats, as under QLoRA.
_PLAIN_MODULES = ("torch.nn.", "transformers.pytorch_utils", "transformers.models.")
CHECKSUM_WORDS = 1021  # a prime, so that the rows of a weight do not line up with it


class Weights:
    """The parameters of a block that are sent together, since they are alike in type and use."""

    def __init__(self, group: Any, slots: Sequence[Any], ranks: int) -> None:
        self.slots = slots
        self.is_frozen, self.can_be_rounded, self.dtype = _classify(slots[0])
        self.shapes = tuple(map(fsdpinternals.shard_shape, slots))
        self.shard_bytes = self.dtype.itemsize * sum(fsdpinternals.shard_of(slot).numel() for slot in slots)
        self.size_bytes = ranks * self.shard_bytes
        self.kept_bytes = 0
        self._group = group
        # Whether the values in memory and those on their way are rounded. None means out of date.
        self._has_rounded: bool | None = None
        self._awaits_rounded: bool | None = None
        self._checksum: Tensor | None = None
        self._writes = 0

    def keep(self) -> None:
        self.kept_bytes = self.size_bytes
        self.outdate()
        fsdpinternals.hold_gathered(self.slots)

    def give_back(self) -> None:
        if self.kept_bytes:
            self.kept_bytes, self._checksum = 0, None
            fsdpinternals.release_gathered(self._group, self.slots)

    def is_rounded(self, rounds_weights: bool) -> bool:
        """Frozen weights that are kept are gathered only once, so they can as well be exact."""
        return rounds_weights and self.can_be_rounded and not (self.is_frozen and self.kept_bytes)

    def is_up_to_date(self, rounds_weights: bool) -> bool:
        return bool(self.kept_bytes) and self._has_rounded == self.is_rounded(rounds_weights)

    def outdate(self) -> None:
        self._has_rounded = self._awaits_rounded = None

    def begin_gather(self, rounds_weights: bool) -> None:
        self._has_rounded, self._awaits_rounded = None, self.is_rounded(rounds_weights)

    def end_gather(self) -> None:
        """FSDP drops a prefetch that it turns out not to need, so not every gather gets here."""
        self._has_rounded = self._awaits_rounded

    def has_changed(self) -> Tensor:
        """Compares this rank's weights with the last call's, without waiting for the card."""
        before, writes = self._checksum, self._writes
        self._checksum = torch.cat([each for slot in self.slots for each in _checksums(slot)])
        self._writes = sum(map(fsdpinternals.count_gathered_writes, self.slots))
        if before is None or before.shape != self._checksum.shape or writes != self._writes:
            return self._checksum.new_ones((), dtype=torch.bool)
        return (before != self._checksum).any()


def split(group: Any, ranks: int) -> list[Weights]:
    kinds: dict[object, list[Any]] = {}
    for slot in group.fsdp_params:
        kinds.setdefault(_classify(slot), []).append(slot)
    return [Weights(group, slots, ranks) for slots in kinds.values()]


def slots_of(parts: Sequence[Weights]) -> list[Any]:
    return [slot for part in parts for slot in part.slots]


def gather_each(
    parts: Sequence[Weights], out: Tensor, own: Tensor, send: Callable[[Weights, Tensor, Tensor], None]
) -> None:
    """Fills `out` with every rank's `own`, in which the parts follow each other. `send` gathers one part."""
    if len(parts) == 1:
        return send(parts[0], out, own)
    sizes = [part.shard_bytes for part in parts]
    columns = out.view(torch.uint8).view(-1, own.nbytes).split(sizes, dim=1)
    for part, rows, shard in zip(parts, columns, own.view(torch.uint8).split(sizes), strict=True):
        if part.shard_bytes:
            whole = rows.new_empty(rows.shape)
            send(part, whole.view(-1).view(part.dtype), shard.clone().view(part.dtype))  # Both are aligned.
            rows.copy_(whole)
    return None


def _classify(slot: Any) -> tuple[bool, bool, torch.dtype]:
    """Returns whether the parameter is frozen, whether it can be rounded, and the type that it is sent in."""
    parameter, dtype = slot.sharded_param, fsdpinternals.gathered_type(slot)
    is_plain = type(fsdpinternals.module_of(slot)).forward.__module__.startswith(_PLAIN_MODULES)
    is_number = parameter.requires_grad or (is_plain and parameter.shape[1:] != (1,))
    return not parameter.requires_grad, is_number and dtype.is_floating_point and dtype.itemsize > 1, dtype


def _checksums(slot: Any) -> list[Tensor]:
    """Lays the shard out as a table of 64-bit words. Returns its columns' sums, and the bytes around it."""
    data = fsdpinternals.shard_of(slot).view(torch.uint8)
    start, row_bytes = -data.storage_offset() % 8, 8 * CHECKSUM_WORDS
    if len(data) < start + row_bytes:
        return [data]
    head, table, tail = data.tensor_split([start, len(data) - (len(data) - start) % row_bytes])
    return [head, table.view(torch.int64).view(-1, CHECKSUM_WORDS).sum(0).view(torch.uint8), tail]
