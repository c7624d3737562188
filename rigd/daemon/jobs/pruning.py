"""Forgets old jobs, with their logs."""

import math
import time
from itertools import islice

from rigd.daemon.jobs.book import Jobs
from rigd.daemon.store.store import Store
from rigd.model.config import JobSettings

EVERY_S = 60
AT_ONCE = 50  # A pass deletes at most this many, so that it stays short.


class Pruner:
    def __init__(self, jobs: Jobs, store: Store) -> None:
        self.due_at = -math.inf
        self._jobs = jobs
        self._store = store

    def advance(self, settings: JobSettings) -> None:
        if time.monotonic() < self.due_at:
            return
        self.due_at = time.monotonic() + EVERY_S
        awaited, keep_s = self._jobs.gates.awaited(), (settings.keep_days or math.inf) * 86_400
        with self._store.attempting("the pruning of jobs"):
            self._store.save_record(self._store.clock.mark())
            expired = self._store.expired_jobs(settings.keep_ended, keep_s)
            job_ids = list(islice((job_id for job_id in expired if job_id not in awaited), AT_ONCE))
            # The folders go first, so that none is left without a record.
            for job in map(self._jobs.get, job_ids):
                for attempt in (*(each.attempt for each in job.earlier), job.attempt):
                    self._jobs.folder(job, attempt).remove()
            self._store.delete_jobs(job_ids)
            if len(job_ids) == AT_ONCE:
                self.due_at = -math.inf
