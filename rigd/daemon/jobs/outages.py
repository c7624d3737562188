"""Notices a power cut, and holds the jobs that could cause it again."""

import time
from collections.abc import Sequence

from rigd.base import text
from rigd.daemon.events import Events
from rigd.daemon.history.reader import History
from rigd.daemon.jobs.book import Change, Jobs
from rigd.daemon.jobs.monitor import JobMonitor
from rigd.daemon.jobs.openjob import OpenJob
from rigd.daemon.power.control import Power
from rigd.daemon.store.store import Store
from rigd.model.energy import Caution, Outage, Vitals
from rigd.model.health import Finding
from rigd.model.history import ALL_CARDS, Shutdown
from rigd.policy.jobs import records
from rigd.policy.power import energy
from rigd.policy.power import outage as policy

SHOWN_S = 86_400


class Outages:
    def __init__(self, store: Store, events: Events, jobs: Jobs, power: Power) -> None:
        self.latest = store.record(Outage)
        self._caution = store.record(Caution) or Caution()
        self._store = store
        self._events = events
        self._jobs = jobs
        self._power = power

    def notice(self, before_boot: Vitals | None, monitor: JobMonitor, history: History) -> Shutdown | None:
        """Returns how the boot before ended, if this is a new one. Call it before jobs are adopted."""
        if before_boot is None:
            return None
        interrupted = monitor.interrupted()
        last_seen = text.timestamp(before_boot.draw.at_unix_s)
        self._events.record("reboot", f"the machine has rebooted; the last reading before was at {last_seen}")
        if before_boot.stopped and not interrupted:
            return "clean"
        # An earlier daemon of this boot may have noticed it already.
        if not (self.latest and self.latest.last_draw == before_boot.draw):
            if interrupted:
                queued = self._jobs.open_jobs("queued")
                waiting = {job.id for job in queued if not (job.hosts or job.kind == "service")}
                earlier = [self._caution.loads_w] if self._caution.job_ids else []
                self._caution = Caution(waiting, policy.least_w([*earlier, before_boot.least_job_w]))
                self._store.save_record(self._caution)
            job_ids, readings = tuple(entry.job.id for entry in interrupted), history.lead_up(ALL_CARDS, True)
            self.latest = Outage(time.time(), job_ids, before_boot.draw, readings)
            finding = energy.outage_finding(self.latest, bool(interrupted))
            # In this order, a second power cut repeats the alert and does not lose it.
            self._events.record("outage", finding.message, finding=finding, job_ids=job_ids)
            self._store.save_record(self.latest)
        for entry in interrupted:
            monitor.hold_after_outage(entry)
        return "outage"

    @property
    def finding(self) -> Finding | None:
        if not (outage := self.latest):
            return None
        cut_short = [entry.job for job_id in outage.job_ids if (entry := self._jobs.entry(job_id))]
        shown = has_held_jobs = any(job.state == "held" and job.started_unix_s for job in cut_short)
        if not outage.job_ids or any(job.kind == "service" for job in cut_short):  # Nobody has had to look.
            shown |= time.time() - outage.noticed_unix_s < SHOWN_S
        return energy.outage_finding(outage, has_held_jobs) if shown else None

    def least_job_w(self) -> policy.Loads:
        return policy.least_w(self._power.loads_w(job.gpus) for job in self._jobs.open_jobs("running"))

    def let_through(self, job_id: int) -> None:
        self._caution.job_ids.discard(job_id)

    def hold_repeats(self, starting: Sequence[OpenJob]) -> bool:
        """Holds the first of these that would draw the same, and all like it. Returns True if it did."""
        if not self._caution.job_ids:
            return False
        working = {bus_id for job in self._jobs.open_jobs("running") for bus_id in job.gpus}
        for ahead, entry in enumerate(starting):
            own = entry.uses(stopping=False).keys()
            working.update(own)
            if (
                own
                and entry.job.id in self._caution.job_ids
                and (
                    where := policy.repeated_on(
                        self._power.loads_w(own), self._power.loads_w(working), self._caution.loads_w
                    )
                )
            ):
                self._hold_all_like(entry, where, spared=starting[:ahead])
                return True
        return False

    def _hold_all_like(self, first: OpenJob, where: str, spared: Sequence[OpenJob]) -> None:
        alike = [
            entry
            for entry in self._jobs.entries("queued")
            if entry.job.id in self._caution.job_ids
            and entry not in spared
            and (entry.order.want, entry.order.limit) == (first.order.want, first.order.limit)
        ]
        why = f"would load {where} much as it was loaded when the machine went down"
        self._jobs.commit_all([Change(entry, records.held(entry.job, f"it {why}")) for entry in alike])
        job_ids = [entry.job.id for entry in alike]
        message = f"{text.numbered('job', job_ids)}: held, as each {why}; `rigctl release` says go"
        self._events.record("job", message, job_id=first.job.id, job_ids=job_ids)

    def save(self) -> None:
        """Stores the jobs that still wait. One that has left the queue returns only at its user's word."""
        if self._caution.job_ids:
            self._caution.job_ids &= {entry.job.id for entry in self._jobs.entries("queued")}
        with self._store.attempting("the jobs that wait since a power cut"):
            self._store.save_record(self._caution)
