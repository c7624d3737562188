"""Measures an unedited script's gradient noise for --accum auto, and lets its k and learning rate follow.

A framework or {accum} has its k before it starts. There the noise is only measured, for the next run.
"""

from dataclasses import asdict, replace

from rigd.costmodel import batchplan, growth
from rigd.costmodel.batchplan import Choice
from rigd.costmodel.growth import Growth
from rigd.costmodel.steptime import Timing
from rigd.runtime.sync import internals, rates, torchutil
from rigd.runtime.sync.noise import NoiseMeter
from rigd.runtime.unedited import hooks, sizing
from rigd.runtime.unedited.observer import Observer
from rigd.runtime.unedited.state import RankState

# The run's Growth is kept under this key of its optimizers' first groups, and so goes into its checkpoints.
STATE_KEY = "rigd_accum"


class Growing:
    def __init__(self, rank: RankState, observer: Observer) -> None:
        self._rank = rank
        self._observer = observer
        self._meter = NoiseMeter()
        self._growth = Growth()
        self._change: tuple[Choice, Timing] | None = None  # It is agreed, and begins with the next batch.
        self._scales: list[float] = []
        self._is_on = False
        self._merged = 0

    def begin(self) -> None:
        rank = self._rank
        self._is_on = rank.parallelism == "ddp" and rank.size > 1
        rank.exchanges |= self._is_on
        rank.noise_scale = rank.brief["noise_scale"]

    def open(self) -> Choice:
        """Returns the first k of a script whose steps rigd merges: 1, or the one in its checkpoint."""
        rank = self._rank
        rank.may_grow, rank.noise_scale = True, None
        hooks.around_step(rank.rates.before_step, rank.rates.after_step)
        groups = (optimizer.param_groups[0] for optimizer in rank.optimizers if optimizer.param_groups)
        saved = next(filter(None, (group.get(STATE_KEY) for group in groups)), None)
        if not saved:
            return growth.opening(rank.sizing)
        self._growth, most = Growth(**saved), batchplan.most_accum(rank.sizing)
        if self._growth.accum > most:
            self._growth = self._growth.at(most, rank.size)
        rank.rates.gain = self._growth.gain
        return Choice(self._growth.accum, "as in the checkpoint")

    def before_sync(self) -> None:
        if self._is_on and not torchutil.is_capturing():
            self._meter.before_sync(self._rank.synced_parameters())

    def after_sync(self) -> None:
        rank = self._rank
        self._meter.after_sync()
        if any(map(internals.is_under_join, rank.models)):  # Some ranks may have left already.
            self._is_on = False
        if self._is_on and self._meter.is_due and not torchutil.is_capturing():
            self._review()

    def end_step(self) -> None:
        rank = self._rank
        self._merged = (self._merged + 1) % rank.merged_steps
        if self._is_on and not self._merged:
            self._meter.end_step(rank.size * rank.merged_steps * (1 if rank.may_grow else rank.passes))

    def _review(self) -> None:
        rank, steps = self._rank, self._meter.unread_steps
        self._growth = self._growth.after(steps, self._meter.read(rank.world(), self._growth.noise))
        if not rank.may_grow:
            self._remember(self._growth.noise.scale(rank.size * rank.passes))
            return
        if any(rank.world().gather([bool(rank.stays_at_one or rank.reads_gradients_unguarded)])[0]):
            rank.stay_at_one("the script uses .grad without allowing for None")
            self._is_on = False
        elif paced := self._observer.agree_on_pace():
            timing = paced.timing(paced.merged)
            # Where the links are fast enough, the noise decides nothing.
            needed = batchplan.least_needed(rank.sizing, rank.size, timing).accum
            is_moot = needed == rank.merged_steps == 1
            if not self._change and (found := self._growth.review(rank.sizing, rank.size, timing)):
                self._growth, self._change = found[0], (found[1], timing)
                rank.grows_next = True
            may_rest = not self._meter.rests and self._growth.can_skip_readings(rank.size, timing)
            self._meter.rests = is_moot or may_rest
        if not self._change:
            self._save()

    def _remember(self, scale: float | None) -> None:
        """Keeps the run's median, since the next run has one k from its start to its end."""
        if scale is not None and (len(self._scales) < 64 or self._growth.steps % 256 < growth.REVIEW_EVERY):
            self._scales.append(scale)
            self._rank.noise_scale = sorted(self._scales)[(len(self._scales) - 1) // 2]

    def begin_batch(self) -> None:
        """Makes an agreed change. The accumulator calls this when it holds no gradients."""
        rank = self._rank
        rank.rates.restore()
        if not self._change:
            return
        (choice, timing), self._change, rank.grows_next = self._change, None, False
        if choice.accum != rank.merged_steps:
            self._observer.start_afresh()
        rank.merged_steps, rank.rates.gain, self._merged = round(choice.accum), self._growth.gain, 0
        self._save()
        since = replace(choice, why=f"from the script's step {rank.steps + 1:,} on: {choice.why}")
        sizing.announce_change(rank, since, timing, rates.describe(rank.optimizers, self._growth.gain))

    def _save(self) -> None:
        if self._growth.changed_at:  # A run that has never left k = 1 leaves no trace in its checkpoints.
            for optimizer in self._rank.optimizers:
                optimizer.param_groups[0][STATE_KEY] = asdict(self._growth)
