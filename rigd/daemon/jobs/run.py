"""One attempt of a job, from its launch until its last process is gone."""

import asyncio
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import TypeVar

from rigd.costmodel.batchplan import Plan
from rigd.daemon.jobs.tuner import Tuner
from rigd.errors import RigError
from rigd.host import launchers
from rigd.host.jobfolder import JobFolder
from rigd.model.cards import Card
from rigd.model.jobs import Job
from rigd.runtime import jobfiles

T = TypeVar("T")

BUSY_PERCENT = 5
STRAYS_DEADLINE_S = 30
MOVES_BACK_WITHIN_S = 10  # A supervisor whose folder was deleted gets this long to fill the new one.
RESUME_AFTER_S = 2  # A supervisor that has not ended its job by then may have been stopped.
KILL_AFTER_S = 40  # This counts from the end of the grace period, and exceeds the supervisor's own patience.


class Run:
    def __init__(
        self,
        job: Job,
        folder: JobFolder,
        launch: Coroutine[None, None, None] | None,
        on_change: Callable[[], None],
    ) -> None:
        """Follows the launch, or without one adopts what an earlier daemon started."""
        self.folder = folder
        self.adopted = launch is None
        self.launched = False
        self.failure: str | None = None  # Why it could not be launched.
        self.exited_at: float | None = None
        self.outcome: jobfiles.Outcome | None = None
        self.tuner = Tuner(job.id, job.tuning, folder) if job.tuning else None
        self.remembered: tuple[int, Plan] | None = None  # the steps and the plan of its last stored profile
        self.started_at = job.started_monotonic_s or time.monotonic()
        self.metered_from = job.metered_monotonic_s or self.started_at
        self.has_timed_out = False
        self.idle_s = 0.0
        self._busy_at = time.monotonic() - (job.idle_s or 0)
        self._job = job
        self._resumed_at = math.inf
        is_stopping = job.cancelling or job.fault or job.stepping_aside_for
        self._stop_asked_at = time.monotonic() if is_stopping else math.inf
        self._signals: dict[signal.Signals, asyncio.Task[bool]] = {}  # These have been sent, once each.
        self._control: int | None = None  # open while its supervisor is known to live
        self._task = asyncio.create_task(self._follow(job, launch, on_change))

    @property
    def succeeded(self) -> bool:
        return self.outcome is not None and self.outcome["exit_code"] == 0

    @property
    def halt(self) -> jobfiles.Halt | None:
        return self.outcome.get("halt") if self.outcome else None

    @property
    def ended_at(self) -> float | None:
        """Returns when it ended on the monotonic clock, which an outcome need not state."""
        if self.outcome is None:
            return None
        run_s = self.outcome["ended_unix_s"] - (self._job.started_unix_s or 0)
        return self.outcome.get("ended_monotonic_s", self.started_at + run_s)

    def take_load(self, cards: Sequence[Card]) -> None:
        loads_percent = [card.utilization_percent for card in cards]
        if not cards or any(each is None or each >= BUSY_PERCENT for each in loads_percent):
            self._busy_at = time.monotonic()
        self.idle_s = round(time.monotonic() - self._busy_at, 1)

    def enforce(self, grace_s: float) -> None:
        """Ends a job whose supervisor should have ended it, and has not."""
        now, time_up_at = time.monotonic(), self.started_at + (self._job.time_limit_s or math.inf)
        if self._control is None or now - min(self._stop_asked_at, time_up_at) < RESUME_AFTER_S:
            return
        self._resumed_at = min(self._resumed_at, now)
        number = signal.SIGKILL if now - self._resumed_at >= grace_s + KILL_AFTER_S else signal.SIGCONT
        self.has_timed_out = number == signal.SIGKILL and now >= time_up_at
        if number not in self._signals:
            self._signals[number] = asyncio.create_task(self._signal(number))

    async def _signal(self, number: signal.Signals) -> bool:
        return await launchers.signal_supervisor(self.folder.path, self._job.uid, self._job.unit, number)

    def stop(self, ctrl_c: bool = False) -> None:
        self._stop_asked_at = min(self._stop_asked_at, time.monotonic())
        if self._control is not None:
            with suppress(BrokenPipeError, BlockingIOError):
                os.write(self._control, jobfiles.CTRL_C if ctrl_c else jobfiles.CANCEL)

    async def _follow(
        self, job: Job, launch: Coroutine[None, None, None] | None, on_change: Callable[[], None]
    ) -> None:
        try:
            if launch:
                await launch
        except (RigError, OSError, subprocess.SubprocessError) as error:
            self.failure = str(error)
        if self.adopted or self.failure:
            self.folder.withdraw()
        while (control := await self._find_control()) is not None:
            self.launched = True
            on_change()
            await self._until_closed(control)
        self.folder.withdraw()
        self.outcome = await _patiently(self.folder.outcome)
        if self.outcome is None and not self.folder.is_unused():
            await self._end_strays(job)
        self.exited_at = time.monotonic()
        on_change()

    async def _find_control(self) -> int | None:
        """Returns the control FIFO's writing end, or None once the supervisor has ended."""
        deadline = time.monotonic() + MOVES_BACK_WITHIN_S
        while True:
            was_gone = self.folder.is_gone()
            control = await _patiently(self.folder.open_control)
            if control is not None or not (was_gone or self.folder.is_gone()) or time.monotonic() > deadline:
                return control
            self.folder.make_again()
            if not await self._signal(signal.SIGCONT):  # One that is stopped could not fill the folder.
                return None
            await asyncio.sleep(0.2)

    async def _until_closed(self, control: int) -> None:
        loop, closed = asyncio.get_running_loop(), asyncio.Event()
        self._control = control
        loop.add_reader(control, closed.set)  # a FIFO's writing end reports an error once the reader has gone
        try:
            if self._stop_asked_at < math.inf:
                self.stop()
            await closed.wait()
        finally:
            self._control = None
            loop.remove_reader(control)
            os.close(control)

    async def _end_strays(self, job: Job) -> None:
        deadline = time.monotonic() + STRAYS_DEADLINE_S
        while (
            await launchers.kill_strays(self.folder.path, job.uid, job.unit) and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.1)


async def _patiently(read: Callable[[], T]) -> T:
    """Tries until the read works, so that a daemon short of descriptors takes no job for lost."""
    while True:
        with suppress(OSError):
            return read()
        await asyncio.sleep(1)
