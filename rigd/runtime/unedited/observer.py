"""Times a script's steps without changing them.

It adds no collective and never waits for a card, except in `agree_on_pace`, which only the flags call.
"""

import os
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rigd.base import paths
from rigd.runtime import jobfiles
from rigd.runtime.reports import Observation
from rigd.runtime.sync import internals, optimizers, synctimes, torchutil
from rigd.runtime.sync.torchutil import Mark, World
from rigd.runtime.unedited import failures, pace, parallelism, process
from rigd.runtime.unedited.pace import Pace, StepTimes
from rigd.runtime.unedited.state import RankState

WARM_UP_STEPS = 2  # The first compiles and tunes kernels, and DDP regroups its buckets in the second.
STEPS_KEPT = 200
FEWEST_STEPS, RECENT_STEPS = 4, 32  # A pace rests on at least the first, and at most the second.
WRITE_EVERY_S = 2
STACK_FRAMES = 30
STARTING_PATIENCE = 5  # Before its first step, a rank may be idle for this many times stall_s.
GAP_PATIENCE = 3  # It may always be idle for this many times the longest pause that it came back from.


@dataclass
class _Backward:
    start: Mark
    computed: Mark = None  # when the gradients were ready, and only the all-reduces were left
    end: Mark = None
    synced: bool = False


@dataclass
class _Step:
    start: Mark
    end: Mark = None
    backwards: list[_Backward] = field(default_factory=list)
    passes: int = 0
    syncs: int = 0
    asked_syncs: int = 0
    merged_steps: int = 1
    is_mixed: bool = False  # Its method or its k changed as it ran.


