"""Connects the tuner to an unedited script, for --fast and --compress."""

from collections.abc import Callable

from rigd.costmodel.steptime import Timing
from rigd.runtime.sync import ddp, torchutil
from rigd.runtime.sync.adapter import Adapter
from rigd.runtime.sync.tuner import Tuner
from rigd.runtime.unedited.events import Backward, Listener
from rigd.runtime.unedited.observe.timer import IterationTimer
from rigd.runtime.unedited.training import Training


class TunerDriver(Listener):
    def __init__(
        self,
        training: Training,
        tuner: Tuner[Adapter],
        timer: IterationTimer,
        can_drop_syncs: Callable[[], bool],
    ) -> None:
        self._training = training
        self._tuner = tuner
        self._timer = timer
        self._can_drop_syncs = can_drop_syncs
        self._is_off = False
        timer.on_iteration = tuner.record

    def end_cycle(self, is_new: bool) -> None:
        if self._is_off:
            return
        before = self._tuner.setting
        if is_new:
            self._tuner.restart()
        elif self._timer.has_just_ended:
            if self._tuner.is_tuning:
                self._timer.wait()
            self._tuner.review(self._training.world(), self._can_drop_syncs())
        if is_new or self._tuner.setting != before:
            self._timer.restart()

    def turn_off(self) -> None:
        self._is_off = True
        self._tuner.turn_off()


class DdpDriver(TunerDriver):
    def predict(self, timing: Timing) -> Timing:
        self._add_models()
        return self._tuner.predict(timing)

    def before_backward(self, backward: Backward) -> None:
        """Every rank is sure to come to a sync, which a forward call alone does not promise."""
        if not backward.ends_synced_pass or self._is_off:
            return
        if self._training.is_under_join:  # The script may enter join() after its first steps.
            self._is_off = True
            self._tuner.turn_off(f"Compression is left out, since {ddp.UNDER_JOIN}.")
        else:
            self._add_models()

    def _add_models(self) -> None:
        if not torchutil.is_capturing():
            self._tuner.add_models(
                {model: state.parameters for model, state in self._training.models.items()}
            )
