"""Ends a job of `rigctl plan --measure` once it has made enough steps to size later runs."""

import time
from typing import NoReturn

from rigd.runtime import job
from rigd.runtime.unedited.observer import Observer
from rigd.runtime.unedited.state import RankState

OPTIMIZER_STEPS = 25  # The gradient's noise is read in the step after every eighth.
MOST_BACKWARD_CALLS = 512  # Ends a script that has no optimizer to end its steps.
SETTLE_S = 0.5  # Ranks on other machines have to leave the barrier before those here are killed.


class StepLimit:
    def __init__(self, rank: RankState, observer: Observer) -> None:
        self._rank = rank
        self._observer = observer

    def after_backward(self) -> None:
        rank = self._rank
        if rank.brief["measure"] and not rank.optimizers and rank.backwards >= MOST_BACKWARD_CALLS:
            self._stop()

    def end_step(self) -> None:
        rank = self._rank
        if rank.brief["measure"] and rank.steps + 1 >= OPTIMIZER_STEPS * rank.merged_steps:
            self._stop()

    def _stop(self) -> NoReturn:
        self._rank.expect_update(None)
        self._observer.write()
        self._rank.world().barrier()
        time.sleep(SETTLE_S)
        job.halt(self._rank.brief, "measured")
