"""Decides which blocks of the sharded models stay in spare memory, the same on all ranks."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rigd.base import text
from rigd.costmodel import keeping
from rigd.runtime.sync import internals
from rigd.runtime.sync.blocks import Block, Model
from rigd.runtime.sync.gathered import Weights
from rigd.runtime.sync.memory import MemoryWatch
from rigd.runtime.sync.torchutil import World

Say = Callable[[str], None]


class Keeper:
    """A model that the script has dropped is collected at another time on each rank, so no vote counts it."""

    def __init__(self, world: World, limit_bytes: int | None) -> None:
        self.reads_between_passes = False  # on this rank; the others learn of it in the next vote
        self.chosen_bytes = 0  # It stays when the script drops its model, for the job's last report.
        self._may_defer = True
        self._world = world
        self._memory = MemoryWatch(world.device, limit_bytes)
        self._models: weakref.WeakKeyDictionary[Model, None] = weakref.WeakKeyDictionary()
        self._is_allowed: bool | None = None

    @property
    def is_allowed(self) -> bool:
        return bool(self._is_allowed)

    @property
    def kept_bytes(self) -> int:
        return sum(part.kept_bytes for model in self._models for part in model.parts())

    def blocks(self) -> list[Block]:
        return [block for model in self._models for block in model.blocks]

    def add(self, model: Model) -> None:
        self._models[model] = None
        if self._is_allowed is None:  # After a retry, the limit can differ between the rigs of a job.
            self._is_allowed = all(self._world.gather([self._memory.limit_bytes > 0])[0])

    def keep(self, say: Say) -> None:
        """Takes as many blocks as fit beside the script's peak so far."""
        own_room_bytes = self._memory.spare_bytes(self.kept_bytes, keeping.TAKING_MARGIN)
        rooms_bytes, reads = self._world.gather([own_room_bytes, self.reads_between_passes])
        self._may_defer = not any(reads)
        owners = {
            each.part: (model, each)
            for model in self._models
            for block in model.blocks
            for each in block.candidates()
        }
        useful = [
            each
            for _, each in owners.values()
            if each.saved_bytes > 0 and (self._may_defer or isinstance(each.part, Weights))
        ]
        chosen = keeping.choose(useful, min(rooms_bytes))
        for each in chosen:
            each.part.keep()
            owners[each.part][0].kept.append(each)
        self.chosen_bytes = self.kept_bytes
        self._memory.note_taken(self.chosen_bytes)
        if not self._may_defer:
            say("Gradients are reduced in every pass, since the script reads .grad between its passes.")
        if useful:
            kept, wanted = (text.size(sum(each.size_bytes for each in some)) for some in (chosen, useful))
            limit = "" if len(chosen) == len(useful) else f" There is no room for all {wanted}."
            say(f"Kept gathered: {kept} of weights and gradients.{limit}")

    def give_all_back(self) -> None:
        self.chosen_bytes = 0
        for model in self._models:
            while model.kept:
                model.kept.pop().part.give_back()

    def check(self, model: Model, say: Say) -> None:
        """Votes on the memory and on which weights are stale. All ranks call it once in a forward pass."""
        model.is_checked = True
        if not model.kept:
            return
        kept_bytes = self.kept_bytes
        excess_bytes = kept_bytes - self._memory.spare_bytes(kept_bytes, keeping.GIVING_MARGIN)
        weights = [each.part for each in model.kept if isinstance(each.part, Weights)]
        own = torch.tensor(
            [excess_bytes, self.reads_between_passes], dtype=torch.float64, device=self._world.device
        )
        votes = torch.cat([own, *(each.has_changed().reshape(1) for each in weights)])
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        excess_bytes, reads, *changes = votes.tolist()
        self._may_defer &= not reads
        for part, has_changed in zip(weights, changes, strict=True):
            if has_changed:
                part.outdate()
        if excess_bytes > 0:
            while model.kept and excess_bytes > 0:
                last = model.kept.pop()
                last.part.give_back()
                excess_bytes -= last.size_bytes
                self.chosen_bytes -= last.size_bytes
            left = text.size(self.chosen_bytes)
            say(f"Kept gathered: {left} from here on, since the script's own memory has grown.")

    def defers(self, block: Block, slots: Sequence[Any]) -> bool:
        """Returns True if the block's earlier cycles suggest that another reduction follows this one."""
        is_last = block.counts["reductions"] + 1 >= block.usual("reductions")
        return self._may_defer and not is_last and block.sums.can_defer(slots)

    def owes(self, parameters: Collection[Tensor]) -> bool:
        return any(slot.sharded_param in parameters for block in self.blocks() for slot in block.sums.owed)

    def make_up(self) -> None:
        """Reduces all that is deferred, for a script that uses its gradients sooner than foreseen."""
        for block in self.blocks():
            if owed := block.sums.owed:
                assert block.reduce_zeros
                discarded = [
                    each.sharded_param for each in owed if internals.gradient_of(each.sharded_param) is None
                ]
                block.reduce_zeros(owed)
                for parameter in discarded:
                    parameter.grad = None

    def discard(self, parameters: Collection[Tensor]) -> None:
        for block in self.blocks():
            block.sums.discard(parameters)
