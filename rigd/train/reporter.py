"""Tells the user and the daemon the plan, and how the run compares with it."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from rigd.costmodel import batchplan, fast, methods
from rigd.costmodel.batchplan import Measured, Plan
from rigd.costmodel.steptime import Timing
from rigd.runtime import job, jobfiles
from rigd.runtime.reports import Report
from rigd.runtime.sync import plans
from rigd.runtime.sync.adapter import Adapter
from rigd.runtime.sync.torchutil import World
from rigd.runtime.sync.tuner import Tuner
from rigd.train import settings

REPORT_EVERY_S = 5


class Reporter:
    """Every rank keeps the figures, and rank 0 speaks."""

    def __init__(
        self,
        world: World,
        timing: Timing,
        micro_batch: int | None,
        plan: Plan,
        notes: Sequence[str],
        tuner: Tuner[Adapter] | None,
    ) -> None:
        self.has_counted = False
        self._tuner = tuner
        self._speaks = world.rank == 0
        self._brief = job.read_brief()
        self.plan = plans.announce(self.say, self._brief, world, plan, timing, notes)
        self._report = Report(world.size, timing, micro_batch, self.plan)
        self._steps = 0
        self._step_s = 0.0
        self._compute_s = 0.0
        self._samples: int | None = 0
        self._started_at = self._stepped_at = self._written_at = time.monotonic()
        self._write()

    @property
    def timing(self) -> Timing:
        return self._report.timing

    def add_reason(self, line: str) -> None:
        self.say(line)
        self.plan = replace(self.plan, reasons=(*self.plan.reasons, line))

    def announce_change(self, plan: Plan) -> None:
        self.say(*plan.reasons)
        rig = self._brief["rig"] if self._brief else ()
        self.change(replace(plan, reasons=(*rig, *plan.reasons)), self.timing)

    def change(self, plan: Plan, timing: Timing) -> None:
        """Takes up another k or method. The step's means begin anew, so that they are those of this plan."""
        self.plan = plan
        self._report = replace(self._report, plan=self.plan, timing=timing)
        self._steps, self._step_s, self._compute_s = 0, 0, 0
        self._write()

    def count(self, samples: int | None) -> None:
        self.has_counted = True
        self._samples = None if samples is None or self._samples is None else self._samples + samples
        self._stepped_at = time.monotonic()
        if self._stepped_at - self._written_at > REPORT_EVERY_S:
            self._write()

    def time_full_step(self, step_s: float, micro_s: float | None) -> None:
        """Adds a step's times. `micro_s` is from its passes without a sync, and None if it had none."""
        assert self.plan.accum
        self._steps += 1
        self._step_s += step_s
        timing = self._report.timing
        self._compute_s += self.plan.accum * (
            timing.micro_s if timing.micros_s else micro_s or timing.micro_s
        )

    @property
    def measured(self) -> Measured | None:
        if not self._steps:
            return None
        return Measured(
            steps=self._steps,
            step_s=self._step_s / self._steps,
            efficiency=min(1, self._compute_s / self._step_s),
            samples_per_s=self._samples / (self._stepped_at - self._started_at) if self._samples else None,
        )

    def finish(self, asked: str | None) -> None:
        """`asked` is the compression that was asked for."""
        if measured := self.measured:
            self.say(batchplan.compare(measured, self.plan), *self._gains(asked))
            self._write()

    def _gains(self, asked: str | None) -> list[str]:
        timing, accum = self.timing, self.plan.accum or 1
        if self._tuner:
            flag = "--fast" if settings.is_fast() else f"--compress {asked}"
            return fast.outcome(flag, self._tuner.gain, self._tuner.awaits_gain)
        method = fast.compressed(timing, methods.AUTO, accum)[1]
        if asked or not method:
            return []
        flag = "--fast" if self._brief else "RIGD_FAST=1"
        return [fast.advice(flag, fast.speedup(timing, method, accum), [f"send gradients as {method}"])]

    def say(self, *lines: str) -> None:
        if self._speaks:
            print(job.format_lines(self._brief, lines), end="", flush=True)

    def _write(self) -> None:
        self._written_at = time.monotonic()
        if self._speaks and self._brief:
            with suppress(OSError):  # Training matters more than its statistics.
                jobfiles.write_json(
                    os.path.join(self._brief["folder"], jobfiles.REPORT),
                    asdict(
                        replace(
                            self._report,
                            measured=self.measured,
                            gain=self._tuner.gain if self._tuner else None,
                        )
                    ),
                )
