"""Writes what this rank has observed into the job's folder, from a thread, and notices when it stalls."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from rigd.runtime import job, jobfiles
from rigd.runtime.reports import Observation, Position
from rigd.runtime.sync import internals, optimizers, synctimes, torchutil
from rigd.runtime.unedited import failures, process
from rigd.runtime.unedited.events import Backward, Listener
from rigd.runtime.unedited.observe import parallelism, waiting
from rigd.runtime.unedited.observe.heartbeat import Heartbeat
from rigd.runtime.unedited.observe.timer import IterationTimer
from rigd.runtime.unedited.progress.tracker import ProgressTracker
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training

WRITE_EVERY_S = 2
IDLE_AFTER_S = 1  # From then on its stack is reported, in case a collective times out before stall_s.
DESCRIBED_ITERATIONS = 3  # The model may still change in this many first iterations.
STARTING_PATIENCE = 5  # Before its first step, a rank may be idle for this many times stall_s.
GAP_PATIENCE = 3  # It may always be idle for this many times the longest pause that it came back from.


class Reporter(Listener):
    def __init__(
        self,
        rank: Rank,
        training: Training,
        timer: IterationTimer,
        tracker: ProgressTracker,
        decisions: Callable[[], dict[str, Any]],
    ) -> None:
        """`decisions` returns the fields of an Observation that the flags fill in."""
        self._rank = rank
        self._training = training
        self._timer = timer
        self._tracker = tracker
        self._decisions = decisions
        self._pid: int | None = None
        self._layout: jobfiles.Parallelism | None = None
        self._model: dict[str, Any] = {}
        self._collectives: dict[str, int] = {}
        self._backward_calls = 0
        self._position = Position()
        self._stack: str | None = None
        self._signs_of_work: object = None
        self._heartbeat: Heartbeat | None = None
        self._thread_id: int | None = None
        self._curve_step = 0
        self._written: object = None
        self._active_at = self._worked_at = time.monotonic()
        self._longest_gap_s = 0.0
        self._writing = threading.Lock()
        self._has_failed = self._has_ended = False
        self._has_flags = bool(rank.brief["filled_accum"] or failures.changing_flags(rank.brief))

    def start(self, layout: jobfiles.Parallelism | None = None) -> None:
        self._layout = layout or self._layout
        if self._pid != os.getpid() and (self._rank.brief["observe"] or self._has_flags):
            self._pid, self._active_at = os.getpid(), time.monotonic()
            thread = threading.Thread(target=self._keep_writing, name="rigd", daemon=True)
            thread.start()
            self._thread_id = thread.native_id
            process.at_exit(self._finish)
            self.introduce()

    def introduce(self) -> None:
        """Reports at once, since the rank may freeze before its thread has run.

        Call it again once the rank has joined, as one that gets its number as an argument knows it only then.
        """
        if self._thread_id:
            with suppress(OSError):
                self._heartbeat = Heartbeat(self._rank.brief["folder"], self._rank.number, self._thread_id)
            self.write()

    def note_progress(self) -> None:
        now = time.monotonic()
        if self._timer.count >= DESCRIBED_ITERATIONS:
            self._longest_gap_s = max(self._longest_gap_s, now - self._active_at)
        self._active_at = now

    def before_backward(self, backward: Backward) -> None:
        self._backward_calls += 1
        self.note_progress()

    def end_cycle(self, is_new: bool) -> None:
        self.note_progress()
        if is_new or self._timer.count <= DESCRIBED_ITERATIONS:
            self._describe_model()
            self._collectives = internals.count_collectives()
        elif self._layout == "manual":  # Ranks that have joined a group may still train apart.
            is_quiet = len(self._collectives) == 1 and self._collectives == internals.count_collectives()
            self._model = {**self._model, "layout": "copies" if is_quiet else "manual"}
        if self._has_flags:  # A short job may end without running its exit handlers.
            decisions = self._decisions()
            if (plans := (decisions["plan"], decisions.get("compression"))) != self._written:
                self._written = plans
                self.write()

    def _describe_model(self) -> None:
        training = self._training
        trained = training.synced_parameters() or [
            each for each in training.parameters() if each.requires_grad
        ]
        allows_int4 = not optimizers.find_not_elementwise(training.optimizers)
        syncing = replace(synctimes.describe(trained), allows_int4=allows_int4)
        library = parallelism.find_library(trained, self._layout)
        # These two give the optimizer only this rank's part, where a DTensor shows the whole.
        shards = self._rank.size if library in ("fsdp1", "deepspeed") else 1
        self._model = {
            "layout": self._layout,
            "library": library,
            "gradient_bytes": torchutil.size_bytes(trained) * shards,
            "syncing": syncing if self._layout in parallelism.USES_DDP else None,
        }

    def _finish(self) -> None:
        if os.getpid() == self._pid:  # A forked child inherits this exit handler.
            with suppress(RuntimeError):  # CUDA may be why the script is ending.
                self._timer.collect()
                self._tracker.collect()
            self.write(has_ended=True)
            self._stop_heartbeat()

    def _keep_writing(self) -> None:
        while not (self._rank.has_given_up or self._has_failed or self._has_ended):
            time.sleep(min(WRITE_EVERY_S, self._rank.brief["stall_s"] / 2))
            if self._heartbeat and not self._has_ended:
                with suppress(OSError):
                    self._heartbeat.beat()
            self.write()
        self._stop_heartbeat()
        if not self._has_ended:
            with suppress(OSError):  # Its last figures would pass for a stall.
                os.unlink(self._path())

    def _stop_heartbeat(self) -> None:
        if self._heartbeat:
            with suppress(OSError):
                self._heartbeat.stop()

    def _path(self) -> str:
        return os.path.join(self._rank.brief["folder"], jobfiles.observation(self._rank.number))

    def write(self, has_ended: bool = False) -> None:
        """A failure here ends only the reports. It may be on one rank alone, so training must not notice."""
        if self._rank.has_given_up or self._has_failed:
            return
        try:
            with self._writing, suppress(OSError):
                # The thread must neither take the last report back, nor call into torch while Python exits.
                if self._has_ended:
                    return
                self._has_ended = has_ended
                jobfiles.write_json(self._path(), asdict(self._observe(has_ended)), durable=False)
                self._write_curve(has_ended)
        except Exception as error:
            self._has_failed = True
            why = failures.describe(error)
            job.say_once(self._rank.brief, "unobserved", f"The script runs on, not observed, since {why}.")

    def _write_curve(self, has_ended: bool) -> None:
        is_first = os.environ.get("LOCAL_RANK", str(self._rank.number)) == "0"
        progress = self._tracker.progress
        if is_first and progress and (has_ended or progress.step != self._curve_step):
            self._curve_step = progress.step
            path = os.path.join(self._rank.brief["folder"], jobfiles.LOSS_CURVE)
            jobfiles.write_json(path, self._tracker.history.curve, durable=False)

    def _measure_idle_s(self) -> float:
        """Work between two steps, such as an evaluation, counts as progress where it shows."""
        is_idle = time.monotonic() - self._active_at >= IDLE_AFTER_S
        before, self._signs_of_work = self._signs_of_work, waiting.signs_of_work() if is_idle else None
        if is_idle and before not in (None, self._signs_of_work):
            self._worked_at = time.monotonic()
        return time.monotonic() - max(self._active_at, self._worked_at)

    def _locate(self, is_overdue: bool, has_ended: bool) -> None:
        """A rank that is ending keeps its last stack and counts, which may explain why it had to."""
        is_idle = time.monotonic() - self._active_at >= IDLE_AFTER_S
        if not (has_ended and is_idle):
            self._stack = waiting.main_stack() if is_idle else None
        self._position = Position(
            steps_begun=self._training.steps + bool(self._layout),
            backward_calls=self._backward_calls,
            collectives=internals.count_collectives() or self._position.collectives,
            unfinished=internals.find_unfinished_collectives() if is_overdue else {},
        )

    def _observe(self, has_ended: bool) -> Observation:
        patience_s = self._rank.brief["stall_s"] * (1 if self._timer.count else STARTING_PATIENCE)
        patience_s = max(patience_s, GAP_PATIENCE * self._longest_gap_s)
        idle_s = 0 if has_ended else self._measure_idle_s()
        self._locate(idle_s >= patience_s, has_ended)
        fields = self._model | self._decisions()
        if usual := self._timer.typical():
            timed = ("backward_s", "waited_s", "passes", "syncs", "merged_steps", "traffic")
            fields |= {"step_s": usual.seconds, **{name: getattr(usual, name) for name in timed}}
        return Observation(
            ranks=self._rank.size,
            steps=self._timer.count,
            due_unix_s=None if has_ended else time.time() - idle_s + patience_s,
            idle_since_unix_s=time.time() - idle_s,
            is_overdue=idle_s >= patience_s,
            stack=self._stack,
            position=self._position,
            progress=self._tracker.progress,
            **fields,
        )
