"""Ends a job of `rigctl plan --measure` once it has made enough steps to size later runs."""

import time

from rigd.runtime import job
from rigd.runtime.unedited.events import Listener
from rigd.runtime.unedited.observe.reporter import Reporter
from rigd.runtime.unedited.observe.timer import IterationTimer
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training

ITERATIONS = 25  # The gradient's noise is read in the iteration after every eighth.
SETTLE_S = 0.5  # Ranks on other machines have to leave the barrier before those here are killed.


class StepLimit(Listener):
    def __init__(self, rank: Rank, training: Training, timer: IterationTimer, reporter: Reporter) -> None:
        self._rank = rank
        self._training = training
        self._timer = timer
        self._reporter = reporter

    def end_cycle(self, is_new: bool) -> None:
        if self._timer.count >= ITERATIONS:
            self._rank.expect_update(None)
            self._timer.wait()
            self._reporter.write()
            self._training.world().barrier()
            time.sleep(SETTLE_S)
            job.halt(self._rank.brief, "measured")
