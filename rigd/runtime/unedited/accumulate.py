"""Makes k of an unedited script's optimizer steps into one.

Each loss is divided by k. In all but the last of the k steps the sync is skipped, and after each backward
pass the gradients are lifted off the parameters. So the script's own clipping, zeroing and stepping find
nothing to work on, and in the last step they find the whole sum. Each optimizer counts its own k steps.
"""

import operator
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rigd.base import text
from rigd.costmodel.batchplan import Choice
from rigd.runtime.sync import internals
from rigd.runtime.unedited import process
from rigd.runtime.unedited.dividing import Divider
from rigd.runtime.unedited.exactness import Checks
from rigd.runtime.unedited.growing import Growing
from rigd.runtime.unedited.merging import Merging
from rigd.runtime.unedited.owed import OwedSyncs
from rigd.runtime.unedited.state import WAY_FORWARD, RankState, parameters_of
from rigd.runtime.unedited.sums import Sums


class Accumulator:
    def __init__(
        self, rank: RankState, owed: OwedSyncs, passes_wanted: Choice | None, growing: Growing | None
    ) -> None:
        """Given `passes_wanted`, it picks the k that brings the passes in a merged step to that number."""
        self._growing = growing
        self.checks = Checks(rank)
        self._rank = rank
        self._owed = owed
        self._merging = Merging(rank, passes_wanted, growing.open() if growing else None)
        self._sums = Sums()
        self._skipped: dict[Tensor, int] = {}  # each parameter's steps since its last update
        self._fresh: set[Tensor] = set()  # They have gradients that no optimizer has been called for.
        self._stepped: set[Tensor] = set()  # Their optimizer has been called since the last pass.
        self._ready: set[Tensor] = set()  # Their sums have been put back since the last pass.
        self._never_updated: set[Tensor] = set()
        self._updated: set[Tensor] = set()
        self._scalers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._divider = Divider()
        # With several backward calls in a step the script may yet discard some, so those are summed apart.
        self._apart = False
        self._found_none = False  # The script has read a withheld .grad since the last pass.
        self._tracked_at: tuple[int, ...] = ()
        self._listed_at_one: list[Tensor] = []  # These were all the parameters then, if k was 1.
        process.at_exit(self._finish)

    @property
    def _k(self) -> int:
        return self._rank.merged_steps

    @property
    def _is_idle(self) -> bool:
        """While k is 1 and may yet grow, the checks run, so that a script that cannot be merged shows."""
        return self._k == 1 and (self._rank.stays_at_one or not self._rank.may_grow)

    @property
    def _only_checks(self) -> bool:
        """Returns True at k = 1 with no sum left over, where no parameter needs to be visited."""
        return self._k == 1 and not (self._sums.earlier or self._sums.lifted or self._sums.mixed)

    def _withholds(self, parameter: Tensor) -> bool:
        return parameter in self._skipped and self._skipped[parameter] < self._k - 1

    def withholds_all(self, parameters: list[Tensor]) -> bool:
        """Returns True if these parameters, or with none given this step's, leave nothing to clip."""
        if any(each.grad is not None and not self._withholds(each) for each in parameters):
            return False
        withheld = any(map(self._withholds, parameters or self._fresh))
        self._found_none &= not withheld
        return withheld

    def skips(self, optimizer: Optimizer) -> bool:
        return self._k > 1 and any(map(self._withholds, parameters_of(optimizer)))

    def should_sync(self, model: Any, args: Any, kwargs: Any) -> bool:
        self._track()
        if self._merging.choose_before_sync(model, args, kwargs):
            self._begin_merging()
        if self._is_idle or self.checks.must_sync(model) or self._k == 1:
            return True
        tracked = [
            parameter for parameter in self._rank.models[model].parameters if parameter in self._skipped
        ]
        return not (tracked and all(map(self._withholds, tracked)))

    def _track(self) -> None:
        """Takes up new parameters and drops those that are gone.

        One that no optimizer has stepped yet keeps pace with the others of its optimizer or its model.
        """
        rank, known = self._rank, self._skipped
        if (moment := (rank.steps, len(rank.optimizers), len(rank.models))) == self._tracked_at:
            return
        self._tracked_at = moment
        listed = [*rank.stepped_parameters(), *rank.synced_parameters()] if self._k == 1 else []
        before, self._listed_at_one = self._listed_at_one, listed
        if listed and len(before) == len(listed) and all(map(operator.is_, before, listed)):
            return  # No step is skipped, so none has a pace to keep.
        stepped = set(rank.stepped_parameters())
        models = [
            state.parameters for state in rank.models.values() if not stepped.isdisjoint(state.parameters)
        ]
        self._skipped = {}
        for group in (*map(parameters_of, rank.optimizers), *models):
            leading = [known[each] for each in group if each in known and self._has_stepped(each)]
            for parameter in group:
                if self._has_stepped(parameter) and parameter in known:
                    self._skipped[parameter] = known[parameter]
                elif leading or parameter not in self._skipped:
                    self._skipped[parameter] = leading[0] if leading else 0
        if not known.keys() <= self._skipped.keys():
            self._sums.keep_only(self._skipped)
            for held in (self._fresh, self._updated, self._never_updated):
                held.intersection_update(self._skipped)

    def _has_stepped(self, parameter: Tensor) -> bool:
        return parameter in self._updated or parameter in self._never_updated

    def _begin_merging(self) -> None:
        """Treats the passes that ran before k was known as if it had been."""
        for parameter in self._fresh if self._k > 1 else ():
            if parameter.grad is not None:
                parameter.grad.div_(self._k)
            self._sums.lift(parameter)

    def before_backward(self, tensors: Any, options: dict[str, Any]) -> Any:
        rank = self._rank
        self._track()
        if self._merging.choose_before_backward():
            self._begin_merging()
        if self._is_idle:
            return tensors
        self.checks.before_backward(list(filter(self._withholds, self._skipped)) if self._k > 1 else [])
        self.checks.note_changes(self._fresh)
        if self._only_checks:
            return tensors
        waiting = {each for state in rank.models.values() if not state.will_sync for each in state.parameters}
        for parameter in self._skipped:
            due = not (self._withholds(parameter) or parameter in waiting)
            self._sums.put_back(parameter, earlier_too=due or not self._apart)
        if self._k == 1:
            return tensors
        return self._divider.before_backward(tensors, options, self._skipped, self._k)

    def after_backward(self, reached: set[Tensor], synced: set[Any]) -> None:
        self._divider.after_backward()
        self._fresh |= reached & self._skipped.keys()
        self._found_none, self._ready = False, set()
        if self._is_idle:
            return
        for parameter in () if self._only_checks else self._skipped:
            if parameter in self._sums.mixed and parameter not in self._fresh:
                self._sums.take_back(parameter)
            elif parameter in self._fresh and self._withholds(parameter):  # Any other may yet be zeroed.
                self._sums.lift(parameter)
        self._sums.release()
        self._owe_syncs({each for each in reached & self._sums.mixed if not self._withholds(each)}, synced)
        self.checks.after_backward(reached, self._fresh)

    def _owe_syncs(self, parameters: set[Tensor], synced: set[Any]) -> None:
        for model, state in self._rank.models.items() if parameters else ():
            if model not in synced and not parameters.isdisjoint(state.parameters):
                self._owed.owe(model)

    def before_use(self, parameters: list[Tensor], stepping: bool) -> None:
        """Puts back what is due of the sums that this step's last pass did not reach."""
        rank = self._rank
        if stepping and rank.in_backward and not self._is_idle:
            rank.cannot_merge("its optimizer steps during the backward pass")
        if stepping and self._k == 1 and not self._is_idle:
            self.checks.before_update(parameters)
        if self._fresh and not rank.in_backward and self._merging.choose_before_use():
            self._begin_merging()
            for model in rank.models if self._k > 1 else ():
                internals.set_buffer_sync(model, False)  # So it is after a pass under no_sync.
        if self._only_checks:
            return
        self._found_none |= not stepping and any(map(self._withholds, parameters))
        waiting = [each for each in parameters if not (self._withholds(each) or each in self._ready)]
        if not (waiting and self._sums.earlier):
            return
        related = self._related(waiting)
        if stepping or related & self._fresh:  # Otherwise their part of the step is still to come.
            self._ready |= related
            due = {each for each in related & self._sums.earlier.keys() if not self._withholds(each)}
            for parameter in due:
                self._sums.put_back(parameter, earlier_too=True)
            self._sums.release()
            self._owe_syncs(due, set())
            self.checks.after_backward(set(), self._fresh)

    def _related(self, parameters: list[Tensor]) -> set[Tensor]:
        """Returns these with the others of their optimizers and models, which are synced together."""
        related = set(parameters)
        models = (state.parameters for state in self._rank.models.values())
        for group in (*map(parameters_of, self._rank.optimizers), *models):
            if not related.isdisjoint(group):
                related.update(group)
        return related

    def before_clearing(self, parameters: list[Tensor]) -> None:
        unused = self._fresh.intersection(parameters)
        self._fresh -= unused
        if self._is_idle:
            return
        mixed = self._sums.mixed.intersection(parameters) - self._stepped
        if self._stepped:  # Another optimizer had its turn, and these gradients are only a by-product.
            self.checks.note_turn({each for each in unused | mixed if self._has_stepped(each)})
        elif unused or mixed:
            self.checks.discard(separable=not mixed)
        for parameter in unused:
            self._sums.lifted.pop(parameter, None)

    def count_step(self, optimizer: Optimizer) -> None:
        rank, held = self._rank, self._skipped.keys() & parameters_of(optimizer)
        if not rank.backwards or self._stepped.issuperset(held):
            return
        self._merging.count_step()
        if not self._is_idle:
            if self._k > 1 and len({self._skipped[each] for each in held}) > 1:
                rank.stop("its optimizers take turns, and step some of the same parameters")
            self.checks.step(held, skipped=self.skips(optimizer))
            self._apart |= rank.backwards > 1
        self._stepped.update(held)
        self._fresh.difference_update(held)
        was_waiting = bool(self._never_updated)
        if self.skips(optimizer):
            self._never_updated.update(held - self._updated)
        else:
            self._updated.update(held)
            self._never_updated.difference_update(held)
        if was_waiting != bool(self._never_updated):
            cause = f"the model was never updated, since the script made fewer than k = {self._k} steps"
            rank.expect_update(None if was_waiting else f"{cause}. Give a smaller --accum.")

    def next_step(self) -> None:
        stepped, self._stepped = self._stepped, set()
        if self._is_idle:
            return
        self.checks.next_step()
        self.checks.note_turn({each for each in self._fresh if self._has_stepped(each)})
        # Parameters that no optimizer holds follow their model, since the script may clip them with it.
        idle = self._skipped.keys() - set(self._rank.stepped_parameters())
        self._fresh -= idle
        for parameter in () if self._only_checks else stepped | idle:
            self._sums.end_step(parameter)
        for parameter in stepped & self._skipped.keys() if self._k > 1 else ():
            self._skipped[parameter] = (self._skipped[parameter] + 1) % self._k
        if self._growing and not any(
            count for each, count in self._skipped.items() if self._has_stepped(each)
        ):
            self._growing.begin_batch()

    def note_scaler(self, scaler: Any, optimizer: Optimizer) -> None:
        self._scalers[optimizer] = id(scaler)

    @contextmanager
    def following_scale(self, scaler: Any) -> Iterator[None]:
        """Rescales the sums of an optimizer that is still accumulating when another changes the scale."""
        held = [p for each, its in self._scalers.items() if its == id(scaler) for p in parameters_of(each)]
        sums = [kept[p] for kept in (self._sums.earlier, self._sums.lifted) for p in held if p in kept]
        before = scaler.scale(torch.ones((), device=sums[0].device)) if sums else None
        yield
        if before is not None:
            ratio = scaler.scale(torch.ones_like(before)) / before
            for gradient in sums:
                gradient.mul_(ratio)

    def _finish(self) -> None:
        rank = self._rank
        if self._k == 1:
            return
        if hasattr(sys, "last_value"):
            if self._found_none and isinstance(sys.last_value, AttributeError | TypeError):
                why = "the script uses .grad itself, which is None in all but the last of the k steps"
                rank.stop(why, f"Skip parameters whose .grad is None. Or: {WAY_FORWARD}")
        elif rank.backwards and not (self._updated or self._never_updated):
            self.checks.never_stepped()
        elif left := max(((n + (p in self._stepped)) % self._k for p, n in self._skipped.items()), default=0):
            rank.say(
                f"The script's last {text.counted(left, 'step')} did not fill k = {self._k}, and went unused."
            )
