"""Gives the controller a plain script's k as soon as that can be known, and announces it."""

from collections.abc import Callable
from dataclasses import asdict, replace

from rigd.costmodel import growth
from rigd.costmodel.batchplan import Choice
from rigd.costmodel.growth import Growth
from rigd.costmodel.steptime import Timing
from rigd.runtime.sync import accumulation
from rigd.runtime.sync.accumulation import AccumulationController
from rigd.runtime.unedited import sizing
from rigd.runtime.unedited.accumulate.objection import Objection
from rigd.runtime.unedited.accumulate.trial import time_model
from rigd.runtime.unedited.events import Forward
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.sizing import Announcer
from rigd.runtime.unedited.training import COUNTED_STEPS, Training

# The run's Growth is kept under this key of its optimizers' first groups, and so goes into its checkpoints.
STATE_KEY = "rigd_accum"
_NOTE = "The script's schedule, and any EMA, still advance with each of its own steps."


class MergePlanner:
    """Each `choose` method returns True if it has just set k."""

    def __init__(
        self,
        rank: Rank,
        training: Training,
        controller: AccumulationController,
        announcer: Announcer,
        with_compression: Callable[[Timing], Timing],
        passes_wanted: Choice | None,
    ) -> None:
        """Given `passes_wanted`, it picks the k that brings the passes in a merged step to that number."""
        self._rank = rank
        self._training = training
        self._controller = controller
        self._announcer = announcer
        self._with_compression = with_compression
        self._passes_wanted = passes_wanted
        # A batch that is given in full depends on the script's own passes, which show only when it steps.
        self._needs_count = bool(passes_wanted or (rank.sizing.global_batch and not rank.brief["settled"]))
        self._choice: Choice | None = None
        self._timing: Timing | None = None
        self._chosen_for = 1  # the passes in a step that the choice assumed
        self._announced_for = 0
        self._saved: Growth | None = None
        if rank.sizing.follows_noise and training.models and rank.size > 1 and not passes_wanted:
            self._follow_noise()

    @property
    def awaits_count(self) -> bool:
        return self._needs_count and not self._choice

    def _follow_noise(self) -> None:
        """Begins at k = 1, or at the k in the script's checkpoint."""
        groups = (each.param_groups[0] for each in self._training.optimizers if each.param_groups)
        if saved := next(filter(None, (group.get(STATE_KEY) for group in groups)), None):
            state = accumulation.resumed(Growth(**saved), self._rank.sizing, self._rank.size)
            self._choice = Choice(state.accum, "as in the checkpoint")
        else:
            state, self._choice = Growth(), growth.opening(self._rank.sizing)
        self._controller.follow_noise(state)

    def choose_before_sync(self, forward: Forward) -> bool:
        """Chooses k at the first sync, when a script that uses no_sync has shown its passes in a step."""
        if self._choice or self._needs_count:
            return False
        rank, passes = self._rank, self._training.models[forward.model].passes + 1
        if not (choice := sizing.choose(rank, rank.size, passes, None)):
            one = time_model(rank, self._training, forward)
            self._timing = self._with_compression(replace(one, micro_s=one.micro_s * passes))
            choice = sizing.choose(rank, rank.size, passes, self._timing)
        return self._set(choice, passes)

    def choose_before_backward(self) -> bool:
        if self._choice or self._needs_count:
            return False
        return self._set(sizing.choose(self._rank, self._rank.size, 1, None), 1)

    def choose_before_use(self) -> None:
        self._set(self._for_passes(self._training.passes), self._training.passes)

    def _set(self, choice: Choice | None, passes: int) -> bool:
        if choice:
            self._choice, self._chosen_for = choice, passes
            self._controller.set_once(round(choice.accum))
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

    def count_step(self, objection: Objection) -> None:
        """Announces k by the passes that the script has made in its first steps."""
        choice, passes = self._choice, self._training.passes
        if choice is None:
            objection.add_on_all_ranks("the script stepped without a pass that DDP syncs")
        if choice is None or self._training.steps >= COUNTED_STEPS or passes <= self._announced_for:
            return
        self._announced_for = passes
        is_exact = self._needs_count and self._rank.sizing.fixed
        if is_exact and (meant := self._for_passes(passes)) and meant.accum != choice.accum:
            why = f"the script makes {passes} passes in a step, which its first did not show"
            self._rank.stop(
                why, "Give --accum K to multiply them, or --accum off.", "the batch cannot be met"
            )
        notes = [_NOTE] if choice.accum > 1 else []
        if self._passes_wanted:
            self._announcer.announce(Choice(choice.accum * passes, choice.why), 1, None, passes, *notes)
        else:
            # Where it syncs in each of several passes, the prediction does not cover it.
            timing = self._timing if passes == self._chosen_for else None
            self._announcer.announce(choice, passes, timing, 1, *notes)

    def begin_batch(self) -> None:
        """Applies a change of k. The accumulator calls this when it holds no gradients."""
        if change := self._controller.begin_batch():
            self._announcer.announce_change(change)
        # A run that has never left k = 1 leaves no trace in its checkpoints.
        state = self._controller.growth
        if self._controller.follows_noise and state.changed_at and state is not self._saved:
            self._saved = state
            for optimizer in self._training.optimizers:
                optimizer.param_groups[0][STATE_KEY] = asdict(state)

    def turn_off(self) -> None:
        was_merging = self._controller.accum > 1
        self._choice = Choice(1, "since the script's steps cannot be merged")
        self._controller.set_once(1)
        for optimizer in self._training.optimizers:
            optimizer.param_groups[0].pop(STATE_KEY, None)
        if was_merging:
            self._announcer.note_turned_off()
