"""Drops the redundant all-reduces of a script that accumulates without no_sync.

The mean over ranks of a sum is the sum of the means, so each model needs a sync only in its last pass before
its optimizer steps. Its earlier steps say which pass that is. A wrong guess costs time and changes nothing,
since a sync that is still owed is made up for before any gradient is used.
"""

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rigd.runtime.sync import internals
from rigd.runtime.unedited.owed import OwedSyncs
from rigd.runtime.unedited.state import RankState, parameters_of

STEPS_REMEMBERED = 3


@dataclass
class _Habit:
    """What one model does between two steps of its optimizer."""

    parameters: set[Tensor]
    passes: int = 0  # the passes that have asked for a sync since the last step
    earlier: deque[int] = field(default_factory=lambda: deque(maxlen=STEPS_REMEMBERED))
    safe: bool | None = None  # It is None until a step of several passes has run as it is.
    asked: bool = False  # The current pass has asked for a sync.
    dropped: bool = False
    used: bool = False  # The script has used its gradients since its last pass.
    used_between_passes: bool = False


class SyncFixer:
    def __init__(self, rank: RankState, owed: OwedSyncs) -> None:
        self._rank = rank
        self._owed = owed
        self._habits: weakref.WeakKeyDictionary[Any, _Habit] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()

    def should_sync(self, model: Any) -> bool:
        if model not in self._habits:
            self._habits[model] = _Habit(set(self._rank.models[model].parameters))
        habit = self._habits[model]
        habit.asked = True
        # join() may begin at any time, and needs each rank to sync in every pass.
        may_drop = habit.safe and not internals.is_under_join(model)
        habit.dropped = bool(may_drop and habit.passes + 1 < max(habit.earlier))
        return not habit.dropped

    def keep_buffers_synced(self, model: Any) -> None:
        """Has DDP broadcast the buffers although this pass's sync was dropped.

        DDP does that only after a pass that syncs, and a model may compute with its buffers.
        """
        if model in self._habits and self._habits[model].dropped:
            internals.set_buffer_sync(model, True)

    def after_backward(self, reached: set[Tensor], synced: set[Any]) -> None:
        for model, habit in self._habits.items():
            if reached.isdisjoint(habit.parameters):
                continue
            if habit.dropped and model not in synced:
                self._owed.owe(model)
            if habit.asked:
                habit.used_between_passes |= habit.used and habit.passes > 0
                habit.passes += 1
            habit.asked = habit.used = False

    def note_use(self, parameters: list[Tensor]) -> None:
        for habit in self._habits.values():
            if habit.safe is None and not habit.parameters.isdisjoint(parameters):
                habit.used = True

    def count_step(self, optimizer: Optimizer) -> None:
        stepped = parameters_of(optimizer)
        for model, habit in self._habits.items():
            if habit.parameters.isdisjoint(stepped):
                continue
            habit.asked = False  # That was a forward pass with no backward pass, as in an evaluation.
            if not habit.passes:
                continue
            habit.earlier.append(habit.passes)
            if habit.safe is None and habit.passes > 1:
                self._judge(model, habit)
            elif habit.safe is None and len(habit.earlier) == 2 and not self._said:
                self._say("--fix-sync has nothing to drop: the script syncs each model once in a step.")
            habit.passes, habit.dropped = 0, False

    def _judge(self, model: Any, habit: _Habit) -> None:
        """Decides whether syncs can safely be dropped. All ranks come here together, and decide alike."""
        has_own_hook = internals.has_own_hook(model)
        under_join = internals.is_under_join(model)
        unsafe = bool(habit.used_between_passes or has_own_hook or model.static_graph or under_join)
        # Under join(), some ranks may have left already.
        habit.safe = not (under_join or any(self._rank.world().gather([unsafe])[0]))
        if habit.safe:
            self._rank.drops_syncs = True
            self._say(
                f"--fix-sync: of the script's {habit.passes} passes in a step, only the last syncs now."
            )
        else:
            why = "reads .grad between passes, or uses a communication hook, static_graph or join()"
            self._say(f"--fix-sync is not safe for this script, which {why}. It runs as it is.")

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._rank.say(line)
