"""Measures an unedited script's gradient noise, and has the controller review k.

A framework or {accum} has its k before it starts. There the noise is only measured, for the next run.
"""

from rigd.costmodel.steptime import Timing
from rigd.runtime.sync import synctimes, torchutil, tuner
from rigd.runtime.sync.accumulation import AccumulationController
from rigd.runtime.sync.adapter import Adapter
from rigd.runtime.sync.tuner import Tuner
from rigd.runtime.unedited.accumulate.objection import Objection
from rigd.runtime.unedited.events import Backward, Listener
from rigd.runtime.unedited.observe.timer import IterationTimer
from rigd.runtime.unedited.training import Training

FEWEST_ITERATIONS, RECENT_ITERATIONS = 4, 32  # The timing for a review rests on between these many.


class NoiseReviewer(Listener):
    def __init__(
        self,
        training: Training,
        controller: AccumulationController,
        timer: IterationTimer,
        its_tuner: Tuner[Adapter] | None,
        objection: Objection | None,
    ) -> None:
        """`objection` is the accumulator's, if rigd merges the script's steps."""
        self._training = training
        self._controller = controller
        self._timer = timer
        self._tuner = its_tuner
        self._objection = objection
        self._is_on = True
        self._steps_in_batch = 0

    def before_backward(self, backward: Backward) -> None:
        if not self._is_on or torchutil.is_capturing():
            return
        if backward.loss is not None and self._controller.follows_noise:
            self._controller.meter.add_loss(backward.loss.reshape(()))
        if backward.ends_synced_pass:
            self._controller.meter.before_sync(self._training.synced_parameters())

    def after_pass(self, backward: Backward) -> None:
        if not backward.ends_synced_pass:
            return
        self._controller.meter.after_sync()
        self._is_on &= not self._training.is_under_join
        if self._is_on and self._controller.meter.is_due and not torchutil.is_capturing():
            self._review()

    def end_step(self) -> None:
        merged_steps = self._controller.accum if self._objection else 1
        self._steps_in_batch = (self._steps_in_batch + 1) % merged_steps
        if self._is_on and not self._steps_in_batch:
            self._controller.meter.end_step(merged_steps * self._own_batch)

    def turn_off(self) -> None:
        self._is_on = False

    @property
    def _own_batch(self) -> int:
        """A run that follows the noise counts in the script's own steps, and any other in micro-batches."""
        passes = 1 if self._controller.follows_noise else self._training.passes
        return self._training.world().size * passes

    def _review(self) -> None:
        world, timing = self._training.world(), None
        if self._objection and self._controller.follows_noise:
            self._objection.poll(world)
            self._is_on = not self._objection.is_agreed
            timing = self._agree_on_timing() if self._is_on else None
        self._controller.review(world, self._own_batch, timing)

    def _agree_on_timing(self) -> Timing | None:
        """Returns the timing of the script's own step, once the way to sync is settled and has been timed."""
        if self._tuner and self._tuner.is_tuning:
            return None
        own = self._timer.wait_for_typical(FEWEST_ITERATIONS, RECENT_ITERATIONS)
        if not all(self._training.world().gather([bool(own and own.syncs)])[0]):
            return None
        assert own
        timed = tuner.agree(self._training.world(), own)
        syncing = (self._tuner and self._tuner.syncing) or synctimes.describe(
            self._training.synced_parameters()
        )
        method = self._tuner.setting.method if self._tuner else None
        return syncing.observed(timed, method, timed.merged_steps * timed.syncs)
