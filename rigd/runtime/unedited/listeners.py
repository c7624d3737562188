"""Makes the parts that follow an unedited script, and lists them in the order that they get each event."""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rigd.costmodel import methods
from rigd.runtime.jobfiles import Parallelism
from rigd.runtime.sync import fsdpinternals
from rigd.runtime.sync.accumulation import AccumulationController
from rigd.runtime.sync.adapter import Adapter
from rigd.runtime.sync.ddp import DdpAdapter
from rigd.runtime.sync.fsdp import FsdpAdapter
from rigd.runtime.sync.keeper import Keeper
from rigd.runtime.sync.traffic import TrafficMeter
from rigd.runtime.sync.tuner import Tuner
from rigd.runtime.unedited import failures
from rigd.runtime.unedited.accumulate.accumulator import Accumulator
from rigd.runtime.unedited.accumulate.fixsync import SyncFixer
from rigd.runtime.unedited.accumulate.guard import GradientGuard
from rigd.runtime.unedited.accumulate.merging import MergePlanner
from rigd.runtime.unedited.divergence import DivergenceCheck
from rigd.runtime.unedited.events import Events, Listener
from rigd.runtime.unedited.frameworks.accelerate import AccelerateLoop
from rigd.runtime.unedited.frameworks.lightning import LightningAdapter
from rigd.runtime.unedited.frameworks.placeholder import Placeholder
from rigd.runtime.unedited.frameworks.setting import FrameworkSetting
from rigd.runtime.unedited.frameworks.trainer import TrainerAdapter
from rigd.runtime.unedited.noise import NoiseReviewer
from rigd.runtime.unedited.observe import collectives, parallelism
from rigd.runtime.unedited.observe.measure import StepLimit
from rigd.runtime.unedited.observe.profiling import Profiler
from rigd.runtime.unedited.observe.reporter import Reporter
from rigd.runtime.unedited.observe.timer import IterationTimer
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.progress.tracker import ProgressTracker
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.sharded import FsdpPatches, ShardedLoop
from rigd.runtime.unedited.sizing import Announcer
from rigd.runtime.unedited.training import Training
from rigd.runtime.unedited.tuning import DdpDriver, TunerDriver


