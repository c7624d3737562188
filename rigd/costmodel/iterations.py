"""Timed iterations of a training script, and the speed-up that they show.

An iteration is the script's whole cycle, with all its models and optimizers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from rigd.costmodel.traffic import Traffic

MOST_TIMED = 6  # A setting is timed for at most this many iterations, and for fewer if they agree:
AGREEMENT = {2: 1.02, 3: 1.1}  # this many iterations, of which the slowest is within this factor
SAMPLES_KEPT = 16


@dataclass(frozen=True)
class Iteration:
    seconds: float
    backward_s: float  # without the wait
    waited_s: float  # for all-reduces and for slower ranks
    passes: int = 1  # forward and backward passes
    syncs: int = 1  # all-reduces of a model for each of its updates
    merged_steps: int = 1  # how many of the script's own iterations --accum has made into this one
    asked_bytes: int = 1  # the gradients that the script asked DDP to sync
    synced_bytes: int = 1  # the gradients that DDP did sync, before compression
    traffic: Traffic | None = None  # Without DDP it is counted, and the two fields above are its totals.


def median(iterations: Sequence[Iteration]) -> Iteration:
    return sorted(iterations, key=lambda each: each.seconds)[(len(iterations) - 1) // 2]


def typical(iterations: Sequence[Iteration]) -> Iteration:
    """Returns the mean of the usual iterations, without those that have other passes or a long pause."""
    middle = median(iterations)
    usual = [each for each in iterations if each.passes == middle.passes]
    usual = [each for each in usual if each.seconds <= 2 * middle.seconds]
    means_s = {
        key: sum(getattr(each, key) for each in usual) / len(usual)
        for key in ("seconds", "backward_s", "waited_s")
    }
    # One with an evaluation can take the usual time, but it does not send the usual bytes.
    by_bytes = sorted(usual, key=lambda each: each.synced_bytes)[(len(usual) - 1) // 2]
    return Iteration(**{**vars(by_bytes), **means_s})


@dataclass
class Tally:
    """The iterations that have run with one setting: the first few in full, and the totals of all."""

    samples: list[Iteration] = field(default_factory=list)
    count: int = 0
    seconds: float = 0
    asked_bytes: int = 0
    synced_bytes: int = 0

    def add(self, iteration: Iteration) -> None:
        if len(self.samples) < SAMPLES_KEPT:
            self.samples.append(iteration)
        self.count += 1
        self.seconds += iteration.seconds
        self.asked_bytes += iteration.asked_bytes
        self.synced_bytes += iteration.synced_bytes

    @property
    def is_conclusive(self) -> bool:
        times_s = sorted(each.seconds for each in self.samples)
        return len(times_s) >= MOST_TIMED or any(
            slowest_s <= factor * quickest_s
            for count, factor in AGREEMENT.items()
            for quickest_s, slowest_s in zip(times_s, times_s[count - 1 :], strict=False)
        )


@dataclass(frozen=True)
class Gain:
    iteration_s: float
    plain_iteration_s: float
    iterations: int = 1  # how many have run with the setting, which leaves out the timing of others

    def __post_init__(self) -> None:
        if not all(1e-9 < each_s < math.inf for each_s in (self.iteration_s, self.plain_iteration_s)):
            raise ValueError("an impossible gain")  # It can come from a file that the user can write.

    @property
    def speedup(self) -> float:
        return self.plain_iteration_s / self.iteration_s


def measure_gain(plain: Tally, tuned: Tally, sent_share: float) -> Gain | None:
    """Compares the run under a setting with the plain iterations, or returns None if they are not alike.

    The saving is the difference between the two median iterations. It is added to the time of the whole run,
    so that evaluation and checkpoints count on both sides, as they do on a clock. An iteration with fewer
    passes, as at the end of an epoch, saves in proportion to the bytes that it keeps off the link.
    """
    before = median(plain.samples)
    # Counted traffic includes the few bytes with which the ranks agree on their settings.
    alike = [
        each for each in tuned.samples if math.isclose(each.asked_bytes, before.asked_bytes, rel_tol=0.01)
    ]
    if not alike:
        return None
    after = median(alike)
    sent_share = 1 if after.traffic else sent_share
    avoided_bytes = after.asked_bytes - sent_share * after.synced_bytes
    all_avoided_bytes = tuned.asked_bytes - sent_share * tuned.synced_bytes
    savings = all_avoided_bytes / avoided_bytes if avoided_bytes > 0 else tuned.count
    plain_s = tuned.seconds + savings * (before.seconds - after.seconds)
    return Gain(tuned.seconds / tuned.count, plain_s / tuned.count, tuned.count) if plain_s > 0 else None
