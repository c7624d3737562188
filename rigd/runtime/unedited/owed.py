"""Makes up for a sync that rigd dropped, when the script comes to use its gradients sooner than foreseen.

That happens in an epoch's short last step, and to a model that takes no part in a step's last pass.
"""

import time
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from rigd.runtime.sync import internals, torchutil
from rigd.runtime.unedited import failures
from rigd.runtime.unedited.state import RankState

# How long a rank waits for the others to want the same sync. All of them step and clip, but a script may
# read .grad on one rank alone, and an all-reduce from that rank would hang or be paired with another.
PATIENCE_S, PATIENCE_TOGETHER_S = 10, 1800
PATIENCE_PASSES = 20


class OwedSyncs:
    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._owed: weakref.WeakKeyDictionary[Any, set[Tensor]] = weakref.WeakKeyDictionary()
        # A forward pass had asked DDP to sync these, and a sync of rigd's has used that up.
        self._forestalled: weakref.WeakSet[Any] = weakref.WeakSet()
        self._settled: Counter[int] = Counter()
        self._backward_at = time.monotonic()
        self._pass_s = 0.0

    def owe(self, model: Any) -> None:
        if model not in self._owed:
            self._owed[model] = set(self._rank.models[model].parameters)

    def after_backward(self, reached: set[Tensor]) -> set[Any]:
        """Returns the models that DDP has synced in this backward call."""
        now = time.monotonic()
        self._pass_s, self._backward_at = now - self._backward_at, now
        synced = set()
        for model, state in self._rank.models.items():
            if reached.isdisjoint(state.parameters):
                continue
            if state.will_sync:
                state.will_sync = False
                self._owed.pop(model, None)
                synced.add(model)
            elif model in self._forestalled:
                self.owe(model)
            self._forestalled.discard(model)
        return synced

    def settle(self, parameters: list[Tensor], together: bool) -> None:
        """Syncs the models of these parameters. `together` says that every rank is sure to come here."""
        for model in self._owing(parameters):
            # After a pass under the script's own no_sync, the script expects this rank's own gradients.
            if self._rank.models[model].wanted_sync:
                self._sync(model, together)

    def before_clearing(self, parameters: list[Tensor]) -> None:
        """Makes up a sync before the script zeroes the gradients of a model with unused parameters.

        DDP remembers which parameters were used since its last sync, and fails if one has no gradient.
        """
        for model in self._owing(parameters):
            if model.find_unused_parameters:
                self._sync(model, together=True)

    def _owing(self, parameters: list[Tensor]) -> list[Any]:
        if not self._owed:
            return []
        return [each for each in self._rank.models if not self._owed.get(each, set()).isdisjoint(parameters)]

    def _sync(self, model: Any, together: bool) -> None:
        """Runs an empty backward pass, so that DDP syncs in its own buckets and with its own hook."""
        rank, state = self._rank, self._rank.models[model]
        del self._owed[model]
        parameters = state.parameters
        absent = [parameter for parameter in parameters if parameter.grad is None]
        if len(absent) == len(parameters) and not model.find_unused_parameters:
            return
        patience_s = PATIENCE_TOGETHER_S if together else PATIENCE_S + PATIENCE_PASSES * self._pass_s
        if rank.in_backward or not self._meet(state.number, patience_s):
            flags = " and ".join(failures.changing_flags(rank.brief))
            why = "the script has now read .grad between the passes of a step, and not on every rank"
            rank.stop(why, f"Leave out {flags}.", what=f"{flags} would not be exact")
        if model.find_unused_parameters:
            trained = [each for each in parameters if each.requires_grad]  # Some may be frozen by now.
            parameters = [each for each in trained if each.grad is not None] or trained[:1]
            absent = []
        rank.own_passes = True
        try:
            with torch.enable_grad():
                outputs = [each.view_as(each) for each in parameters] if model.find_unused_parameters else []
                internals.prepare_sync(model, outputs)
                torch.autograd.backward(parameters, [_nothing_for(each) for each in parameters])
        finally:
            rank.own_passes = False
        for parameter in absent:
            parameter.grad = None
        if state.will_sync:
            state.will_sync = False
            self._forestalled.add(model)

    def _meet(self, number: int, patience_s: float) -> bool:
        """Returns True once every rank wants this sync."""
        self._settled[number] += 1
        return torchutil.meet(f"rigd-sync-{number}", self._settled[number] * self._rank.size, patience_s)


def _nothing_for(parameter: Tensor) -> Tensor:
    if parameter.grad is not None and parameter.grad.is_sparse:
        return torch.zeros_like(parameter.grad)
    return parameter.new_zeros(()).expand_as(parameter)
