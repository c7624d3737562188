"""Drops the redundant all-reduces of a script that accumulates without no_sync.

The mean over ranks of a sum is the sum of the means, so each model needs a sync only in its last pass before
its optimizer steps. Its earlier steps say which pass that is. A wrong guess costs time and changes nothing,
since a sync that is still owed is made up for before any gradient is used.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rigd.runtime import job
from rigd.runtime.sync import internals
from rigd.runtime.unedited import process
from rigd.runtime.unedited.accumulate.guard import GradientGuard
from rigd.runtime.unedited.events import Backward, Forward, Listener, Use
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training, parameters_of

STEPS_REMEMBERED = 3


@dataclass
class _Habit:
    """What one model does between two steps of its optimizer."""

    parameters: set[Tensor]
    passes: int = 0  # those that have asked for a sync since the last step
    earlier_passes: deque[int] = field(default_factory=lambda: deque(maxlen=STEPS_REMEMBERED))
    is_safe: bool | None = None  # None until a step of several passes has run unchanged
    has_asked: bool = False  # True if the current pass has asked for a sync
    has_deferred: bool = False
    was_used: bool = False  # True if the script has used its gradients since its last pass
    was_used_between_passes: bool = False


class SyncFixer(Listener):
    def __init__(
        self, rank: Rank, training: Training, guard: GradientGuard, is_allowed: Callable[[], bool]
    ) -> None:
        """Under --fast, `is_allowed` is the tuner's decision. Gradients are watched only once needed."""
        self._rank = rank
        self._training = training
        self._guard = guard
        self._is_allowed = is_allowed
        self._habits: weakref.WeakKeyDictionary[Any, _Habit] = weakref.WeakKeyDictionary()
        self._is_exact = self._is_watching = rank.brief["fix_sync"]
        self._saw_redundant_syncs = self._has_dropped = self._has_read_locally = self._is_off = False
        self._said: set[str] = set()
        if self._is_watching:
            guard.watch()

    @property
    def can_drop(self) -> bool:
        return not self._is_off and any(habit.is_safe for habit in self._habits.values())

    def begin_step(self) -> None:
        if self._saw_redundant_syncs and not self._is_watching:
            self._is_watching = True
            self._guard.watch()

    def defers_sync(self, forward: Forward) -> bool:
        model = forward.model
        if not self._is_watching:
            self._saw_redundant_syncs |= self._training.models[model].asked_syncs > 0
            return False
        if model not in self._habits:
            self._habits[model] = _Habit(set(self._training.models[model].parameters))
        habit = self._habits[model]
        # join() may begin at any time, and needs each rank to sync in every pass.
        may_defer = (
            habit.is_safe and self._is_allowed() and not (self._is_off or internals.is_under_join(model))
        )
        habit.has_asked = True
        habit.has_deferred = bool(may_defer and habit.passes + 1 < max(habit.earlier_passes))
        if habit.has_deferred and not self._has_dropped:
            self._has_dropped, passes = True, max(habit.earlier_passes)
            self._say(f"--fix-sync: of the script's {passes} passes in a step, only the last syncs now.")
        return habit.has_deferred

    def after_forward(self, model: Any, syncs: bool) -> None:
        """DDP broadcasts its buffers only after a pass that syncs, but a model may compute with them."""
        habit = self._habits.get(model)
        if habit and habit.has_asked and habit.has_deferred and self._training.models[model].wanted_sync:
            internals.set_buffer_sync(model, True)

    def after_backward(self, backward: Backward) -> None:
        for model, habit in self._habits.items():
            if backward.reached.isdisjoint(habit.parameters):
                continue
            if habit.has_deferred and model not in backward.synced:
                self._guard.owed.owe(model, self._on_local_read)
            if habit.has_asked:
                habit.was_used_between_passes |= habit.was_used and habit.passes > 0
                habit.passes += 1
            habit.has_asked = habit.was_used = False

    def before_gradient_use(self, parameters: list[Tensor], use: Use) -> None:
        for habit in self._habits.values():
            if habit.is_safe is None and not habit.parameters.isdisjoint(parameters):
                habit.was_used = True

    def after_optimizer(self, optimizer: Optimizer, is_skipped: bool) -> None:
        stepped = [] if is_skipped else parameters_of(optimizer)
        for model, habit in self._habits.items():
            if habit.parameters.isdisjoint(stepped):
                continue
            habit.has_asked = False  # That was a forward call with no backward call, as in an evaluation.
            if not habit.passes:
                continue
            habit.earlier_passes.append(habit.passes)
            if habit.is_safe is None and habit.passes > 1:
                self._judge(model, habit)
            elif (
                habit.is_safe is None and len(habit.earlier_passes) == 2 and self._is_exact and not self._said
            ):
                self._say("--fix-sync has nothing to drop: the script syncs each model once in a step.")
            habit.passes, habit.has_deferred = 0, False

    def end_cycle(self, is_new: bool) -> None:
        """Under --fast, a read on one rank turns the dropping off on all."""
        if self.can_drop and self._is_allowed() and not (self._is_exact or self._training.is_under_join):
            self._is_off = any(self._training.world().gather([self._has_read_locally])[0])

    def turn_off(self) -> None:
        self._is_off = True
        for model, habit in self._habits.items():
            if habit.has_deferred:
                self._guard.owed.owe(model, self._on_local_read)

    def _judge(self, model: Any, habit: _Habit) -> None:
        """Decides whether syncs can safely be dropped. All ranks come here together, and decide alike."""
        is_unsafe = bool(habit.was_used_between_passes or internals.has_own_hook(model) or model.static_graph)
        is_under_join = internals.is_under_join(model)  # Then some ranks may have left already.
        habit.is_safe = not (is_under_join or any(self._training.world().gather([is_unsafe])[0]))
        if not habit.is_safe:
            why = "reads .grad between passes, or uses a communication hook, static_graph or join()"
            self._say(f"--fix-sync is not safe for this script, which {why}. It runs as it is.")

    def _on_local_read(self) -> None:
        if self._has_read_locally:
            return
        self._has_read_locally = True
        why = process.with_location(
            f"rank {self._rank.number} alone has now read .grad between the passes of a step"
        )
        if self._is_exact:
            self._rank.stop(why, "Leave out --fix-sync.", what="--fix-sync would not be exact")
        job.say_once(
            self._rank.brief,
            "local-read",
            f"--fast no longer drops syncs, since {why}.",
            "It saw that rank's local gradient, so a value that it logged there is not the average.",
        )

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._rank.say(line)
