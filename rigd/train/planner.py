"""Drives the tuner and the accumulation controller for a Loop, and deals its batches to match."""

import functools
import time
import weakref
from dataclasses import replace

from torch.optim import Optimizer

from rigd.costmodel import batchplan, steptime
from rigd.costmodel.batchplan import Choice, Plan, Sizing
from rigd.costmodel.fast import PLAIN
from rigd.costmodel.iterations import Iteration
from rigd.costmodel.steptime import Timing
from rigd.runtime import job
from rigd.runtime.sync import optimizers, rates, synctimes
from rigd.runtime.sync.accumulation import AccumulationController, Change
from rigd.runtime.sync.ddp import DdpAdapter
from rigd.runtime.sync.noise import NoiseMeter
from rigd.runtime.sync.torchutil import World
from rigd.runtime.sync.tuner import Tuner
from rigd.train import settings
from rigd.train.batches import Feed
from rigd.train.objective import NOTHING, Objective, count_samples
from rigd.train.progress import Progress
from rigd.train.reporter import Reporter
from rigd.train.timing import time_model
from rigd.train.window import Window


class Planner:
    def __init__(self, objective: Objective, world: World, sizing: Sizing, asked: str | None) -> None:
        self._objective = objective
        self._world = world
        self._sizing = sizing
        self._asked = asked
        self._notes: list[str] = []  # lines for the announcement of the plan
        self._found_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._tuner: Tuner[DdpAdapter] | None = None
        if asked and objective.ddp:
            make_adapter = functools.partial(
                DdpAdapter, asked, find_optimizers=lambda: self._found_optimizers
            )
            self._tuner = Tuner(asked, settings.is_fast(), self._say, make_adapter)
        self._controller = AccumulationController(sizing, self._steps_model)
        self.items_per_batch = 1.0
        self.reset()

    def reset(self) -> None:
        self.reporter: Reporter | None = None
        self.shares: list[int] = []  # each rank's micro-batches in a step, if the cards differ in speed
        self._step_began_at: float | None = None
        self._full_step: Window | None = None  # the last step, unless it was short or the first
        self._controller.close()
        self._controller = AccumulationController(self._sizing, self._steps_model)
        if self._tuner:
            self._tuner.restart()

    @property
    def meter(self) -> NoiseMeter | None:
        return self._controller.meter if self._controller.follows_noise and self._world.size > 1 else None

    def begin(self, progress: Progress, feed: Feed) -> None:
        """Times the model, and settles the first step's batch."""
        world, objective, brief = self._world, self._objective, job.read_brief()
        batch, self._notes = feed.peek() if feed.has_next else NOTHING, []
        if self._tuner:
            self._found_optimizers.update(optimizers.find_all())
            self._tuner.add_models({objective.ddp: objective.parameters})
        syncing = (self._tuner and self._tuner.syncing) or synctimes.describe(objective.parameters)
        timing, self.items_per_batch = time_model(objective, batch, world, syncing, feed.can_be_dealt)
        self._plain_timing = timing
        counted = round(max(world.gather([count_samples(batch) or 0])[0]))
        sizing = self._sizing = replace(self._sizing, micro_batch=progress.micro_batch or counted or None)
        if self._tuner and (self._tuner.setting.method or sizing.efficiency):
            timing = self._tuner.predict(timing)
        kept, kept_grows = (brief["kept"], brief["kept_grows"]) if brief else (None, False)
        choice = progress.choose(sizing, world.size, timing, kept, kept_grows)
        if progress.growth:
            self._controller.follow_noise(progress.growth)
            if progress.growth.gain != 1:
                self._notes.append("The learning rate follows k as it did before the checkpoint.")
        self._deal(progress, feed, timing)
        plan = self._plan(progress, choice, timing)
        self.reporter = Reporter(world, timing, sizing.micro_batch, plan, self._notes, self._tuner)

    def after_step(self, progress: Progress, window: Window) -> None:
        assert self.reporter
        is_full = window.micro_batches == progress.window
        if is_full:
            self.reporter.time_full_step(window.step_s, window.micro_s)
        self._full_step = window if is_full and self.reporter.has_counted else None
        self.reporter.count(window.samples)
        if meter := self.meter:
            meter.add_loss(window.loss)
            meter.end_step(window.micro_batches, window.unevenness)

    def before_step(self, progress: Progress, feed: Feed) -> None:
        if self._tuner:
            self._tune(self._tuner, progress)
        own_batch, meter = progress.own_batch, self.meter
        if meter and own_batch and meter.is_due:
            assert self.reporter
            timing = self.reporter.timing
            own = replace(timing, micro_s=timing.micro_s * own_batch / self._world.size, micros_s=())
            self._controller.review(self._world, own_batch, None if self._is_tuning else own)
            progress.growth = self._controller.growth
        if change := self._controller.begin_batch():
            self._grow(progress, feed, change)
        self._step_began_at = time.perf_counter()

    def close(self, has_failed: bool) -> None:
        self._controller.close()
        if self.reporter and not has_failed:
            self.reporter.finish(self._asked)

    @property
    def _is_tuning(self) -> bool:
        return bool(self._tuner and self._tuner.is_tuning)

    def _tune(self, tuner: Tuner[DdpAdapter], progress: Progress) -> None:
        """An iteration lasts from the start of one step to the start of the next, with the script's part."""
        assert self.reporter
        if not (self._full_step and self._step_began_at):
            return
        plain, method = self._plain_timing, tuner.setting.method
        seconds, was_tuning = time.perf_counter() - self._step_began_at, tuner.is_tuning
        working_s = plain.step_s(self.reporter.plan.accum or 1) - plain.exposed_s
        waited_s = plain.exposed_s if tuner.setting == PLAIN else max(0, self._full_step.step_s - working_s)
        tuner.record(Iteration(seconds, plain.backward_s, min(waited_s, 0.999 * self._full_step.step_s)))
        tuner.review(self._world)
        if not tuner.is_tuning and (was_tuning or method != self.reporter.plan.method):
            timing = tuner.with_setting(plain)
            plan = self._plan(progress, Choice(self.reporter.plan.accum or 1, "as before"), timing)
            self.reporter.change(replace(plan, reasons=self.reporter.plan.reasons), timing)

    def _grow(self, progress: Progress, feed: Feed, change: Change) -> None:
        assert self.reporter and progress.window
        progress.grow(change.growth)
        timing, (whole, rest) = self.reporter.timing, divmod(progress.window, self._world.size)
        self._deal(progress, feed, timing)
        why = f"from step {progress.step + 1:,} on: {change.choice.why}"
        plan = self._plan(
            progress, Choice(progress.window / self._world.size if rest else whole, why), timing
        )
        rate = rates.describe(filter(self._steps_model, optimizers.find_all()), change.growth.gain)
        self.reporter.announce_change(replace(plan, reasons=(*plan.reasons, rate)))

    def _plan(self, progress: Progress, choice: Choice, timing: Timing) -> Plan:
        plan = batchplan.make_plan(choice, self._world.size, self._sizing.micro_batch, timing, self._sizing)
        if self._tuner:
            plan = plan.with_method(self._tuner.plan.method, self._tuner.adapter.uses_host_buffer)
        return replace(plan, own_batch=progress.own_batch, rate_gain=self._controller.rate_gain)

    def _deal(self, progress: Progress, feed: Feed, timing: Timing) -> None:
        if (
            timing.micros_s
            and progress.window
            and progress.window >= self._world.size
            and feed.can_be_dealt_anew
        ):
            self.shares = steptime.shares(progress.window, timing.micros_s)
            feed.redeal(self.shares, progress.seed, progress.epoch, progress.position, progress.sampler_state)

    def _steps_model(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._stepped:
            stepped = (parameter for group in optimizer.param_groups for parameter in group["params"])
            self._stepped[optimizer] = not set(self._objective.parameters).isdisjoint(stepped)
        return self._stepped[optimizer]

    def _say(self, line: str) -> None:
        if self.reporter:
            self.reporter.add_reason(line)
        else:
            self._notes.append(line)
