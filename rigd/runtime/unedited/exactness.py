"""Finds a script whose steps cannot be merged without training something else."""

from typing import Any

import torch
from torch import Tensor

from rigd.runtime.sync import internals, torchutil
from rigd.runtime.unedited.state import RankState

MOST_PASSES = 4096  # A script that makes this many without a step is taken to have no optimizer.
CHECKED_STEPS = 3


class Checks:
    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._discarded_in = -1  # With this, a discard in the first step counts as a habit.
        self._norms: dict[Tensor, Tensor] | None = None
        self._updated_norms: dict[Tensor, Tensor] = {}
        self._passed_over: set[Tensor] = set()
        self._versions: dict[Tensor, int] = {}
        self._changed: set[Tensor] = set()

    def must_sync(self, model: Any) -> bool:
        """Returns True where DDP cannot skip this pass's sync. The sum is the same with it."""
        if internals.is_under_join(model) or internals.delays_all_reduce(model):
            self._rank.cannot_merge("the script uses DDP's join() or delayed all-reduce")
        return bool(model.static_graph and self._rank.steps < 2)  # It learns its graph from those.

    def before_backward(self, withheld: list[Tensor]) -> None:
        rank = self._rank
        if rank.backwards >= MOST_PASSES or (rank.backwards and not rank.optimizers):
            self.never_stepped()
        if torchutil.is_capturing():
            rank.cannot_merge(
                "the script records its steps in a CUDA graph, which replays them without Python"
            )
        if rank.steps < CHECKED_STEPS and self._norms is None:
            self._norms = {parameter: _norm(parameter) for parameter in withheld if parameter.requires_grad}

    def note_changes(self, fresh: set[Tensor]) -> None:
        """Notes the gradients that the script has changed in place since its last backward call."""
        self._changed = {
            parameter
            for parameter, version in self._versions.items()
            if parameter in fresh
            and parameter.grad is not None
            and internals.version(parameter.grad) != version
        }

    def after_backward(self, reached: set[Tensor], fresh: set[Tensor]) -> None:
        if self._changed & reached:
            self._rank.cannot_merge("the script changes its gradients between the passes of a step")
        gradients = ((each, internals.gradient_of(each)) for each in fresh)
        self._versions = {each: internals.version(its) for each, its in gradients if its is not None}

    def note_turn(self, parameters: set[Tensor]) -> None:
        """Notes parameters that got gradients in a step which was another optimizer's."""
        self._passed_over |= parameters

    def before_update(self, parameters: list[Tensor]) -> None:
        """At k = 1 no step is skipped, so a change of the weights has to show between two updates."""
        if norms := self._updated_norms:
            self._compare({each: norms.pop(each) for each in parameters if each in norms})

    def step(self, parameters: set[Tensor], skipped: bool) -> None:
        rank = self._rank
        if not self._passed_over.isdisjoint(parameters):
            rank.cannot_merge(
                "its optimizers take turns, as in a GAN, and each needs the other's latest weights"
            )
        if skipped and any(each.grad is not None and each.grad.any() for each in parameters):
            rank.cannot_merge("the script sets .grad itself")
        if rank.merged_steps == 1 and rank.steps < CHECKED_STEPS:
            self._updated_norms |= {parameter: _norm(parameter) for parameter in parameters}
        for state in rank.models.values():
            if (
                not skipped
                and state.passes
                and not state.wanted_sync
                and not parameters.isdisjoint(state.parameters)
            ):
                rank.cannot_merge("the script stepped without a pass that DDP syncs")

    def next_step(self) -> None:
        before, self._norms, self._versions = self._norms or {}, None, {}
        self._compare(before)

    def _compare(self, before: dict[Tensor, Tensor]) -> None:
        if not all(torch.equal(norm, _norm(parameter)) for parameter, norm in before.items()):
            self._rank.cannot_merge("the script changes its weights outside its optimizer")

    def discard(self, separable: bool) -> None:
        if self._discarded_in == self._rank.steps - 1:
            self._rank.cannot_merge(
                "the script throws gradients away between the passes of a step, as GANs and SAM do"
            )
        if not separable:
            self._rank.cannot_merge(
                "the script threw away a batch's gradients, which were summed with others already"
            )
        self._discarded_in = self._rank.steps

    def closure(self) -> None:
        if self._rank.merged_steps > 1 or self._rank.may_grow:
            self._rank.cannot_merge(
                "its optimizer takes a closure, and decides itself when to compute gradients"
            )

    def never_stepped(self) -> None:
        self._rank.cannot_merge("the script updates its weights without a torch optimizer")


def _norm(parameter: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(parameter.detach()).nan_to_num()
    return norm
