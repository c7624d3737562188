"""Makes up for a sync that rigd dropped, when the script comes to use its gradients sooner than foreseen.

That happens in an epoch's short last step, and to a model that takes no part in a step's last pass.
"""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rigd.runtime.sync import internals, torchutil
from rigd.runtime.unedited.events import Use
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training

# Every rank steps, but a script may read or even clip its gradients on one rank alone, and an all-reduce from
# that rank would be paired with another. So it first waits for the others: for a read this long plus this
# many passes, and at most so long that their own collectives do not time out.
PATIENCE_S, PATIENCE_PASSES, MOST_PATIENCE_S = 10, 20, 120


class Meeting:
    """Lets the ranks make sure that all of them are about to make up for the same sync."""

    def __init__(self, rank: Rank, training: Training, name: object) -> None:
        self._rank = rank
        self._training = training
        self._key = f"rigd-sync-{name}"
        self._held = 0
        self._pass_at = time.monotonic()
        self._pass_s = 0.0

    def note_pass(self) -> None:
        now = time.monotonic()
        self._pass_s, self._pass_at = now - self._pass_at, now

    def wait_for_others(self, use: Use) -> bool:
        if self._training.in_backward and not self._rank.has_given_up:
            return False
        for_read_s = min(PATIENCE_S + PATIENCE_PASSES * self._pass_s, MOST_PATIENCE_S)
        patience_s = {"read": for_read_s, "clip": MOST_PATIENCE_S, "step": None}[use]
        have_met = torchutil.wait_for_ranks(self._key, (self._held + 1) * self._rank.size, patience_s)
        self._held += have_met
        return have_met


@dataclass
class _Account:
    parameters: set[Tensor]
    meeting: Meeting
    is_armed: bool = False  # True if DDP will all-reduce in the next backward call that reaches the model
    on_local_read: Callable[[], None] | None = None  # set while a sync is owed
    # Set if a sync of rigd's has used up the one that DDP was armed for, which is then owed in its turn.
    disarmed_by: Callable[[], None] | None = None


class OwedSyncs:
    def __init__(self, rank: Rank, training: Training) -> None:
        self._rank = rank
        self._training = training
        self._accounts: weakref.WeakKeyDictionary[Any, _Account] = weakref.WeakKeyDictionary()

    def _account(self, model: Any) -> _Account:
        if model not in self._accounts:
            state = self._training.models[model]
            meeting = Meeting(self._rank, self._training, state.number)
            self._accounts[model] = _Account(set(state.parameters), meeting)
        return self._accounts[model]

    def is_armed(self, model: Any) -> bool:
        return self._account(model).is_armed

    def owe(self, model: Any, on_local_read: Callable[[], None]) -> None:
        """`on_local_read` is called if this rank alone uses the gradients, so that they cannot be synced."""
        self._account(model).on_local_read = on_local_read

    def after_forward(self, model: Any, syncs: bool) -> None:
        account = self._account(model)
        account.is_armed = syncs or (account.is_armed and self._training.models[model].will_sync)

    def after_backward(self, reached: set[Tensor]) -> set[Any]:
        """Returns the models that DDP has synced in this backward call."""
        synced = set()
        for model, account in self._accounts.items():
            account.meeting.note_pass()
            if reached.isdisjoint(account.parameters):
                continue
            if account.is_armed:
                account.is_armed, account.on_local_read = False, None
                synced.add(model)
            elif account.disarmed_by:
                account.on_local_read = account.disarmed_by
            account.disarmed_by = None
        return synced

    def settle(self, parameters: list[Tensor], use: Use) -> None:
        for model in self._owing(parameters):
            # After a pass under the script's own no_sync, the script expects this rank's own gradients.
            if self._training.models[model].wanted_sync:
                self._make_up(model, use)

    def before_zero_grad(self, parameters: list[Tensor]) -> None:
        """Makes up a sync before the script zeroes the gradients of a model with unused parameters.

        DDP remembers which parameters were used since its last sync, and fails if one has no gradient.
        """
        for model in self._owing(parameters):
            if model.find_unused_parameters:
                self._make_up(model, "step")

    def _owing(self, parameters: list[Tensor]) -> list[Any]:
        owing = [model for model, account in self._accounts.items() if account.on_local_read]
        owing = [model for model in owing if not self._accounts[model].parameters.isdisjoint(parameters)]
        return sorted(owing, key=lambda model: self._training.models[model].number)

    def _make_up(self, model: Any, use: Use) -> None:
        account, state = self._accounts[model], self._training.models[model]
        assert account.on_local_read
        if model.find_unused_parameters or any(each.grad is not None for each in state.parameters):
            if not account.meeting.wait_for_others(use):
                account.on_local_read()
                return
            with self._rank.own_passes():
                _sync(model, state.parameters)
            if account.is_armed:
                account.is_armed, account.disarmed_by = False, account.on_local_read
        account.on_local_read = None


def _sync(model: Any, parameters: list[Tensor]) -> None:
    """Runs an empty backward pass, so that DDP syncs in its own buckets and with its own hook."""
    absent = [parameter for parameter in parameters if parameter.grad is None]
    if model.find_unused_parameters:
        trained = [each for each in parameters if each.requires_grad]  # Some may be frozen by now.
        parameters = [each for each in trained if each.grad is not None] or trained[:1]
        absent = []
    with torch.enable_grad():
        outputs = [each.view_as(each) for each in parameters] if model.find_unused_parameters else []
        internals.prepare_sync(model, outputs)
        torch.autograd.backward(parameters, [_zero_gradient(each) for each in parameters])
    for parameter in absent:
        parameter.grad = None


def _zero_gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is not None and parameter.grad.is_sparse:
        return torch.zeros_like(parameter.grad)
    return parameter.new_zeros(()).expand_as(parameter)
