"""How noisy a gradient is, and so how large a batch pays. Batches count micro-batches, over all ranks.

The noise scale is the batch at which a gradient's noise has as much power as its signal (McCandlish et al.,
2018). Far below it, twice the batch makes twice the progress in a step. Far above it, none more.
"""

import math
from dataclasses import dataclass

MOST_LOSS_RISE = 0.03  # How much higher than the script's own a run's loss may be on the same samples.
ASSUMED_LOSS_SLOPE = 0.25  # Used where the loss has not been followed; see Growth.loss_slope.
MOST_LOST_SHARE = 0.2  # However flat the loss is, a step loses at most this share of its samples' progress.
LEAST_SPEEDUP = 1.1  # The model is too rough to promise a smaller gain in the time to a loss.
FEWEST_AVERAGED, MOST_AVERAGED = 16, 1000  # Between these, an average spans an eighth of the readings so far.
DOUBT = 0.1  # One reading shows a noise scale of at most its batch over this.


@dataclass(frozen=True)
class Noise:
    """A moving average of signal over noise. Averaging that, and not its inverse, errs towards a small k."""

    signal_ratio: float = 0
    readings: int = 0

    def with_reading(
        self, mean_power: float, spread: float, ranks: int, batch: int, unevenness: float = 1
    ) -> "Noise":
        """Takes in one step. It passes over one that overflowed, or in which a single rank had data.

        `mean_power` is the squared norm of the averaged gradient, and `spread` is how much more that of a
        rank's own is, on average. `unevenness` is the mean square of the ranks' weights in the average.
        """
        if not (0 < mean_power < math.inf and math.isfinite(spread) and ranks > unevenness):
            return self
        signal = ((ranks - 1) * mean_power - spread) / (ranks - unevenness)
        noise = batch * (mean_power - signal)
        ratio = max(signal / noise, -1 / batch) if noise > max(signal, 0) else 1
        count = self.readings + 1
        span = min(count, max(FEWEST_AVERAGED, min(count // 8, MOST_AVERAGED)))
        return Noise(self.signal_ratio + (ratio - self.signal_ratio) / span, count)

    def scale(self, batch: int) -> float | None:
        if not self.readings:
            return None
        return 1 / (max(self.signal_ratio, 0) + DOUBT / batch / math.sqrt(self.readings))


def gain(noise_scale: float, own_batch: float, batch: float) -> float:
    """Returns how many steps at the script's own batch one step at this batch is worth."""
    return (1 + noise_scale / own_batch) / (1 + noise_scale / batch)


def affordable_share(loss_slope: float = ASSUMED_LOSS_SLOPE) -> float:
    """Returns the share of its progress that a run can lose before its loss is MOST_LOSS_RISE higher.

    The loss is taken to fall as `progress ** -loss_slope`.
    """
    return min(MOST_LOST_SHARE, 1 - math.pow(1 + MOST_LOSS_RISE, -1 / loss_slope))


def permitted_accum(
    noise_scale: float, own_batch: float, sync_cost: float, lost_share: float | None = None
) -> int:
    """Returns the largest multiple of the script's own batch that pays.

    `sync_cost` is the time that a sync adds, over the time of that batch. Progress in a second peaks at the
    first bound. The second keeps each sample from losing more than `lost_share` of its progress.
    """
    relative = noise_scale / own_batch
    kept = 1 - (affordable_share() if lost_share is None else lost_share)
    quickest = round(math.sqrt(sync_cost * relative))
    accum = max(1, min(quickest, math.floor((1 + relative) / kept - relative)))
    speedup = gain(noise_scale, own_batch, own_batch * accum) * (1 + sync_cost) / (accum + sync_cost)
    return accum if speedup >= LEAST_SPEEDUP else 1
