"""Moves k, and with it the learning rate, as a run's gradient grows noisier. All ranks do so alike."""

from dataclasses import dataclass, replace

from rigd.costmodel import batchplan, noise
from rigd.costmodel.batchplan import Choice, Sizing
from rigd.costmodel.noise import Noise
from rigd.costmodel.steptime import Timing

FIRST_CHANGE = 48  # A new model's gradient looks noisy, and yet needs each of so many first steps.
REVIEW_EVERY = 8
RAREST_CHANGE = 16  # k then rests for this part of the steps so far.
MARGIN = 1.5  # k is lowered only if it would be too large even with this much more noise and sync time.
RATE_SLACK = 1.15
REST_STEPS = 24  # While k is far from growing, so many steps go unmeasured after each review.


@dataclass(frozen=True)
class Growth:
    """Where a run's k stands. It goes into checkpoints, as plain numbers."""

    accum: int = 1  # This is a multiple of the script's own batch.
    gain: float = 1  # The learning rate follows this, by its optimizer's rule.
    steps: int = 0
    changed_at: int = 0
    signal_ratio: float = 0
    readings: int = 0

    @property
    def noise(self) -> Noise:
        return Noise(self.signal_ratio, self.readings)

    def after(self, steps: int, seen: Noise) -> "Growth":
        return replace(self, steps=self.steps + steps, signal_ratio=seen.signal_ratio, readings=seen.readings)

    def at(self, accum: int, own_batch: int) -> "Growth":
        gain = noise.gain(self.noise.scale(own_batch) or 0, own_batch, own_batch * accum)
        return replace(self, accum=accum, gain=gain, changed_at=self.steps)

    def can_skip_readings(self, own_batch: int, timing: Timing) -> bool:
        """Returns True if the next steps need not pay for measuring their noise."""
        scale = self.noise.scale(own_batch)
        if scale is None or self.accum > 1 or self.steps < FIRST_CHANGE:
            return False
        return noise.permitted_accum(scale * MARGIN, own_batch, timing.exposed_s / timing.micro_s) == 1

    def review(self, sizing: Sizing, own_batch: int, timing: Timing) -> "tuple[Growth, Choice] | None":
        """Returns what follows, if k or the rate should change. The timing is that of the script's batch."""
        scale = self.noise.scale(own_batch)
        rest = max(REVIEW_EVERY, self.steps // RAREST_CHANGE)
        if scale is None or self.steps < FIRST_CHANGE or self.steps - self.changed_at < rest:
            return None

        def wanted(margin: float) -> Choice:
            slower = replace(timing, allreduce_s=timing.allreduce_s * margin, noise_scale=scale * margin)
            return batchplan.least_needed(sizing, own_batch, slower)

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
