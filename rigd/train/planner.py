"""Settles a Loop's compression and k, and lets k and the learning rate follow the gradient's noise."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rigd.costmodel import batchplan, fast, methods, steptime
from rigd.costmodel.batchplan import Choice, Plan, Sizing
from rigd.costmodel.fast import Syncing
from rigd.costmodel.steptime import Timing
from rigd.runtime import job
from rigd.runtime.sync import ddp, optimizers, rates, synctimes
from rigd.runtime.sync.noise import NoiseMeter
from rigd.runtime.sync.torchutil import World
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
        self._compressor: ddp.Compressor | None = None
        self._notes: list[str] = []  # lines for the announcement of the plan
        self._found_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        if asked and objective.ddp:
            may_use_host_buffer = methods.may_use_host_buffer(asked, settings.is_fast())
            self._compressor = ddp.Compressor(
                asked, self._say, may_use_host_buffer, lambda: self._found_optimizers
            )
        self._rates = rates.Rates()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._step_hooks: list[Any] = []
        self.items_per_batch = 1.0
        self.reset()

    def reset(self) -> None:
        self.reporter: Reporter | None = None
        self.meter: NoiseMeter | None = None
        self.shares: list[int] = []  # each rank's micro-batches in a step, if the cards differ in speed
        self._rates.gain = 1

    def begin(self, progress: Progress, feed: Feed) -> None:
        world, batch, brief = self._world, feed.peek() if feed.has_next else NOTHING, job.read_brief()
        self._notes = notes = []
        syncing = self._time_plain()
        timing, self.items_per_batch = time_model(self._objective, batch, world, syncing, feed.can_be_dealt)
        counted = round(max(world.gather([count_samples(batch) or 0])[0]))
        sizing = self._sizing = replace(self._sizing, micro_batch=progress.micro_batch or counted or None)
        if self._compressor:
            fixed = batchplan.choose_accum(sizing, world.size, None) if sizing.fixed else None
            accum = fixed.accum if fixed else 1
            if self._asked != methods.AUTO or fast.most_speedup(timing, accum) >= fast.WORTH_CHANGING:
                self._found_optimizers.update(optimizers.find_all() if self._asked == methods.AUTO else ())
                syncing = self._compressor.time_methods(
                    self._objective.ddp, self._objective.parameters, syncing
                )
                timing = syncing.with_method_times(timing)
            among = self._compressor.candidates(self._objective.ddp, syncing)
            self._compressor.method = method = fast.choose(timing, among, accum)
            self._compressor.register(self._objective.ddp)
            notes.append(fast.explain(timing, self._compressor.asked, method, accum))
            timing = timing.with_method(method)
        kept, kept_grows = (brief["kept"], brief["kept_grows"]) if brief else (None, False)
        choice = progress.choose(sizing, world.size, timing, kept, kept_grows)
        if progress.growth:
            self._follow_noise(progress.growth.gain, timing)
            if progress.growth.gain != 1:
                notes.append("The learning rate follows k as it did before the checkpoint.")
        self._deal(progress, feed, timing)
        self.reporter = Reporter(
            world, timing, sizing.micro_batch, self._plan(progress, choice, timing), notes
        )

    def after_step(self, progress: Progress, window: Window) -> None:
        assert self.reporter
        if window.micro_batches == progress.window:
            self.reporter.time_full_step(window.step_s, window.micro_s)
        self.reporter.count(window.samples)
        if self.meter:
            self.meter.end_step(window.micro_batches, window.unevenness)

    def before_step(self, progress: Progress, feed: Feed) -> None:
        """Takes up a method that has stepped back, and reviews k if that is due."""
        assert self.reporter and progress.window
        self._rates.restore()
        reporter, timing = self.reporter, self.reporter.timing
        if self._compressor and self._compressor.method != reporter.plan.method:
            timing = timing.with_method(self._compressor.method)
            choice = Choice(reporter.plan.accum or 1, "as before")
            reporter.change(self._plan(progress, choice, timing), timing, [])
            if progress.growth and not self.meter:
                self._follow_noise(progress.growth.gain, timing)
        own_batch = progress.own_batch
        if not (self.meter and progress.growth and own_batch) or not self.meter.is_due:
            return
        steps = self.meter.unread_steps
        progress.growth = progress.growth.after(steps, self.meter.read(self._world, progress.growth.noise))
        per_rank = own_batch / self._world.size
        own = replace(timing, micro_s=timing.micro_s * per_rank, micros_s=())
        if found := progress.growth.review(self._sizing, own_batch, own):
            progress.grow(found[0])
            self._rates.gain = found[0].gain
            whole, rest = divmod(progress.window, self._world.size)
            why = f"from step {progress.step + 1:,} on: {found[1].why}"
            self._deal(progress, feed, timing)
            plan = self._plan(
                progress, Choice(progress.window / self._world.size if rest else whole, why), timing
            )
            rate = rates.describe(
                (each for each, is_ours in self._optimizers.items() if is_ours), found[0].gain
            )
            plan = replace(plan, reasons=(*plan.reasons, rate))
            reporter.change(plan, timing, plan.reasons)
        self.meter.rests = not self.meter.rests and progress.growth.can_skip_readings(own_batch, own)

    def close(self, has_failed: bool) -> None:
        while self._step_hooks:
            self._step_hooks.pop().remove()
        if self.reporter and not has_failed:
            self.reporter.finish(self._asked)

    def _time_plain(self) -> Syncing:
        """Describes the sync, with its time if it may be compressed."""
        parameters, ddp = self._objective.parameters, self._objective.ddp
        if self._compressor and (obstacle := self._compressor.find_obstacle(ddp)):
            self._compressor = None
            self._say(f"Compression is left out, since {obstacle}.")
        if not (self._compressor and ddp):
            return synctimes.describe(parameters)
        self._compressor.register(ddp)
        return synctimes.time_plain(ddp.process_group, parameters)

    def _plan(self, progress: Progress, choice: Choice, timing: Timing) -> Plan:
        plan = batchplan.make_plan(choice, self._world.size, self._sizing.micro_batch, timing, self._sizing)
        if self._compressor:
            plan = plan.with_method(self._compressor.method, self._compressor.uses_host_buffer)
        return replace(plan, own_batch=progress.own_batch, rate_gain=self._rates.gain)

    def _deal(self, progress: Progress, feed: Feed, timing: Timing) -> None:
        if timing.micros_s and progress.window and progress.window >= self._world.size:
            if not feed.can_be_dealt_anew:
                return
            self.shares = steptime.shares(progress.window, timing.micros_s)
            feed.redeal(self.shares, progress.seed, progress.epoch, progress.position, progress.sampler_state)

    def _follow_noise(self, gain: float, timing: Timing) -> None:
        """Measures the noise, unless the links are so fast that it decides nothing."""
        self._rates.gain = gain
        if gain == 1 == batchplan.least_needed(self._sizing, self._world.size, timing).accum:
            return
        self.meter = NoiseMeter() if self._world.size > 1 else None
        if not self._step_hooks:
            self._step_hooks = [
                register_optimizer_step_pre_hook(torch.compiler.disable(self._before_optimizer)),
                register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer)),
            ]

    def _before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer not in self._optimizers:
            stepped = (parameter for group in optimizer.param_groups for parameter in group["params"])
            self._optimizers[optimizer] = not set(self._objective.parameters).isdisjoint(stepped)
        if self._optimizers[optimizer]:
            self._rates.before_step(optimizer)

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        self._rates.after_step(optimizer)

    def _say(self, line: str) -> None:
        if self.reporter:
            self.reporter.say(line)
        else:
            self._notes.append(line)
