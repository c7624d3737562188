"""Compresses an unedited script's syncs, and with `auto` chooses the method by the script's own steps.

The plain all-reduce is timed before the first sync, and the methods once it shows that they could pay. An
early choice rests on the first passes' forward times, and is made only where the links are plainly too slow.
The lasting one follows a few steps later.
"""

import math
import weakref
from dataclasses import replace
from typing import Any

from rigd.costmodel import fast, methods, steptime
from rigd.costmodel.batchplan import Plan
from rigd.costmodel.fast import Syncing
from rigd.runtime.sync import ddp, internals, synctimes, torchutil
from rigd.runtime.sync.torchutil import Mark
from rigd.runtime.unedited import parallelism
from rigd.runtime.unedited.observer import Observer
from rigd.runtime.unedited.pace import Pace
from rigd.runtime.unedited.state import RankState

PLAINLY_FASTER = 1.5
EARLY_SYNCS = 3  # The first pass compiles and tunes kernels, and DDP regroups its buckets in the second.


class Compressing:
    def __init__(self, rank: RankState, observer: Observer, asked: str) -> None:
        self._rank = rank
        self._observer = observer
        self._flag = "--compress" if methods.resolve(rank.brief["compress"], fast=False) else "--fast"
        may_use_host_buffer = methods.may_use_host_buffer(asked, rank.brief["fast"])
        self._compressor = ddp.Compressor(asked, self._say, may_use_host_buffer, lambda: rank.optimizers)
        # Each model that has been met is here, with False if it is left alone.
        self._models: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._began: Mark = None
        self._quickest_forward_s = math.inf
        self._syncs = 0
        self._has_timed_methods = False
        self._settled = False

    def begin(self) -> None:
        rank = self._rank
        assert rank.parallelism
        if not rank.uses_ddp:
            rank.say(f"{self._flag} does nothing: {parallelism.WORDS[rank.parallelism]}.")
        elif rank.size == 1 and not rank.uses_rigd_train:
            rank.say(f"{self._flag} does nothing: one card has nothing to sync.")

    def before_forward(self, model: Any) -> None:
        rank = self._rank
        if self._has_trial:
            self._take(model)
        if self._began is None and self._is_early and not torchutil.is_capturing():
            self._began = rank.world().mark()

    @property
    def _has_trial(self) -> bool:
        """A trial comes before the first pass, and needs the methods' times."""
        return bool(self._rank.sizing.efficiency)

    @property
    def _is_early(self) -> bool:
        is_open = self._compressor.asked == methods.AUTO and not self._settled
        return is_open and self._syncs < EARLY_SYNCS

    def _take(self, model: Any) -> None:
        """Every rank has to come here, which a forward pass alone does not promise."""
        rank = self._rank
        if model in self._models or rank.parallelism != "ddp" or rank.size == 1:
            return
        rank.exchanges = True
        obstacle = self._compressor.find_obstacle(model)
        self._models[model] = not obstacle
        if obstacle:
            self._leave_alone(obstacle)
            return
        if not (rank.syncing or torchutil.is_capturing()):
            rank.syncing = synctimes.time_plain(model.process_group, rank.synced_parameters())
            if self._has_trial or self._compressor.asked != methods.AUTO:
                self._time_methods(model)
        self._use(self._compressor.method)

    def _time_methods(self, model: Any) -> Syncing:
        rank = self._rank
        assert rank.syncing
        if not self._has_timed_methods:
            self._has_timed_methods = True
            rank.syncing = self._compressor.time_methods(model, rank.synced_parameters(), rank.syncing)
        return rank.syncing

    def take_scripts_hook(self, model: Any, state: Any, hook: Any) -> bool:
        """Stands back for a hook that comes after the first pass. Returns True if that is in place now."""
        self._drop(model, ddp.OWN_HOOK)
        return self._compressor.hand_over(model, state, hook)

    def _drop(self, model: Any, why: str) -> None:
        if self._models.get(model):
            self._models[model] = False
            self._leave_alone(why)

    def before_sync(self) -> None:
        rank = self._rank
        forward_ended = rank.world().mark() if self._is_early and not torchutil.is_capturing() else None
        for model, state in list(rank.models.items()):
            if state.will_sync:
                self._take(model)
            if internals.is_under_join(model):  # The script may enter join() after its first steps.
                self._drop(model, ddp.UNDER_JOIN)
        began, self._began = self._began, None
        taken = self._taken() if began and forward_ended else []
        if taken and rank.syncing:
            self._choose_early(taken[0], rank.syncing, rank.world().seconds(began, forward_ended))

    def _taken(self) -> list[Any]:
        return [model for model, is_taken in self._models.items() if is_taken]

    def _choose_early(self, model: Any, syncing: Syncing, own_forward_s: float) -> None:
        rank = self._rank
        slowest_s = max(*rank.world().gather([own_forward_s])[0], 1e-6)
        self._quickest_forward_s = forward_s = min(self._quickest_forward_s, slowest_s)
        micro_s = forward_s / (1 - steptime.BACKWARD_SHARE)
        pass_s = micro_s, micro_s - forward_s
        if fast.most_speedup(syncing.timing(*pass_s), rank.merged_steps) < PLAINLY_FASTER:
            return
        syncing = self._time_methods(model)
        timing = syncing.timing(*pass_s)
        method = fast.choose(timing, self._compressor.candidates(model, syncing), rank.merged_steps)
        if (
            method != self._compressor.method
            and fast.speedup(timing, method, rank.merged_steps) >= PLAINLY_FASTER
        ):
            self._use(method)
            choice = "Transport: shared host memory" if method == methods.EXACT else f"Compression: {method}"
            self._say(f"{choice} to begin with, since the all-reduce takes longer than a pass.")

    def after_sync(self) -> None:
        rank = self._rank
        self._syncs += 1
        if not (taken := self._taken()):
            return
        if rank.compression and rank.method != self._compressor.method:  # It has stepped back.
            rank.compression = replace(rank.compression, efficiency=None, step_s=None)
            self._use(self._compressor.method)
        # A script with many passes in a step, or with no optimizer, is asked ever more rarely.
        is_due = self._syncs % 8 == 0 and (self._syncs < 64 or self._syncs.bit_count() == 1)
        if self._settled or not (is_due and rank.syncing) or torchutil.is_capturing():
            return
        if pace := self._observer.agree_on_pace():
            self._settle(taken[0], pace)

    def stand_down(self) -> None:
        self._settled = True
        self._use(None)

    def _settle(self, model: Any, pace: Pace) -> None:
        rank, self._settled, accum, syncs = self._rank, True, pace.merged, pace.syncs
        if fast.most_speedup(pace.timing(accum * syncs), accum) >= fast.WORTH_CHANGING:
            pace = replace(pace, syncing=self._time_methods(model))
        timing = pace.timing(accum * syncs)
        self._compressor.syncs_in_a_step = syncs
        method = fast.choose(timing, self._compressor.candidates(model, pace.syncing), accum)
        self._use(method)
        self._say(fast.explain(timing, self._compressor.asked, method, accum))
        assert rank.compression
        sent = timing.with_method(method)
        rank.compression = replace(
            rank.compression, efficiency=sent.efficiency(accum), step_s=sent.step_s(accum) * syncs
        )

    def _use(self, method: str | None) -> None:
        rank, self._compressor.method = self._rank, method
        if method != rank.method:
            self._observer.start_afresh()
        rank.compression = (rank.compression or Plan()).with_method(method, self._compressor.uses_host_buffer)
        for model in self._taken():
            self._compressor.register(model)

    def _leave_alone(self, why: str) -> None:
        if not self._taken():
            plan = (self._rank.compression or Plan()).with_method(None, has_host_buffer=False)
            self._rank.compression = replace(plan, step_s=None)
        self._say(f"Compression is left out, since {why}.")

    def _say(self, line: str) -> None:
        plan = self._rank.compression or Plan()
        if line not in plan.reasons:
            self._rank.compression = replace(plan, reasons=(*plan.reasons, line))
            self._rank.say(line)
