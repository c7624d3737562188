"""Where the script's training loop stands. Only script.py changes it, and the listeners read it."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rigd.runtime.sync import internals, torchutil
from rigd.runtime.sync.torchutil import World

# One step is too few to count passes by. A loop that steps when `i % n == 0` has only one pass in its first,
# and a resumed run may begin with a short step.
COUNTED_STEPS = 2
# An optimizer that has sat out more steps than this is no longer waited for to end a cycle.
LONGEST_CYCLE_STEPS = 32


@dataclass
class ModelState:
    number: int  # the same on every rank
    parameters: list[Tensor]  # those whose gradients DDP averages
    size_bytes: int
    # In the current step:
    passes: int = 0
    asked_syncs: int = 0  # the syncs that it would have made without --fix-sync
    syncs: int = 0
    # In its latest pass:
    in_pass: bool = False
    wanted_sync: bool = True  # The script ran it outside no_sync,
    asked_sync: bool = False  # --accum did not skip the sync,
    will_sync: bool = False  # and --fix-sync did not defer it.


class Training:
    def __init__(self) -> None:
        # Both keep their order, which has to be the same on every rank.
        self.models: weakref.WeakKeyDictionary[Any, ModelState] = weakref.WeakKeyDictionary()
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self.steps = 0  # the script's own steps before the current one
        self.backwards = 0  # backward calls in the current step
        self.in_backward = False
        self._loss_backwards = 0  # backward calls without grad_tensors, which are the passes without DDP
        self._numbers = itertools.count()

    @property
    def passes(self) -> int:
        """Counts the micro-batches in the step so far. Two models that see the same one count it once."""
        if not self.models:
            return self._loss_backwards
        return max(min(self.backwards, 1), *(state.passes for state in self.models.values()))

    @property
    def syncs(self) -> int:
        return max((state.syncs for state in self.models.values()), default=0)

    @property
    def is_under_join(self) -> bool:
        """Returns True if some ranks may have left the loop, so that no collective is safe."""
        return any(map(internals.is_under_join, self.models))

    def parameters(self) -> list[Tensor]:
        """Returns the parameters of the optimizers, and then any others that DDP syncs."""
        return list(dict.fromkeys((*self.stepped_parameters(), *self.synced_parameters())))

    def stepped_parameters(self) -> list[Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    def synced_parameters(self) -> list[Tensor]:
        return [parameter for state in self.models.values() for parameter in state.parameters]

    def world(self) -> World:
        parameters = self.synced_parameters() or self.parameters()
        return World(parameters[0].device if parameters else torch.device("cpu"))

    def add_model(self, model: Any) -> None:
        named, ignored = model.module.named_parameters(), internals.ignored_names(model)
        synced = [each for name, each in named if each.requires_grad and name not in ignored]
        self.models[model] = ModelState(next(self._numbers), synced, torchutil.size_bytes(synced))

    def begin_step(self) -> None:
        self.steps, self.backwards, self._loss_backwards = self.steps + 1, 0, 0
        for state in self.models.values():
            state.passes = state.syncs = state.asked_syncs = 0

    def begin_forward(self, model: Any, wanted: bool, asked: bool, syncs: bool) -> None:
        """DDP syncs a pass if any of its forward calls has asked for that."""
        state = self.models[model]
        state.wanted_sync = wanted
        state.asked_sync = asked or (state.in_pass and state.asked_sync)
        state.will_sync = syncs or (state.in_pass and state.will_sync)
        state.in_pass = True

    def begin_backward(self) -> None:
        self.in_backward = True

    def end_backward(self, began_at_loss: bool) -> list[Any]:
        """Returns the models whose pass the call has ended."""
        self.in_backward = False
        self.backwards += 1
        self._loss_backwards += began_at_loss
        ended = {model: state for model, state in self.models.items() if state.in_pass}
        for state in ended.values():
            state.in_pass = False
            state.passes += 1
            state.asked_syncs += state.asked_sync
            state.syncs += state.will_sync
        return list(ended)


class Cycle:
    """Finds where a loop with several optimizers repeats itself: once each of them has stepped.

    An optimizer is known by the first DDP or sharded parameter that it holds, which stays the same
    if the script makes the optimizer anew. Other optimizers count only until such a one has stepped.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._keys: weakref.WeakKeyDictionary[Optimizer, tuple[int, int] | None] = weakref.WeakKeyDictionary()
        self._known: set[tuple[int, int]] = set()
        self._awaited: set[tuple[int, int]] = set()
        self._stepped: set[tuple[int, int]] = set()  # in this cycle
        self._counted: set[tuple[int, int]] = set()  # in this step, since one may be reported twice
        self._steps = 0
        self._is_new = False

    def count(self, optimizer: Optimizer, ends_step: bool) -> bool:
        """Returns True if this call of an optimizer ends a cycle."""
        if optimizer not in self._keys:
            self._keys[optimizer] = self._find_key(optimizer)
        if (key := self._keys[optimizer]) is None:
            return ends_step and not self._known
        if ends_step:
            self._counted.clear()
        if key in self._counted:
            return False
        self._counted.add(key)
        if key not in self._known:
            self._is_new = True
            self._known.add(key)
            self._awaited.add(key)
        self._stepped.add(key)
        self._steps += ends_step
        if self._steps > LONGEST_CYCLE_STEPS:
            self._awaited &= self._stepped
        return self._steps > 0 and self._awaited <= self._stepped

    def begin_next(self) -> bool:
        """Returns True if an optimizer was new in the cycle that has ended."""
        was_new, self._is_new, self._stepped, self._steps = self._is_new, False, set(), 0
        return was_new

    def _find_key(self, optimizer: Optimizer) -> tuple[int, int] | None:
        held = set(parameters_of(optimizer))
        keys = (
            (state.number, place)
            for state in self._training.models.values()
            for place, parameter in enumerate(state.parameters)
            if parameter in held
        )
        sharded = ((-1, id(each)) for each in parameters_of(optimizer) if type(each).__name__ == "DTensor")
        return next(keys, None) or next(sharded, None)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
