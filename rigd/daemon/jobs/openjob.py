"""One job that has not ended, with what the daemon knows of it beyond its record."""

import time

from rigd.daemon.broadcast import Broadcast
from rigd.daemon.jobs.gates import Gate
from rigd.daemon.jobs.run import Run
from rigd.model.jobs import Job, Order
from rigd.model.values import PowerLimit
from rigd.policy.jobs.decisions import Start
from rigd.policy.power.asks import JobUse

TRY_AGAIN_AFTER_S = 10  # Other jobs get their turn meanwhile, in case the fault concerns only this one.
LENDS_AFTER_S = 10  # A service whose cards have been idle for so long lends its watts.


class OpenJob:
    def __init__(self, job: Job, order: Order) -> None:
        self._job = job
        self.order = order
        self.size_bytes = order.request.size_bytes
        self.changed = Broadcast()
        self.gate: Gate | None = None
        self.failed_launch: tuple[float, str] | None = None  # When to try again, and why it failed.
        self.starting: Start | None = None  # it has these cards as soon as their caps are read back
        self.in_line = False
        self.restart_at = 0.0  # A service keeps its cards, and does not start, until this time.
        self.run: Run | None = None
        self.gpus_seen_in_use: set[str] = set()  # Its cards that have had a process during this attempt.
        # Its cached row of `rigctl jobs`, with the record and whether it shows the private parts.
        self.row: tuple[Job, bool, tuple[str, ...]] | None = None
        self.leased_until = 0.0  # a part stands in line only while its leader asks for that
        self.heard_at = time.monotonic()  # That leader last asked at this time.

    @property
    def job(self) -> Job:
        """Returns its record, which only `Jobs` replaces."""
        return self._job

    @property
    def all_cards(self) -> int:
        """Counts the running job's cards on all its rigs."""
        return self.order.seat.world_size if self.order.seat else len(self.job.gpus)

    @property
    def awaits_seat(self) -> bool:
        return bool(self.order.request.hosts) and self.order.seat is None

    @property
    def place(self) -> tuple[bool, bool, int, int, bool]:
        job, behind = self.job, self.order.behind
        # Its other rigs count on its cards, or it is a service that has only just had them.
        is_promised = bool(self.starting and self.order.request.hosts) or job.restarts > 0
        return job.preemptible, not is_promised, -job.priority, behind or job.id, bool(behind)

    @property
    def under_way(self) -> bool:
        return self.job.ended or bool(self.run and self.run.launched)

    def try_again_later(self, cause: str) -> None:
        self.failed_launch = time.monotonic() + TRY_AGAIN_AFTER_S, cause

    def uses(self, stopping: bool) -> dict[str, JobUse]:
        """Returns what it wants of each card. Once it has exited that is nothing, which undoes its caps."""
        run = self.run
        if not (run.exited_at is None if run else self.starting and not stopping):
            return {}
        limit, source = self.order.limit
        if self.job.tuning and not stopping:
            tried = run.tuner.setpoint(run.tuner.tuning.trying_w) if run and run.tuner else None
            limit, source = tried or limit or PowerLimit("100%"), "`rigctl power tune`"
        bus_ids = [card.bus_id for card in self.starting.cards] if self.starting else self.job.gpus
        lends = self.job.kind == "service" and run is not None and run.idle_s >= LENDS_AFTER_S
        return dict.fromkeys(
            bus_ids, JobUse(self.job.id, bool(run), limit, source, self.job.clock_mhz, lends)
        )
