"""A measuring run: it times the model for a script that needs k before it starts, and then ends the job.

The job ends inside its first optimizer step, before the script can save or log anything that it has learnt.
"""

import os
import time
from dataclasses import replace
from typing import Any, NoReturn

from rigd.runtime import jobfiles
from rigd.runtime.ddp import job
from rigd.runtime.unedited.growing import Growing
from rigd.runtime.unedited.observer import Observer
from rigd.runtime.unedited.state import RankState
from rigd.runtime.unedited.timing import time_model

MOST_PASSES = 512  # The run ends after these, for a script that has no optimizer to end its step.
SETTLE_S = 0.5  # Ranks on other machines have to leave the barrier before those here are killed.


class MeasuringRun:
    def __init__(self, rank: RankState, observer: Observer, growing: Growing | None) -> None:
        self._growing = growing
        self._rank = rank
        self._observer = observer

    def begin(self) -> None:
        if not self._rank.measuring and jobfiles.JOURNAL_VARIABLE in os.environ:
            from rigd.runtime.unedited import journal

            journal.stop()

    def before_forward(self, model: Any, args: Any, kwargs: Any) -> None:
        rank = self._rank
        if rank.measuring and rank.trial is None and rank.uses_ddp:
            rank.trial = time_model(rank, model, args, kwargs)

    def after_backward(self) -> None:
        if self._rank.measuring and self._rank.backwards >= MOST_PASSES:
            self._leave()

    def end_step(self) -> None:
        rank, filled = self._rank, self._rank.brief["filled_accum"]
        if rank.measuring:
            if rank.trial and filled and rank.passes * rank.size == filled:
                rank.trial = replace(rank.trial, accum_is_total=True)
            if rank.trial and self._growing and rank.size > 1:
                rank.trial = replace(rank.trial, noise_scale=self._growing.first_noise_scale())
            self._leave()

    def _leave(self) -> NoReturn:
        self._rank.expect_update(None)
        self._observer.write()
        self._rank.world().barrier()
        time.sleep(SETTLE_S)
        job.halt(self._rank.brief, "measured")
