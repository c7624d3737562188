"""Connects a script that uses fully_shard to the adapter for FSDP2, for --fast and --compress."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rigd.runtime import job
from rigd.runtime.sync import fsdpinternals, internals, torchutil
from rigd.runtime.sync.blocks import Block, Model
from rigd.runtime.sync.fsdp import FsdpAdapter
from rigd.runtime.sync.keeper import Keeper
from rigd.runtime.sync.tuner import Tuner
from rigd.runtime.unedited import process
from rigd.runtime.unedited.accumulate.owed import Meeting
from rigd.runtime.unedited.events import Backward, Listener, Use
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training


class FsdpPatches:
    """Finds the sharded models from the import of FSDP on, and hands their collectives to the adapter."""

    def __init__(self, is_needed: bool) -> None:
        self.adapter: FsdpAdapter | None = None
        self.models: weakref.WeakKeyDictionary[Model, None] = weakref.WeakKeyDictionary()
        self._is_needed = is_needed

    def attach(self) -> None:
        if self._is_needed and not fsdpinternals.find_missing():
            patch(fsdpinternals.state_class(), fsdpinternals.ROOT_PRE_FORWARD, self._pre_forward)
            patch(fsdpinternals.group_module(), fsdpinternals.ALL_GATHER, self._all_gather)
            patch(fsdpinternals.group_module(), fsdpinternals.COPY_OUT, _copy_out)
            patch(fsdpinternals.group_module(), fsdpinternals.REDUCE, self._reduce)

    def _pre_forward(self, pre_forward: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
        is_outermost = not fsdpinternals.is_in_forward(fsdpinternals.context_of(state))
        result = pre_forward(state, *args, **kwargs)
        if is_outermost and not internals.is_in_backward():  # Checkpointing runs forward passes in there.
            model = Model.of(fsdpinternals.context_of(state))
            self.models[model] = None
            model.has_gradients_enabled, model.is_checked = torch.is_grad_enabled(), False
            model.has_trained |= model.has_gradients_enabled
            if self.adapter:
                self.adapter.begin_forward(model)
        return result

    def _all_gather(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.adapter and not kwargs:
            return self.adapter.all_gather(original, *args)
        return original(*args, **kwargs)

    def _reduce(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.adapter and not kwargs:
            return self.adapter.reduce(original, *args)
        return original(*args, **kwargs)


def _copy_out(
    original: Callable[..., None], result: Any, slots: list[Any], *args: Any, **kwargs: Any
) -> None:
    block = Block.of(slots)
    if arrived := block.end_gather() if block else slots:
        original(result, arrived, *args, **kwargs)


class ShardedLoop(Listener):
    """It is also a ledger of the gradient guard's, which has it make up for the reductions that it defers."""

    def __init__(
        self, rank: Rank, training: Training, patches: FsdpPatches, tuner: Tuner[FsdpAdapter], keeper: Keeper
    ) -> None:
        self._rank = rank
        self._training = training
        self._patches = patches
        self._tuner = tuner
        self._keeper = keeper
        self._meeting = Meeting(rank, training, "sharded")
        self._has_read = False  # True if the script has read a gradient since its last backward call
        self._is_alone = False  # True once this rank has waited for the others in vain
        self._may_owe = False
        patches.adapter = tuner.adapter

    def before_backward(self, backward: Backward) -> None:
        if not torchutil.is_capturing():
            self._tuner.add_models(dict.fromkeys(self._patches.models, ()))
        self._tuner.adapter.begin_backward(self._patches.models)
        self._keeper.reads_between_passes |= bool(self._has_read and self._training.backwards)
        self._has_read = False
        self._meeting.note_pass()
        self._may_owe = True

    def end_cycle(self, is_new: bool) -> None:
        for block in self._keeper.blocks():
            block.end_cycle()

    def settle(self, parameters: list[Tensor], use: Use) -> None:
        self._has_read |= use != "step" and bool(parameters)
        self._may_owe = self._may_owe and any(block.sums.owed for block in self._keeper.blocks())
        if not (self._may_owe and self._keeper.owes(set(parameters))) or (self._is_alone and use == "read"):
            self._may_owe |= self._training.in_backward
            return
        if self._meeting.wait_for_others(use):
            self._keeper.make_up()
            return
        self._is_alone = self._keeper.reads_between_passes = True
        why = process.with_location(f"rank {self._rank.number} alone has now read .grad between passes")
        job.say_once(
            self._rank.brief,
            "local-read",
            f"--fast now reduces the gradients in every pass, since {why}.",
            "That gradient lacked this step's passes so far, so a value that it logged there is too small.",
        )

    def before_zero_grad(self, parameters: list[Tensor]) -> None:
        if self._may_owe:
            self._keeper.discard(set(parameters))