class Parts:
    """Those that patch a library are made at once. The others are made at the first pass, if they apply."""

    def __init__(
        self,
        rank: Rank,
        training: Training,
        events: Events,
        on_skipped_optimizer: Callable[[Optimizer], None],
    ) -> None:
        brief = rank.brief
        self.runs_collectives = False
        self._rank = rank
        self._training = training
        self._events = events
        self._controller = AccumulationController(rank.sizing)
        self._announcer = Announcer(rank, training, self._controller)
        self._asked = methods.resolve(brief["compress"], brief["fast"])
        self._tuner: Tuner[Adapter] | None = None
        self._accumulator: Accumulator | None = None
        self._timer = IterationTimer(rank, training, self._merged_steps)
        self._progress = ProgressTracker(rank, training)
        self.reporter = Reporter(rank, training, self._timer, self._progress, self._decisions)
        self._framework = FrameworkSetting(rank, training, self._controller, self._announcer)
        self.accelerate = AccelerateLoop(rank, training, self._framework)
        self.trainer = TrainerAdapter(rank, self._framework, self.accelerate, self._progress.trainers)
        self.lightning = LightningAdapter(rank, self._framework, self.accelerate, self._progress.trainers)
        self.fsdp = FsdpPatches(is_needed=bool(self._asked))
        self.guard: GradientGuard | None = None
        if brief["accumulate"] or brief["fix_sync"] or brief["fast"]:
            self.guard = GradientGuard(rank, training, events, on_skipped_optimizer, self._may_merge)
        if self._asked:
            patch(DistributedDataParallel, "register_comm_hook", self._register_comm_hook)

    def make_listeners(self) -> list[Listener]:
        rank, training, brief = self._rank, self._training, self._rank.brief
        layout = parallelism.classify(rank, training)
        has_peers = layout == "ddp" and rank.size > 1
        is_changed = bool(failures.changing_flags(brief))
        self.accelerate.settle()
        if self._framework.current:
            self._framework.begin()
        if layout not in (*parallelism.USES_DDP, "copies") and rank.size > 1:
            self._timer.meter = TrafficMeter(training.world())
            collectives.count_into(self._timer.meter)
        sharded = self._make_sharded()
        fixer = self._make_fixer(layout)
        driver = self._make_driver(layout, fixer)
        if self._asked and not self._tuner and layout != parallelism.RIGD_TRAIN:  # A Loop has its own.
            self._explain_no_tuner(layout)
        accumulator = self._accumulator = self._make_accumulator(layout, driver)
        is_sized = rank.sizing.follows_noise and (brief["accumulate"] or brief["filled_accum"])
        reads_noise = has_peers and (is_sized or brief["measure"])
        self.runs_collectives = bool(sharded or (has_peers and (is_changed or reads_noise)))
        self.reporter.start(layout)

        def changes_syncs() -> bool:
            is_tuned = self._tuner is not None and bool(
                self._tuner.setting.method or self._tuner.setting.drops_syncs
            )
            return is_tuned or (
                accumulator is not None and (accumulator.k > 1 or self._controller.follows_noise)
            )

        objection = accumulator.objection if accumulator else None
        may_diverge = layout in parallelism.USES_DDP and rank.size > 1 and is_changed
        listeners = [
            # First, so that the others find an iteration ended when they learn of the end of a cycle.
            self._timer,
            # These tell the user what a framework or {accum} has made of k.
            self._framework.current and self._framework,
            brief["accumulate"] and self.accelerate,
            brief["filled_accum"]
            and layout != parallelism.RIGD_TRAIN
            and Placeholder(rank, training, self._announcer),
            # The guard finds out which parameters a backward call has reached, which the next two need.
            self.guard,
            accumulator,
            fixer,
            # With the accumulator and the fixer, these three are the only ones that run collectives.
            may_diverge and DivergenceCheck(rank, training, self._events, changes_syncs),
            reads_noise and NoiseReviewer(training, self._controller, self._timer, self._tuner, objection),
            driver,
            # A sharded model has these two in place of the five above.
            *sharded,
            # These only look on.
            (brief["mark_ranges"] or brief["trace_folder"]) and Profiler(rank, training, self._merged_steps),
            parallelism.WasteWarning(rank, training, layout),
            brief["observe"] and self._progress,
            self.reporter,
            brief["measure"] and StepLimit(rank, training, self._timer, self.reporter),
        ]
        return [each for each in listeners if isinstance(each, Listener)]

    def _make_accumulator(self, layout: Parallelism, driver: DdpDriver | None) -> Accumulator | None:
        if not (self.guard and self._may_merge()) or layout == parallelism.RIGD_TRAIN:
            return None
        if layout not in ("ddp", "single"):
            self._announcer.keep_batch(parallelism.WORDS[layout])
            return None
        planner = MergePlanner(
            self._rank,
            self._training,
            self._controller,
            self._announcer,
            driver.predict if driver else lambda timing: timing,
            self.accelerate.passes_wanted,
        )
        accumulator = Accumulator(self._rank, self._training, self._controller, planner, self.guard.owed)
        self.guard.watch(accumulator)
        return accumulator

    def _make_fixer(self, layout: Parallelism) -> SyncFixer | None:
        brief = self._rank.brief
        if not (
            self.guard and layout == "ddp" and (brief["fix_sync"] or (brief["fast"] and self._rank.size > 1))
        ):
            return None

        def is_allowed() -> bool:
            return brief["fix_sync"] or bool(self._tuner and self._tuner.setting.drops_syncs)

        return SyncFixer(self._rank, self._training, self.guard, is_allowed)

    def _make_driver(self, layout: Parallelism, fixer: SyncFixer | None) -> DdpDriver | None:
        rank, brief, asked = self._rank, self._rank.brief, self._asked
        if not asked or layout != "ddp" or rank.size == 1:
            return None
        make_adapter = functools.partial(DdpAdapter, asked, find_optimizers=lambda: self._training.optimizers)
        self._tuner = Tuner(asked, brief["fast"], rank.say, make_adapter)

        def can_drop_syncs() -> bool:
            return bool(fixer and fixer.can_drop and not brief["fix_sync"])

        return DdpDriver(self._training, self._tuner, self._timer, can_drop_syncs)

    def _make_sharded(self) -> list[Listener]:
        rank, training, brief, meter = self._rank, self._training, self._rank.brief, self._timer.meter
        if not (self._asked and meter and self.fsdp.models):
            return []
        keeper = Keeper(training.world(), brief.get("keep_gathered_bytes") if brief["fast"] else 0)
        make_adapter = functools.partial(
            FsdpAdapter,
            self._asked,
            find_optimizers=lambda: training.optimizers,
            is_fast=brief["fast"],
            keeper=keeper,
            meter=meter,
        )
        self._tuner = tuner = Tuner(self._asked, brief["fast"], rank.say, make_adapter)
        loop = ShardedLoop(rank, training, self.fsdp, tuner, keeper)
        if self.guard:
            self.guard.watch_sharded(loop)
        return [loop, TunerDriver(training, tuner, self._timer, lambda: keeper.is_allowed)]

    def _explain_no_tuner(self, layout: Parallelism) -> None:
        flag = "--compress" if methods.resolve(self._rank.brief["compress"], fast=False) else "--fast"
        why = parallelism.WORDS[layout]
        if self._rank.size == 1 and layout in ("ddp", "fsdp"):
            why = "one card has nothing to sync"
        elif layout == "fsdp":
            is_fsdp2 = parallelism.find_library(self._training.parameters(), layout) == "fsdp2"
            why = (
                is_fsdp2 and fsdpinternals.find_missing()
            ) or "it works with fully_shard, and not with FSDP1"
        self._rank.say(f"{flag} does nothing: {why}.")

    def _may_merge(self) -> bool:
        return self._rank.brief["accumulate"] and self._framework.current is None

    def _merged_steps(self) -> int:
        return self._accumulator.k if self._accumulator else 1

    def _register_comm_hook(self, register: Callable[..., None], model: Any, state: Any, hook: Any) -> None:
        is_scripts = not getattr(hook, "__module__", "").startswith("rigd.")
        adapter = self._tuner and self._tuner.adapter
        if not (is_scripts and isinstance(adapter, DdpAdapter) and adapter.hand_over(model, state, hook)):
            register(model, state, hook)

    def _decisions(self) -> dict[str, Any]:
        """Asks the owner of each fact that the flags add to the rank's observation."""
        setting, tuner = self._framework.current, self._tuner
        noise_scale = self._controller.noise_scale or self._rank.brief["noise_scale"]
        fields: dict[str, Any] = {
            "framework": setting and setting.framework,
            "plan": self._announcer.plan,
            "merged_steps": self._merged_steps(),
            "noise_scale": None if self._controller.follows_noise else noise_scale,
        }
        if tuner:
            fields |= {"compression": tuner.plan, "gain": tuner.gain, "awaits_gain": tuner.awaits_gain}
            fields |= {"syncing": tuner.syncing} if tuner.syncing and not self._timer.meter else {}
        return fields
