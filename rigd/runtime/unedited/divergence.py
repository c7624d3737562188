"""Acts on ranks that no longer hold the same weights, wherever rigd has changed how they sync."""

import weakref
from collections.abc import Callable
from typing import Any

from rigd.runtime.sync import internals, torchutil
from rigd.runtime.sync.agreement import Agreement
from rigd.runtime.unedited import failures, process
from rigd.runtime.unedited.events import Backward, Events, Listener
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training


class DivergenceCheck(Listener):
    """Counts only the passes that the script wants synced, so every rank compares at the same moment."""

    def __init__(
        self, rank: Rank, training: Training, events: Events, changes_syncs: Callable[[], bool]
    ) -> None:
        self._rank = rank
        self._training = training
        self._events = events
        self._changes_syncs = changes_syncs
        self._agreements: weakref.WeakKeyDictionary[Any, Agreement] = weakref.WeakKeyDictionary()
        self._is_off = False

    def after_pass(self, backward: Backward) -> None:
        for model in backward.ended:
            state = self._training.models[model]
            if model not in self._agreements:
                self._agreements[model] = Agreement(state.parameters, model.process_group)
            if state.wanted_sync and self._agreements[model].count_pass():
                self._compare(model, self._agreements[model])

    def turn_off(self) -> None:
        self._is_off = True

    def _compare(self, model: Any, agreement: Agreement) -> None:
        rank, exact_flags = self._rank, failures.exact_flags(self._rank.brief)
        # Under join() some ranks have left, and nothing may be read while a CUDA graph is being recorded.
        if self._is_off or internals.is_under_join(model) or torchutil.is_capturing():
            return
        if not ((exact_flags or self._changes_syncs()) and (found := agreement.find_difference())):
            return
        name = next(name for name, each in model.module.named_parameters() if each is found[0])
        flags = " and ".join(failures.changing_flags(rank.brief))
        if exact_flags:
            rank.stop(
                f"{name} differs by up to {found[1]:.2g} in pass {agreement.passes:,}",
                f"Run it without {flags}. If its ranks are not meant to differ, the script may have a "
                "pass that DDP does not sync.",
                what="its ranks no longer train the same model",
            )
        why = process.with_location(f"{name} is no longer the same on all ranks")
        rank.say(f"The script runs on without {flags}, since {why}.")
        self._events.send(Listener.turn_off)