class Observer:
    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._pid: int | None = None
        self._world: World | None = None
        self._step: _Step | None = None
        self._backward: tuple[_Backward, list[Any]] | None = None  # the running call, and its tensor hooks
        self._merged = 0  # how many of the script's steps the current one has taken in
        self._pending: deque[_Step] = deque()  # steps that the card may not have finished
        self._times: deque[StepTimes] = deque(maxlen=STEPS_KEPT)
        self._outdated = False  # Those times are of another method or k, and go once there are new ones.
        self._steps = 0
        self._model: dict[str, Any] = {}
        self._collectives: int | None = None
        self._alive_at = time.monotonic()
        self._longest_gap_s = 0.0
        self._writing = threading.Lock()

    def start(self) -> None:
        brief = self._rank.brief
        if self._pid != os.getpid() and (
            brief["observe"] or brief["filled_accum"] or failures.changing_flags(brief)
        ):
            self._pid, self._alive_at = os.getpid(), time.monotonic()
            threading.Thread(target=self._keep_writing, name="rigd", daemon=True).start()
            process.at_exit(self._finish)

    def alive(self) -> None:
        now = time.monotonic()
        if self._steps > WARM_UP_STEPS:
            self._longest_gap_s = max(self._longest_gap_s, now - self._alive_at)
        self._alive_at = now

    def start_afresh(self) -> None:
        self._pending.clear()
        self._outdated = True
        if self._step:
            self._step.is_mixed = True

    def agree_on_pace(self) -> Pace | None:
        """Returns the job's pace, if every rank has timed enough steps. All ranks call it together."""
        rank, world = self._rank, self._rank.world()
        world.wait_for(world.mark())
        self._take_finished()
        times = [] if self._outdated or len(self._times) < FEWEST_STEPS else list(self._times)[-RECENT_STEPS:]
        syncing = rank.syncing or synctimes.describe(rank.synced_parameters())
        return pace.agree(world, pace.typical(times), syncing, rank.method)

    def begin_pass(self) -> None:
        self._world = self._world or self._rank.world()
        if self._step is None and not torchutil.is_capturing():
            self._step = _Step(self._world.mark())

    def before_backward(self, tensors: Any, synced: bool) -> None:
        """Starts timing a backward call, and arranges to mark when its gradients are computed.

        DDP waits for its all-reduces in a callback at the end, and one that is queued earlier runs first.
        """
        self.begin_pass()
        self.alive()
        if not ((world := self._world) and self._step) or torchutil.is_capturing():
            return
        this, attempt = _Backward(world.mark(), synced=synced), self._rank.attempt

        def mark_computed() -> None:
            this.computed = world.mark()

        def on_first_gradient(_: object) -> None:
            attempt(internals.at_end_of_backward, lambda: attempt(mark_computed))

        roots = (
            [root for root in torchutil.tensors_in(tensors, 1) if root.requires_grad][:1] if synced else []
        )
        self._backward = this, [root.register_hook(on_first_gradient) for root in roots]

    def after_backward(self) -> None:
        if not (self._backward and self._world and self._step):
            return
        (this, handles), self._backward = self._backward, None
        for handle in handles:
            handle.remove()
        this.end = self._world.mark()
        if len(self._step.backwards) < 10_000:  # A script without an optimizer never ends its step.
            self._step.backwards.append(this)

    def end_step(self) -> None:
        self.alive()
        if not (self._world and (step := self._step)) or torchutil.is_capturing():
            return
        self._merged += 1
        step.passes += self._rank.passes
        step.syncs += self._rank.syncs
        if self._merged < self._rank.merged_steps:
            return
        step.end, step.merged_steps = self._world.mark(), self._merged
        step.asked_syncs = self._rank.asked_syncs  # Only the last of the merged steps would sync.
        self._step, self._merged, self._steps = _Step(step.end), 0, self._steps + 1
        if self._steps <= WARM_UP_STEPS + 1:
            self._describe_model()
            self._collectives = internals.count_collectives()
        elif self._rank.parallelism == "manual":  # Ranks that have joined a group may still train apart.
            quiet = self._collectives is not None and self._collectives == internals.count_collectives()
            self._model = {**self._model, "layout": "copies" if quiet else "manual"}
        if self._steps * self._rank.merged_steps > WARM_UP_STEPS and self._steps > 1 and not step.is_mixed:
            self._pending.append(step)
        self._take_finished()

    def _describe_model(self) -> None:
        rank = self._rank
        trained = rank.synced_parameters() or [p for p in rank.parameters() if p.requires_grad]
        allows_int4 = not optimizers.find_not_elementwise(rank.optimizers)
        syncing = replace(synctimes.describe(trained), allows_int4=allows_int4)
        self._model = {
            "layout": rank.parallelism,
            "gradient_bytes": torchutil.size_bytes(trained)
            * (rank.size if parallelism.is_local_shard(trained) else 1),
            "syncing": syncing if rank.uses_ddp else None,
        }

    def _take_finished(self) -> None:
        while self._world and self._pending and self._world.has_passed(self._pending[0].end):
            step, seconds = self._pending.popleft(), self._world.seconds
            synced = [each for each in step.backwards if each.synced and each.computed]
            times = StepTimes(
                step_s=seconds(step.start, step.end),
                backward_s=sum(seconds(each.start, each.computed or each.end) for each in step.backwards),
                waited_s=sum(seconds(each.computed, each.end) for each in synced),
                passes=step.passes,
                syncs=step.syncs,
                asked_syncs=step.asked_syncs,
                merged_steps=step.merged_steps,
            )
            if self._outdated:
                self._times, self._outdated = deque(maxlen=STEPS_KEPT), False
            self._times.append(times)

    def _finish(self) -> None:
        if os.getpid() == self._pid:  # A forked child inherits this exit handler.
            with suppress(RuntimeError):  # CUDA may be why the script is ending.
                self._take_finished()
            self._rank.attempt(self.write, True)

    def _keep_writing(self) -> None:
        while not self._rank.given_up:
            time.sleep(min(WRITE_EVERY_S, self._rank.brief["stall_s"] / 2))
            self._rank.attempt(self.write)
        with suppress(OSError):  # Its last figures would pass for a stall.
            os.unlink(self._path())

    def _path(self) -> str:
        return os.path.join(self._rank.brief["folder"], jobfiles.observation(self._rank.number))

    def write(self, ended: bool = False) -> None:
        rank = self._rank
        with self._writing, suppress(OSError):  # Training matters more than its statistics.
            patience_s = rank.brief["stall_s"] * (1 if self._steps else STARTING_PATIENCE)
            patience_s = max(patience_s, GAP_PATIENCE * self._longest_gap_s)
            idle_s = time.monotonic() - self._alive_at
            times = pace.typical(list(self._times))
            timed: dict[str, Any] = {"syncing": rank.syncing} if self._model and rank.syncing else {}
            observation = Observation(
                ranks=rank.size,
                steps=self._steps,
                framework=rank.framework,
                plan=rank.plan,
                due_unix_s=None if ended else time.time() - idle_s + patience_s,
                idle_since_unix_s=time.time() - idle_s,
                stack=_main_stack() if idle_s >= patience_s and not ended else None,
                compression=rank.compression,
                noise_scale=rank.noise_scale,
                **(self._model | timed),
                **(asdict(times) if times else {"merged_steps": rank.merged_steps}),
            )
            jobfiles.write_json(self._path(), asdict(observation), durable=False)


def _main_stack() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    own = paths.PACKAGE
    frames = [each for each in traceback.extract_stack(frame) if not each.filename.startswith(own)]
    return "".join(traceback.format_list(frames[-STACK_FRAMES:]))[-8000:]
