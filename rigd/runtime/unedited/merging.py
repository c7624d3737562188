"""Decides how many of a plain script's steps become one, as soon as that can be known, and says so."""

from dataclasses import replace
from typing import Any

from rigd.costmodel.batchplan import Choice
from rigd.costmodel.steptime import Timing
from rigd.runtime.unedited import sizing
from rigd.runtime.unedited.state import COUNTED_STEPS, RankState
from rigd.runtime.unedited.timing import time_model

_NOTE = "The script's schedule, and any EMA, still advance with each of its own steps."


class Merging:
    """Each `choose` method returns True if it has just set `RankState.merged_steps`."""

    def __init__(self, rank: RankState, passes_wanted: Choice | None, first: Choice | None) -> None:
        """`first` is the k to begin with, where k follows the gradient's noise."""
        self._rank = rank
        self._passes_wanted = passes_wanted
        # A batch that is given in full depends on the script's own passes, which show only when it steps.
        self._needs_count = bool(passes_wanted or (rank.sizing.global_batch and not rank.brief["settled"]))
        self._choice: Choice | None = None
        self._timing: Timing | None = None
        self._chosen_for = 1  # the passes in a step that the choice assumed
        self._announced_for = 0
        self._settle(first, 1)

    def choose_before_sync(self, model: Any, args: Any, kwargs: Any) -> bool:
        """Chooses k at the first sync, when a script that uses no_sync has shown its passes in a step."""
        if self._choice or self._needs_count:
            return False
        rank, passes = self._rank, self._rank.models[model].passes + 1
        if not (choice := sizing.choose(rank, rank.size, passes, None)):
            one = time_model(rank, model, args, kwargs)
            self._timing = sizing.compressed(rank, replace(one, micro_s=one.micro_s * passes))
            choice = sizing.choose(rank, rank.size, passes, self._timing)
        return self._settle(choice, passes)

    def choose_before_backward(self) -> bool:
        if self._choice or self._needs_count:
            return False
        return self._settle(sizing.choose(self._rank, self._rank.size, 1, None), 1)

    def choose_before_use(self) -> bool:
        if self._choice or not self._needs_count:
            return False
        return self._settle(self._for_passes(self._rank.passes), self._rank.passes)

    def _settle(self, choice: Choice | None, passes: int) -> bool:
        if choice:
            self._choice, self._chosen_for = choice, passes
            self._rank.merged_steps = round(choice.accum)
        return bool(choice)

    def _for_passes(self, passes: int) -> Choice | None:
        rank, wanted = self._rank, self._passes_wanted
        if not wanted:
            return sizing.choose(rank, rank.size, passes, None)
        steps, rest = divmod(round(wanted.accum), passes)
        if rest and rank.sizing.fixed:
            nearest = " or ".join(str(count * passes) for count in (steps, steps + 1) if count)
            why = f"the script accumulates {passes} passes by hand, which does not divide k = {wanted.accum}"
            rank.stop(why, f"Give --accum {nearest}, or use `with accelerator.accumulate(model):`.")
        return Choice(max(steps, 1), wanted.why)

    def count_step(self) -> None:
        rank, choice, passes = self._rank, self._choice, self._rank.passes
        if choice is None:
            rank.stop("the script stepped without a pass that DDP syncs")
        if rank.steps >= COUNTED_STEPS or passes <= self._announced_for:
            return
        self._announced_for = rank.counted_passes = passes
        if self._needs_count and (meant := self._for_passes(passes)) and meant.accum != choice.accum:
            why = f"the script makes {passes} passes in a step, which its first did not show"
            rank.stop(why, "Give --accum K to multiply them, or --accum off.", "the batch cannot be met")
        # Where it syncs in each of several passes, the prediction does not cover it.
        timing = self._timing if passes == self._chosen_for else None
        notes = [_NOTE] if choice.accum > 1 else []
        if self._passes_wanted:
            sizing.announce(rank, Choice(choice.accum * passes, choice.why), 1, None, passes, *notes)
        else:
            sizing.announce(rank, choice, passes, timing, 1, *notes)
