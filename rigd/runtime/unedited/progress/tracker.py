"""Keeps a rank's step, total and loss up to date, and notices a run that has gone NaN."""

import math
import time
from collections import deque
from typing import NamedTuple

from rigd.runtime import job
from rigd.runtime.reports import RankProgress
from rigd.runtime.sync import ownership, torchutil
from rigd.runtime.sync.torchutil import Mark, World
from rigd.runtime.unedited.events import Backward, Listener
from rigd.runtime.unedited.progress import bars, loss
from rigd.runtime.unedited.progress.history import History
from rigd.runtime.unedited.progress.loss import BackwardLoss, Fetched
from rigd.runtime.unedited.progress.trainers import Place, Trainers
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training

MOST_BACKWARD_CALLS = 4096  # in one step, for a script that never steps
# GradScaler skips a step whose loss has overflowed, so the weights stay finite. A run that has had no finite
# loss for this many steps is lost all the same.
MOST_STEPS_WITHOUT_LOSS = 50


class _Step(NamedTuple):
    number: int
    at_s: float
    calls: list[BackwardLoss]
    are_shares: bool
    fetched: Mark


class ProgressTracker(Listener):
    """A step is one cycle of the script's optimizers. Its loss is that of the optimizer that steps last."""

    def __init__(self, rank: Rank, training: Training) -> None:
        self.trainers = Trainers()
        self.history = History()
        self._rank = rank
        self._training = training
        self._world: World | None = None
        self._bars = bars.BarWatch()
        self._own_steps = self._earlier_steps = 0
        self._place = Place(0, None, None)
        self._calls: list[BackwardLoss] = []
        self._stepped_calls: list[BackwardLoss] = []
        self._usual_calls = 0
        self._pending: deque[_Step] = deque()
        self._loss: float | None = None
        self._not_finite_since: int | None = None
        self._largest_weight: tuple[Fetched, Mark] | None = None
        self._nan_step: int | None = None

    @property
    def progress(self) -> RankProgress | None:
        step, total, source = self._place
        if not step:
            return None
        total = total if total and total >= step else None
        last_loss = self._loss if self._loss is not None and math.isfinite(self._loss) else None
        return RankProgress(
            step,
            total,
            source if total else None,
            last_loss,
            self.history.step_s,
            self._nan_step,
            self._earlier_steps,
        )

    def before_backward(self, backward: Backward) -> None:
        if backward.loss is None or len(self._calls) >= MOST_BACKWARD_CALLS or torchutil.is_capturing():
            return
        if not ownership.is_loop_claimed() and (call := loss.read(backward.loss)):
            self._world = self._world or World(backward.loss.device)
            self._calls.append(call)

    def end_step(self) -> None:
        self._stepped_calls, self._calls = self._calls, []

    def end_cycle(self, is_new: bool) -> None:
        if torchutil.is_capturing():
            return
        self._own_steps += 1
        self._place = self._find_place()
        calls, self._stepped_calls = self._stepped_calls, []
        if of_loop := ownership.latest_step():
            calls = [BackwardLoss(of_loop.loss, [])]
        mark = self._world.mark() if self._world else None
        # Trainer's models divide each loss by the tokens of the whole step.
        self._pending.append(
            _Step(self._place.step, time.monotonic(), calls, self._place.source == "Trainer", mark)
        )
        self.collect()

    def _find_place(self) -> Place:
        if place := self.trainers.find_place():
            return place
        earlier_steps, total = self._bars.observe(self._own_steps, bars.open_bars())
        if not (of_loop := ownership.latest_step()):
            self._earlier_steps = earlier_steps
            return Place(earlier_steps + self._own_steps, total, "tqdm")
        if total and not of_loop.is_total_given:
            return Place(of_loop.number, of_loop.number + total - earlier_steps - self._own_steps, "tqdm")
        return Place(of_loop.number, of_loop.total, "rigd.train" if of_loop.is_total_given else "epoch")

    def collect(self) -> None:
        """Takes in the steps whose losses have arrived from the card."""
        while self._pending and self._has_passed(self._pending[0].fetched):
            step = self._pending.popleft()
            self._usual_calls = max(self._usual_calls, len(step.calls))
            self._loss = loss.of_step(step.calls, self._usual_calls, step.are_shares) if step.calls else None
            self.history.add(step.number, step.at_s, self._loss)
            if self._loss is not None:
                self._watch_for_nan(step.number, self._loss)
        if self._largest_weight and self._has_passed(self._largest_weight[1]):
            (largest, _), self._largest_weight = self._largest_weight, None
            if not math.isfinite(largest):
                self._report_nan("and so are the weights")

    def _has_passed(self, mark: Mark) -> bool:
        return self._world is None or mark is None or self._world.has_passed(mark)

    def _watch_for_nan(self, step: int, step_loss: float) -> None:
        if math.isfinite(step_loss):
            self._not_finite_since = self._nan_step = self._largest_weight = None
            return
        self._not_finite_since = self._not_finite_since or step
        if step - self._not_finite_since >= MOST_STEPS_WITHOUT_LOSS:
            self._report_nan(f"for {MOST_STEPS_WITHOUT_LOSS} steps in a row")
        elif not (self._nan_step or self._largest_weight):
            world = self._world = self._world or self._training.world()
            largest = loss.fetch_largest_weight(self._training.stepped_parameters(), world.device)
            self._largest_weight = largest, world.mark()

    def _report_nan(self, evidence: str) -> None:
        if not self._nan_step:
            self._nan_step = self._not_finite_since
            line = f"Warning: the loss is NaN or infinite since step {self._nan_step:,}, {evidence}."
            job.say_once(self._rank.brief, "nan", f"{line} The job runs on.")
