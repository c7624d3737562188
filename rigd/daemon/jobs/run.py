"""One attempt of a job, from its launch until its last process is gone."""

import asyncio
import os
import subprocess
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TypeVar

from rigd.costmodel.steptime import Plan, Timing
from rigd.daemon.jobs.tuner import Tuner
from rigd.errors import RigError
from rigd.host import launchers
from rigd.host.jobfolder import JobFolder
from rigd.model.jobs import Job
from rigd.runtime import jobfiles

T = TypeVar("T")

STRAYS_DEADLINE_S = 30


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
        self.timing: Timing | None = None
        self.metered_from_unix_s = job.metered_unix_s or job.started_unix_s or 0
        self._stop_asked = job.cancelling or bool(job.fault)
        self._control: int | None = None  # open while its supervisor is known to live
        self._task = asyncio.create_task(self._follow(job, launch, on_change))

    @property
    def succeeded(self) -> bool:
        return self.outcome is not None and self.outcome["exit_code"] == 0

    @property
    def halt(self) -> jobfiles.Halt | None:
        return self.outcome.get("halt") if self.outcome else None

    def stop(self, ctrl_c: bool = False) -> None:
        self._stop_asked = True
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
        if (control := await _patiently(self.folder.open_control)) is not None:
            self.launched = True
            on_change()
            await self._until_closed(control)
        self.folder.withdraw()
        self.outcome = await _patiently(lambda: self.folder.read(jobfiles.OUTCOME, jobfiles.Outcome))
        if self.outcome is None and not self.folder.is_unused():
            await self._end_strays(job)
        self.exited_at = time.monotonic()
        on_change()

    async def _until_closed(self, control: int) -> None:
        loop, closed = asyncio.get_running_loop(), asyncio.Event()
        self._control = control
        loop.add_reader(control, closed.set)  # a FIFO's writing end reports an error once the reader has gone
        try:
            if self._stop_asked:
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
