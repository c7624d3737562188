"""Names the parts of each pass for profilers, and records torch's trace of a few steps."""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from rigd.runtime.unedited import process
from rigd.runtime.unedited.events import Backward, Forward, Listener
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training

FIRST_STEP = 2  # the first optimizer step that is traced, counting from 0
STEPS = 3
MOST_SCRIPT_STEPS = 64  # This bounds the trace where several steps are merged into one.


class Profiler(Listener):
    def __init__(self, rank: Rank, training: Training, merged_steps: Callable[[], int]) -> None:
        self._rank = rank
        self._training = training
        self._merged_steps = merged_steps
        self._marking = rank.brief["mark_ranges"]
        self._range = ExitStack()
        self._trace: Any = None

    def before_forward(self, forward: Forward) -> None:
        self._enter("forward")

    def after_forward(self, model: Any, syncs: bool) -> None:
        self._range.close()

    def before_backward(self, backward: Backward) -> None:
        self._enter("backward and all-reduce" if backward.syncs else "backward")

    def after_backward(self, backward: Backward) -> None:
        self._range.close()

    def _enter(self, name: str) -> None:
        if self._marking:
            self._range.close()
            self._range.enter_context(torch.profiler.record_function(f"rigd: {name}"))
            if torch.cuda.is_initialized():
                self._range.enter_context(torch.cuda.nvtx.range(f"rigd: {name}"))

    def begin_step(self) -> None:
        if not self._rank.brief["trace_folder"]:
            return
        merged = self._merged_steps()
        count = min(STEPS * merged, MOST_SCRIPT_STEPS)
        # The trace ends with a whole merged step, so that it has a sync.
        end = ((FIRST_STEP if merged == 1 else 1) + math.ceil(count / merged)) * merged
        if self._training.steps == end - count:
            self._trace = torch.profiler.profile(record_shapes=True)
            self._trace.start()
            process.at_exit(self._save)
        elif self._training.steps == end:
            self._save()

    def _save(self) -> None:
        trace, self._trace = self._trace, None
        if trace is None:
            return
        folder = self._rank.brief["trace_folder"] or ""
        trace.stop()
        try:
            os.makedirs(folder, exist_ok=True)
            trace.export_chrome_trace(os.path.join(folder, f"rank{self._rank.number}.json"))
            self._rank.say(f"Each rank's trace is in {folder}. Perfetto and chrome://tracing open them.")
        except OSError as error:
            self._rank.say(f"The trace could not be written: {error}.")
