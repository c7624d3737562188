"""Keeps the expected start of the first waiting jobs up to date."""

import time
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from rigd.daemon.jobs.book import Jobs
from rigd.daemon.jobs.openjob import OpenJob
from rigd.model.cards import Card
from rigd.policy.jobs import outlook

MOST_JOBS = 100  # of those in line, and again of those that wait for --after or --at


class Outlook:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        # An earlier daemon may have stored some.
        self._foreseen = {job.id for job in jobs.open_jobs("queued") if job.expected_start_unix_s}

    def update(self, in_order: Sequence[OpenJob], cards: Sequence[Card]) -> None:
        in_line = (entry for entry in in_order if entry.in_line and entry.job.state == "queued")
        deferred = (
            entry
            for entry in self._jobs.entries("queued")
            if not entry.in_line and (entry.job.start_at_unix_s or (entry.gate and entry.gate.pending))
        )
        waiting = [
            outlook.Waiting(
                entry.job, entry.order.want, entry.gate.pending if entry.gate else (), entry.in_line
            )
            for entry in (*islice(in_line, MOST_JOBS), *islice(deferred, MOST_JOBS))
        ]
        now_unix_s = time.time()
        starts_s = outlook.starts_in_s(self._jobs.open_jobs("running"), waiting, cards, now_unix_s)
        for job_id in self._foreseen | starts_s.keys():
            if entry := self._jobs.entry(job_id):
                start_unix_s = round(now_unix_s + starts_s[job_id]) if job_id in starts_s else None
                self._jobs.update(entry, replace(entry.job, expected_start_unix_s=start_unix_s))
        self._foreseen = set(starts_s)
