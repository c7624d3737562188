"""Moves k, and with it the learning rate, as a run's gradient grows noisier. All ranks do so alike."""

import math
from dataclasses import dataclass, replace

from rigd.costmodel import batchplan, noise
from rigd.costmodel.batchplan import Choice, Sizing
from rigd.costmodel.noise import Noise
from rigd.costmodel.steptime import Timing

FIRST_CHANGE = 48  # A new model's gradient looks noisy, and yet needs each of so many first steps.
PLATEAU_STEPS = 32  # The loss's slope counts as at least this, divided by the steps so far.
REVIEW_EVERY = 8
RAREST_CHANGE = 16  # k then rests for this part of the steps so far.
MARGIN = 1.5  # k is lowered only if it would be too large even with this much more noise and sync time.
RATE_SLACK = 1.15
REST_STEPS = 24  # While k is far from growing, so many steps go unmeasured after each review.
# The loss's trend is the difference between two moving averages, which span these shares of the run so far.
RECENT_SPAN, EARLIER_SPAN = 1 / 8, 1 / 3


@dataclass(frozen=True)
class Growth:
    """Where a run's k stands. It goes into checkpoints, as plain numbers."""

    accum: int = 1  # This is a multiple of the script's own batch.
    gain: float = 1  # The learning rate follows this, by its optimizer's rule.
    steps: int = 0
    changed_at: int = 0
    signal_ratio: float = 0
    readings: int = 0
    own_steps: int = 0  # The steps that the script's own batch would have taken for the same samples.
    lost_steps: float = 0  # How many of own_steps the larger batches have not made up for.
    # Moving averages of the logarithms of the loss and of own_steps. None until a loss has been seen.
    recent_log_loss: float | None = None
    recent_log_steps: float = 0
    earlier_log_loss: float = 0
    earlier_log_steps: float = 0

    @property
    def noise(self) -> Noise:
        return Noise(self.signal_ratio, self.readings)

    @property
    def loss_slope(self) -> float | None:
        """Returns the percentage by which the loss changes in 1% more steps, or None if that is unknown."""
        apart = self.recent_log_steps - self.earlier_log_steps
        if self.recent_log_loss is None or apart <= 0:
            return None
        return abs(self.recent_log_loss - self.earlier_log_loss) / apart

    @property
    def lost_share(self) -> float:
        """Returns the share of their progress that the next steps may lose.

        A new model's loss often starts on a plateau, so a flat loss is trusted only as the run goes on. A run
        whose loss has become steeper may have lost too much already, and then makes up for that.
        """
        own_steps = max(self.own_steps, self.steps, 1)
        slope = noise.ASSUMED_LOSS_SLOPE if self.loss_slope is None else self.loss_slope
        affordable = noise.affordable_share(max(slope, PLATEAU_STEPS / own_steps))
        excess = max(0, self.lost_steps / own_steps - affordable)
        return max(0, affordable - excess)

    def after(self, steps: int, seen: Noise, loss: float | None = None) -> "Growth":
        """Takes in some steps at the present k. `loss` is their mean training loss, if it is known."""
        own_steps = steps * self.accum
        grown = replace(
            self,
            steps=self.steps + steps,
            signal_ratio=seen.signal_ratio,
            readings=seen.readings,
            own_steps=max(self.own_steps, self.steps) + own_steps,  # An older checkpoint has only `steps`.
            lost_steps=self.lost_steps + own_steps - steps * self.gain,
        )
        return grown._with_loss(loss, own_steps) if steps and loss is not None else grown

    def _with_loss(self, loss: float, own_steps: int) -> "Growth":
        if not math.isfinite(loss):
            return self
        if loss <= 0:  # A percentage of such a loss means nothing.
            return replace(self, recent_log_loss=None)
        log_loss, log_steps = math.log(loss), math.log(self.own_steps - own_steps / 2)

        def moved(average: float, value: float, span: float) -> float:
            weight = 1 - (1 - own_steps / self.own_steps) ** (1 / span)
            return value if self.recent_log_loss is None else average + weight * (value - average)

        return replace(
            self,
            recent_log_loss=moved(self.recent_log_loss or 0, log_loss, RECENT_SPAN),
            recent_log_steps=moved(self.recent_log_steps, log_steps, RECENT_SPAN),
            earlier_log_loss=moved(self.earlier_log_loss, log_loss, EARLIER_SPAN),
            earlier_log_steps=moved(self.earlier_log_steps, log_steps, EARLIER_SPAN),
        )

    def at(self, accum: int, own_batch: int) -> "Growth":
        gain = noise.gain(self.noise.scale(own_batch) or 0, own_batch, own_batch * accum)
        return replace(self, accum=accum, gain=gain, changed_at=self.steps)

    def can_skip_readings(self, own_batch: int, timing: Timing) -> bool:
        """Returns True if the next steps need not pay for measuring their noise."""
        scale = self.noise.scale(own_batch)
        if scale is None or self.accum > 1 or self.steps < FIRST_CHANGE:
            return False
        sync_cost = timing.exposed_s / timing.micro_s
        return noise.permitted_accum(scale * MARGIN, own_batch, sync_cost, self.lost_share) == 1

    def review(self, sizing: Sizing, own_batch: int, timing: Timing) -> "tuple[Growth, Choice] | None":
        """Returns what follows, if k or the rate should change. The timing is that of the script's batch."""
        scale = self.noise.scale(own_batch)
        rest = max(REVIEW_EVERY, self.steps // RAREST_CHANGE)
        if scale is None or self.steps < FIRST_CHANGE or self.steps - self.changed_at < rest:
            return None

        def wanted(margin: float) -> Choice:
            slower = replace(timing, allreduce_s=timing.allreduce_s * margin, noise_scale=scale * margin)
            return batchplan.least_needed(sizing, own_batch, slower, self.lost_share)

        choice = wanted(1)
        accum = round(choice.accum)
        if accum > self.accum:
            accum = min(accum, 2 * self.accum)
        elif wanted(MARGIN).accum >= self.accum:
            accum = self.accum
        changed = self.at(accum, own_batch)
        if accum == self.accum and 1 / RATE_SLACK < changed.gain / self.gain < RATE_SLACK:
            return None
        why = choice.why if accum == choice.accum else "as the gradient's noise has changed"
        why = f"on its way to {choice.accum}" if self.accum < accum < choice.accum else why
        return changed, Choice(accum, why)


def opening(sizing: Sizing) -> Choice:
    most = batchplan.most_accum(sizing)
    return Choice(
        1, f"to begin with; it grows, up to {most}, only if the links and the gradient's noise call for it"
    )
