"""Checks that CUDA still starts, so that a broken host does not fail every job in the queue."""

import asyncio
import time
from collections.abc import Callable, Sequence

from rigd.daemon.events import Events
from rigd.daemon.results import ProbeResults
from rigd.host.probe import Runner
from rigd.model.cards import Card
from rigd.model.health import Finding
from rigd.model.jobs import Job
from rigd.policy.health import cuda_rules
from rigd.runtime.errortext import CUDA_START
from rigd.runtime.probes.report import Task

AGAIN_AFTER_S = 10


class CudaCheck:
    """The check opens no context and draws no power, so unlike other probes it does not claim its cards."""

    def __init__(
        self, runner: Runner, results: ProbeResults, events: Events, wake: Callable[[], None]
    ) -> None:
        self._runner = runner
        self._results = results
        self._events = events
        self._wake = wake
        self._streak = cuda_rules.FailureStreak()
        self._is_asked = False
        self._again_at = 0.0
        self._task: asyncio.Task[None] | None = None

    @property
    def reason_to_wait(self) -> str | None:
        if self._results.record.cuda_broken:
            return "CUDA does not start on this host; `rigctl health` says how to reload nvidia_uvm"
        return "rigd first checks that CUDA still starts" if self._is_asked or self._task else None

    def findings(self) -> list[Finding]:
        error = self._results.record.cuda_broken
        return [cuda_rules.cuda_does_not_start(error)] if error else []

    def ask(self) -> None:
        self._is_asked = True

    def take_ending(self, ended: Job) -> None:
        self._is_asked |= self._streak.calls_for_check(ended)

    def advance(self, cards: Callable[[], Sequence[Card]]) -> None:
        is_due = self._results.record.cuda_broken and time.monotonic() >= self._again_at
        if self._task or not (self._is_asked or is_due):
            return
        if usable := [
            card for card in cards() if card.schedulable and card.state in ("idle", "busy", "foreign")
        ]:
            self._is_asked, self._task = False, asyncio.create_task(self._check(usable))

    async def close(self) -> None:
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])

    async def _check(self, cards: Sequence[Card]) -> None:
        task = Task(
            kind="driver",
            cards=[],
            uplinks={},
            sysfs_root="",
            seconds=0,
            driver_version=None,
            with_host_buffer=False,
        )
        try:
            failure = await self._runner.run(task, cards, {}, lambda _: None)
            # A check that could not be made says nothing about CUDA, and holds no job up.
            is_broken = failure and (failure.started or CUDA_START.search(failure.message))
            self._results.note_cuda_broken(failure.message if failure and is_broken else None)
            if failure and not is_broken:
                self._events.record("probe", f"rigd could not check that CUDA starts: {failure.message}")
        finally:
            self._task, self._again_at = None, time.monotonic() + AGAIN_AFTER_S
            self._wake()
