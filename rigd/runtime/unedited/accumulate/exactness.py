"""Finds a script whose steps cannot be merged without training something else."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rigd.runtime.sync import internals, torchutil
from rigd.runtime.unedited.accumulate.objection import Objection
from rigd.runtime.unedited.accumulate.records import Record
from rigd.runtime.unedited.training import Training

MOST_PASSES = 4096  # A script that makes this many without a step is taken to have no optimizer.
CHECKED_STEPS = 3  # The weights are compared only in the first steps, since that waits for the card.


class ExactnessChecks:
    def __init__(self, training: Training, objection: Objection) -> None:
        self._training = training
        self._objection = objection
        self._discarded_in_step = -1  # With this start, a discard in the first step counts as a habit.
        self._norms_before_step: dict[Tensor, Tensor] | None = None  # of weights whose update is skipped
        self._norms_after_update: dict[Tensor, Tensor] = {}
        self._passed_over: set[Tensor] = set()  # got gradients in a step that was another optimizer's
        self._gradient_versions: dict[Record, int] = {}
        self._changed: set[Record] = set()  # whose gradients the script has changed since the last pass

    def must_sync(self, model: Any) -> bool:
        """Returns True where DDP cannot skip this pass's sync. The sum is the same with it."""
        if internals.is_under_join(model) or internals.delays_all_reduce(model):
            self._objection.add_on_all_ranks("the script uses DDP's join() or delayed all-reduce")
        return bool(model.static_graph and self._training.steps < 2)  # It learns its graph from those.

    def before_backward(self, withheld: Iterable[Record], with_gradient: list[Record]) -> None:
        training = self._training
        if training.backwards >= MOST_PASSES or (
            (training.backwards or training.steps) and not training.optimizers
        ):
            self.never_stepped()
        if torchutil.is_capturing():
            self._objection.add_on_all_ranks(
                "the script records its steps in a CUDA graph, which replays them without Python"
            )
        if training.steps < CHECKED_STEPS and self._norms_before_step is None:
            trained = (record.parameter for record in withheld if record.parameter.requires_grad)
            self._norms_before_step = {parameter: _norm(parameter) for parameter in trained}
        versions = _gradient_versions(with_gradient).items()
        self._changed = {each for each, now in versions if self._gradient_versions.get(each, now) != now}

    def after_backward(self, reached: list[Record], with_gradient: list[Record]) -> None:
        if not self._changed.isdisjoint(reached):
            self._objection.add("the script changes its gradients between the passes of a step")
        self._gradient_versions = _gradient_versions(with_gradient)

    def note_turn(self, records: Iterable[Record]) -> None:
        self._passed_over.update(record.parameter for record in records)

    def before_update(self, parameters: list[Tensor], is_skipping: bool) -> None:
        if self._training.in_backward:
            self._objection.add_on_all_ranks("its optimizer steps during the backward pass")
        # At k = 1 no step is skipped, so a change of the weights has to show between two updates.
        if not is_skipping and (norms := self._norms_after_update):
            self._compare({each: norms[each] for each in parameters if each in norms})

    def note_update(self, parameters: list[Tensor], is_merging: bool) -> None:
        if is_merging or self._training.steps >= CHECKED_STEPS:
            self._norms_after_update = {}
        else:
            self._norms_after_update |= {parameter: _norm(parameter) for parameter in parameters}

    def after_optimizer(self, records: list[Record], is_skipped: bool) -> None:
        parameters = {record.parameter for record in records}
        if len({record.skipped_steps for record in records}) > 1:
            self._objection.add("its optimizers take turns, and step some of the same parameters")
        if not self._passed_over.isdisjoint(parameters):
            self._objection.add(
                "its optimizers take turns, as in a GAN, and each needs the other's latest weights"
            )
        if is_skipped and any(each.grad is not None and each.grad.any() for each in parameters):
            self._objection.add("the script sets .grad itself")
        unsynced = (
            state for state in self._training.models.values() if state.passes and not state.wanted_sync
        )
        if not is_skipped and any(not parameters.isdisjoint(state.parameters) for state in unsynced):
            self._objection.add("the script stepped without a pass that DDP syncs")

    def begin_step(self, left_with_gradient: list[Record]) -> None:
        before, self._norms_before_step, self._gradient_versions = self._norms_before_step or {}, None, {}
        self._compare(before)
        self.note_turn(left_with_gradient)

    def _compare(self, before: dict[Tensor, Tensor]) -> None:
        if not all(torch.equal(norm, _norm(parameter)) for parameter, norm in before.items()):
            self._objection.add("the script changes its weights outside its optimizer")

    def discard(self, is_separable: bool) -> None:
        if self._discarded_in_step == self._training.steps - 1:
            self._objection.add(
                "the script throws gradients away between the passes of a step, as GANs and SAM do"
            )
        if not is_separable:
            self._objection.add(
                "the script threw away a batch's gradients, which were summed with others already"
            )
        self._discarded_in_step = self._training.steps

    def closure(self) -> None:
        self._objection.add_on_all_ranks(
            "its optimizer takes a closure, and decides itself when to compute gradients"
        )

    def never_stepped(self) -> None:
        self._objection.add_on_all_ranks("the script updates its weights without a torch optimizer")


def _gradient_versions(records: list[Record]) -> dict[Record, int]:
    gradients = ((record, internals.gradient_of(record.parameter)) for record in records)
    return {record: internals.version(gradient) for record, gradient in gradients if gradient is not None}


def _norm(parameter: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(parameter.detach()).nan_to_num()
    return norm
