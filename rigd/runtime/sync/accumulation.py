"""The one controller of k and the learning rate, for rigd.train, plain loops and frameworks alike.

k is either set once, or follows the gradient's noise during the run. The rules are pure functions in
costmodel/. This file measures what they need, and holds the result.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch.optim import Optimizer

from rigd.costmodel import batchplan, growth, noise
from rigd.costmodel.batchplan import Choice, Sizing
from rigd.costmodel.growth import Growth
from rigd.costmodel.steptime import Timing
from rigd.runtime.sync.noise import NoiseMeter
from rigd.runtime.sync.rates import Rates
from rigd.runtime.sync.torchutil import World

# The noise of every review is kept up to this many, and after that one review in this many steps.
FIRST_SCALES_KEPT, THEN_EVERY_STEPS = 64, 256


@dataclass(frozen=True)
class Change:
    choice: Choice
    growth: Growth
    timing: Timing  # of the script's own batch


def resumed(saved: Growth, sizing: Sizing, own_batch: int) -> Growth:
    """Returns a checkpoint's state within this run's --max-accum."""
    most = batchplan.most_accum(sizing)
    return saved.at(most, own_batch) if saved.accum > most else saved


class AccumulationController:
    """Has the same state on every rank. `own_batch` is always the micro-batches of all ranks at k = 1."""

    def __init__(self, sizing: Sizing, steps_model: Callable[[Optimizer], bool] = lambda _: True) -> None:
        """`steps_model` picks the optimizers whose learning rate follows k."""
        self.accum = 1  # k
        self.follows_noise = False  # True while k may still change
        self.growth = Growth()
        self.meter = NoiseMeter()
        self._sizing = sizing
        self._steps_model = steps_model
        self._rates = Rates()
        self._agreed: Change | None = None
        self._noise_scales: list[float] = []

    @property
    def rate_gain(self) -> float:
        return self._rates.gain

    @property
    def noise_scale(self) -> float | None:
        """Returns the median noise of a run whose k is set once. It sizes the script's next run."""
        scales = sorted(self._noise_scales)
        return scales[(len(scales) - 1) // 2] if scales else None

    def set_once(self, accum: int, rate_gain: float = 1) -> None:
        self.follows_noise, self._agreed = False, None
        self._set(accum, rate_gain)

    def set_once_for_noise(self, accum: int, own_accum: int, ranks: int, noise_scale: float) -> None:
        """Sets a k that an earlier run's noise has permitted, with the learning rate that goes with it."""
        self.set_once(accum, noise.gain(noise_scale, own_accum * ranks, accum * ranks))

    def follow_noise(self, state: Growth) -> None:
        self.follows_noise, self.growth = True, state
        self._set(state.accum, state.gain)

    def review(self, world: World, own_batch: int, timing: Timing | None) -> None:
        """Reads the noise, and decides k for the next batch. All ranks call it once `meter.is_due`."""
        steps = self.meter.unread_steps
        seen, loss, is_finite = self.meter.read(world, self.growth.noise)
        self.growth = self.growth.after(steps, seen, loss)
        if not is_finite:  # The noise that was measured earlier says nothing about a run that has gone NaN.
            return
        if not self.follows_noise:
            self._keep_noise_scale(self.growth.noise.scale(own_batch))
        elif timing and not self._agreed:
            if found := self.growth.review(self._sizing, own_batch, timing):
                self._agreed = Change(found[1], found[0], timing)
            links_are_fast = self.accum == 1 == batchplan.least_needed(self._sizing, own_batch, timing).accum
            may_rest = not (self.meter.rests or found) and self.growth.can_skip_readings(own_batch, timing)
            self.meter.rests = links_are_fast or may_rest

    def begin_batch(self) -> Change | None:
        """Applies the change that a review has decided on, if any. No gradients may be accumulated yet."""
        self._rates.restore()
        change, self._agreed = self._agreed, None
        if change:
            self.follow_noise(change.growth)
        return change

    def close(self) -> None:
        self._rates.detach()

    def _set(self, accum: int, rate_gain: float) -> None:
        self.accum, self._rates.gain = accum, rate_gain
        if rate_gain != 1:
            self._rates.attach(self._steps_model)

    def _keep_noise_scale(self, scale: float | None) -> None:
        is_sampled = self.growth.steps % THEN_EVERY_STEPS < growth.REVIEW_EVERY
        if scale is not None and (len(self._noise_scales) < FIRST_SCALES_KEPT or is_sampled):
            self._noise_scales.append(scale)
