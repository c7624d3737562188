"""Where a run stands: the part of a checkpoint that is rigd's."""

from dataclasses import dataclass, replace

from torch import Tensor

from rigd.base import text
from rigd.costmodel import batchplan, growth
from rigd.costmodel.batchplan import Choice, Sizing
from rigd.costmodel.growth import Growth
from rigd.costmodel.steptime import Timing
from rigd.errors import BadInput
from rigd.runtime.sync import accumulation

FORMAT = 2
READABLE_FORMATS = (1, 2)  # Format 1 has no growth, so its batch stays as it is.


def _kept_window(micro_batches: int, samples: int | None, micro_batch: int | None) -> int:
    """Returns the micro-batches in a step that keep an earlier attempt's global batch.

    The script may have a smaller micro-batch by now, as after running out of memory.
    """
    if not (samples and micro_batch):
        return micro_batches
    if samples % micro_batch:
        raise BadInput(
            f"the earlier attempt's global batch of {samples} is no multiple of {micro_batch}.",
            "Use a micro-batch size that divides it, or start afresh with `rigctl run`.",
        )
    return samples // micro_batch


@dataclass
class Progress:
    seed: int  # It decides the order of the data.
    step: int = 0
    epoch: int = 0
    position: int = 0  # micro-batches of this epoch that are done, over all ranks
    window: int | None = None  # micro-batches in a step, over all ranks; it outlasts a change of cards
    micro_batch: int | None = None  # samples in a micro-batch, if the loader or the user states that
    sampler_state: Tensor | None = None  # the state of a sampler's own generator as this epoch began
    growth: Growth | None = None  # It is set if the window follows the gradient's noise.

    @property
    def own_batch(self) -> int | None:
        """Returns the window before it grew, if it follows the noise."""
        return self.window // self.growth.accum if self.window and self.growth else None

    def grow(self, grown: Growth) -> None:
        assert self.own_batch
        self.window, self.growth = self.own_batch * grown.accum, grown

    def next_epoch(self) -> None:
        self.epoch += 1
        self.position = 0

    def recount(self, micro_batch: int | None) -> None:
        """Keeps the global batch and the place in the data when the micro-batch size has changed."""
        before, self.micro_batch = self.micro_batch, micro_batch
        if not (self.window and before and micro_batch) or before == micro_batch:
            return
        if self.growth:  # The noise is counted in micro-batches.
            self.growth = replace(self.growth, signal_ratio=self.growth.signal_ratio * micro_batch / before)
        samples = (self.own_batch or self.window) * before
        if samples % micro_batch or self.position * before % micro_batch:
            raise BadInput(
                f"the checkpoint's global batch of {samples} is no multiple of {micro_batch}.",
                f"Use its micro-batch size of {before}, or one that divides it.",
            )
        self.window = self.window * before // micro_batch
        self.position = self.position * before // micro_batch

    def choose(
        self,
        sizing: Sizing,
        ranks: int,
        timing: Timing,
        kept: tuple[int, int | None] | None,
        kept_grows: bool = False,
    ) -> Choice:
        """Chooses k. A checkpoint's batch is kept, unless the user now explicitly asks for another.

        `kept` is a step of the job's earlier attempt, in micro-batches and samples, which outranks both.
        """
        if kept:
            self.growth = (self.growth or Growth()) if kept_grows else None
            self.window = _kept_window(*kept, sizing.micro_batch) * (self.growth.accum if self.growth else 1)
        elif self.growth and not sizing.follows_noise:
            self.growth, self.window = None, self.window if sizing.fixed else None
        if self.growth and self.own_batch:
            self.grow(accumulation.resumed(self.growth, sizing, self.own_batch))
        if self.window and (kept or not sizing.fixed):
            whole, rest = divmod(self.window, ranks)
            whose = "earlier attempt's" if kept else "checkpoint's"
            return Choice(self.window / ranks if rest else whole, f"to keep the {whose} global batch")
        if sizing.follows_noise and ranks > 1:
            self.window, self.growth = ranks, Growth()
            return growth.opening(sizing)
        choice = batchplan.choose_accum(sizing, ranks, timing)
        if choice is None:
            raise BadInput("the samples in a micro-batch cannot be counted.", "Pass micro_batch= to Loop.")
        window, self.window = self.window, round(choice.accum * ranks)
        if window and window != self.window:
            before = text.counted(window, "micro-batch", "micro-batches")
            return replace(choice, why=f"{choice.why}, which changes the checkpoint's {before} a step")
        return choice
