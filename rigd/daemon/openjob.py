"""One job that has not ended, with what the daemon knows of it beyond its record."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from rigd import jobfiles
from rigd.daemon.tuner import Tuner
from rigd.host.jobfolder import JobFolder
from rigd.model.cards import Card
from rigd.model.config import EnergySettings
from rigd.model.jobs import Job, Order
from rigd.model.values import PowerLimit
from rigd.policy import queue
from rigd.policy.energy import Span
from rigd.policy.power.asks import Use


def _monotonic(unix_s: float) -> float:
    return unix_s - time.time() + time.monotonic()


class OpenJob:
    def __init__(self, job: Job, order: Order, jobs_dir: Path) -> None:
        self.job = job
        self.order = order
        self.folder = JobFolder(jobs_dir, job.id, job.attempt, job.uid)
        self.started = asyncio.Event()
        self.ended = asyncio.Event()
        self.starting: queue.Start | None = None  # it has these cards as soon as their caps are read back
        self.in_line = False
        self.ports: tuple[int, ...] = ()
        self.exited_at: float | None = None
        self.outcome: jobfiles.Outcome | None = None
        self.tuner = Tuner(job.id, job.tuning, self.folder) if job.tuning else None
        self._control: int | None = None  # open while its supervisor is known to live
        self._metered_from = math.inf

    def uses(self, stopping: bool) -> dict[str, Use]:
        """By bus address. A job that has exited asks for nothing, so its caps are undone before it ends."""
        running = self.job.state == "running"
        if self.exited_at is not None or not (running or (self.starting and not stopping)):
            return {}
        limit, source = self.order.limit
        if self.tuner and not stopping:
            tried = self.tuner.setpoint(self.tuner.tuning.trying_w)
            limit, source = tried or limit or PowerLimit("100%"), "`rigctl power tune`"
        bus_ids = [card.bus_id for card in self.starting.cards] if self.starting else self.job.gpus
        return dict.fromkeys(bus_ids, Use(self.job.id, running, limit, source, self.job.clock_mhz))

    def watch(self, wake: Callable[[], None]) -> None:
        self.started.set()
        self._metered_from = _monotonic(self.job.metered_unix_s or self.job.started_unix_s or 0)
        self._control = control = self.folder.open_control()
        loop = asyncio.get_running_loop()

        def on_exit() -> None:
            if control is not None:
                loop.remove_reader(control)
                os.close(control)
            self._control, self.exited_at = None, time.monotonic()
            self.outcome = self.folder.read(jobfiles.OUTCOME, jobfiles.Outcome)
            wake()

        if control is None:
            on_exit()
        else:
            # The writing end of a FIFO reports an error to poll once the reader has gone.
            loop.add_reader(control, on_exit)

    def stop(self) -> bool:
        """Whether there was a supervisor to tell."""
        if self._control is not None:
            with suppress(BrokenPipeError, BlockingIOError):
                os.write(self._control, b"c")
        return self._control is not None

    def meter(self, cards: Sequence[Card], spans: Mapping[str, Span], settings: EnergySettings) -> None:
        until = _monotonic(self.outcome["ended_unix_s"]) if self.outcome else math.inf
        own = [spans[bus_id] for bus_id in self.job.gpus if bus_id in spans]
        parts_j = [span.within_j(self._metered_from, until) for span in own]
        gone = self.exited_at is not None and any(card.state != "busy" for card in cards)
        job = replace(self.job, energy_complete=self.job.energy_complete and None not in parts_j and not gone)
        if any(parts_j):
            energy_j = round((job.energy_j or 0) + sum(filter(None, parts_j)), 1)
            job = replace(
                job,
                energy_j=energy_j,
                metered_unix_s=time.time(),
                cost=settings.cost(energy_j),
                currency=settings.currency,
            )
        self.job = job
