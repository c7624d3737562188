"""Cancels, holds, releases, reorders and retries jobs. Thousands of them take one transaction."""

import asyncio
import functools
import sqlite3
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from rigd.daemon.api import submission
from rigd.daemon.jobs.book import AT_ONCE, Change
from rigd.daemon.jobs.openjob import OpenJob
from rigd.daemon.rig import Rig
from rigd.errors import EXIT_CANCELLED, NotFound, RigError
from rigd.model.jobs import Caller, Job, Order
from rigd.policy.jobs import kinds, records
from rigd.policy.jobs import retry as retrying
from rigd.policy.jobs.ending import Ending

PER_TRANSACTION = 5000  # The caps wait while one is made, so more take several with a pass between them.

Refusals = dict[int, RigError]


def _stage(jobs: Sequence[Job], change: Callable[[Job], Change | None]) -> tuple[list[Change], Refusals]:
    changes: list[Change] = []
    refusals = {}
    for job in jobs:
        try:
            changes += filter(None, [change(job)])
        except RigError as error:
            refusals[job.id] = error
    return changes, refusals


def _waiting(rig: Rig, job: Job) -> OpenJob:
    if (entry := rig.jobs.entry(job.id)) and job.state != "running":
        return entry
    verb, effect = ("cancel", "stops it") if entry else ("retry", "runs it again")
    raise RigError(
        f"job {job.id} is not waiting; its state is {job.state}.", f"`rigctl {verb} {job.id}` {effect}."
    )


def cancel(rig: Rig, jobs: Sequence[Job], ctrl_c: bool = False) -> Refusals:
    entries = [entry for job in jobs if (entry := rig.jobs.entry(job.id))]
    held, queued = (
        Ending("cancelled", EXIT_CANCELLED, f"cancelled {when}")
        for when in ("while it was held", "before it started")
    )
    running = [entry for entry in entries if entry.run]
    # The waiting ones go first, so that where the disk refuses, nothing has changed.
    rig.jobs.end_waiting(
        [(entry, held if entry.job.state == "held" else queued) for entry in entries if not entry.run]
    )
    for entry in running:
        rig.jobs.stop(entry, ctrl_c)
    return {}


def hold(rig: Rig, jobs: Sequence[Job], caller: Caller) -> Refusals:
    def change(job: Job) -> Change | None:
        entry = _waiting(rig, job)
        if job.hosts:
            raise RigError(f"job {job.id} is a part of a job on several rigs.", "It can only be cancelled.")
        return Change(entry, records.held_by(job, caller)) if job.state == "queued" else None

    changes, refusals = _stage(jobs, change)
    rig.jobs.commit_all(changes)
    return refusals


def prioritise(rig: Rig, jobs: Sequence[Job], priority: int) -> Refusals:
    changes, refusals = _stage(jobs, lambda job: Change(_waiting(rig, job), replace(job, priority=priority)))
    rig.jobs.commit_all(changes)
    return refusals


def release(rig: Rig, jobs: Sequence[Job], now: bool = False) -> Refusals:
    """With `now`, the jobs may start although a schedule starts none, and before their --at."""
    again = _Retrying(rig, {"now": now})

    def change(job: Job) -> Change:
        if job.state == "held" and job.started_unix_s:  # It was cut short.
            return again.change(job)
        entry = _waiting(rig, job)
        job, order = replace(job, state="queued", reason=None), entry.order
        if not now:
            return Change(entry, job)
        request = replace(order.request, now=True, start_at_unix_s=None)
        return Change(entry, replace(job, start_at_unix_s=None), replace(order, request=request))

    return _queue(rig, *_stage(jobs, change))


def retry(
    rig: Rig,
    jobs: Sequence[Job],
    fields: dict[str, object],
    arguments: tuple[str, ...] = (),
    by_admin: bool = True,
) -> Refusals:
    """Queues jobs again with these fields of their requests changed. With `gpus`, each is sized afresh."""
    return _queue(rig, *_stage(jobs, _Retrying(rig, {**fields, "now": False}, arguments, by_admin).change))


def _queue(rig: Rig, changes: Sequence[Change], refusals: Refusals) -> Refusals:
    returning = [each.order for each in changes if each.order and each.entry.job.ended]
    for uid in {order.caller.uid for order in returning}:
        submission.require_allowance(
            rig, uid, [order.request for order in returning if order.caller.uid == uid]
        )
    again = [
        each.job for each in changes if each.job.attempt > each.entry.job.attempt or each.entry.job.ended
    ]
    rig.jobs.commit_all(changes)
    rig.jobs.announce([(job, f"queued again, as attempt {job.attempt}") for job in again])
    for each in changes:
        rig.outages.let_through(each.job.id)
    return refusals


class _Retrying:
    """Stages retries in the order of their ids, so that a job finds those that it follows queued again.

    A retry passes the same checks as a submission.
    """

    def __init__(
        self, rig: Rig, fields: dict[str, object], arguments: tuple[str, ...] = (), by_admin: bool = True
    ) -> None:
        self._by_admin = by_admin
        self._arguments = arguments
        self._rig = rig
        self._fields = fields
        self._cards = rig.cards()
        self._staged: set[int] = set()
        self._require_room = functools.cache(lambda want: submission.require_room(rig, want, self._cards))
        self._still_to_follow = functools.cache(self._find_still_to_follow)

    def change(self, job: Job) -> Change:
        rig, order = self._rig, self._rig.jobs.order(job.id)
        if job.hosts:
            raise RigError(
                f"job {job.id} is only a part of a job on several rigs.", "Run it anew with --hosts."
            )
        if job.interactive:
            raise RigError(f"job {job.id} needs a terminal.", "Type its command again.")
        if not (job.ended or job.state == "held"):
            raise RigError(f"job {job.id} is {job.state} already.", "`rigctl jobs` shows the queue.")
        submission.require_own_scheduler(rig)
        after = self._still_to_follow(order.request.after, bool(job.started_unix_s))
        request = replace(
            retrying.with_arguments(order.request, self._arguments), after=after, **self._fields
        )
        kinds.check(request)
        if order.want.no_cards and "gpus" not in self._fields:
            kinds.check_without_cards(request)
        order = self._changed(
            job, replace(order, request=request, was_cut_short=False, is_crash_reported=False)
        )
        order = replace(order, behind=rig.store.last_job_id if job.ended else order.behind)
        self._staged.add(job.id)
        entry = rig.jobs.entry(job.id) or OpenJob(job, order)
        again = records.again(job, order, order.request.retries)
        if job.ended and not self._by_admin:  # An admin may have raised its priority, for that one run.
            again = replace(again, priority=min(job.priority, rig.config.access.max_priority))
        return Change(entry, again, order)

    def _changed(self, job: Job, order: Order) -> Order:
        rig, request = self._rig, order.request
        if "gpus" in self._fields:
            return submission.build_order(rig, order.caller, request)
        want = replace(order.want, time_limit_s=request.time_limit_s, memory_bytes=request.memory_bytes)
        order = replace(order, want=want)
        order = retrying.again(
            job, submission.with_power(rig, order) if "power" in self._fields else order, self._cards
        )
        order = submission.within_limits(rig, order)
        self._require_room(order.want)
        return order

    def _find_still_to_follow(self, after: tuple[int, ...], has_run: bool) -> tuple[int, ...]:
        """Leaves out those that have been pruned since they let the job run."""
        kept = []
        for job_id in after:
            try:
                if job_id not in self._staged:
                    submission.check_dependency(self._rig, job_id)
                kept.append(job_id)
            except NotFound:
                if not has_run:
                    raise
        return tuple(kept)


async def make(
    rig: Rig,
    job_ids: Sequence[int],
    may_change: Callable[[Job], None],
    act: Callable[[list[Job]], Refusals],
    last_first: bool,
) -> Refusals:
    """Acts on the jobs. With `last_first`, none moves up the queue and starts meanwhile."""
    batches = [job_ids[start : start + PER_TRANSACTION] for start in range(0, len(job_ids), PER_TRANSACTION)]
    refusals: Refusals = {}
    for number, batch in enumerate(reversed(batches) if last_first else batches):
        if number:
            await rig.next_pass()
        found, unfit = await look_up(rig, batch, may_change)
        try:
            refusals |= unfit | act(found)
        except (RigError, sqlite3.Error) as error:
            if not number:  # Nothing has changed yet, so the whole request is refused.
                raise
            refusals |= dict.fromkeys(batch, RigError(f"the change could not be stored: {error}"))
    return refusals


async def look_up(
    rig: Rig, job_ids: Collection[int], may_change: Callable[[Job], None]
) -> tuple[list[Job], Refusals]:
    """Returns the jobs in the order of their ids, as they stand now. It lets the loop go on meanwhile."""
    jobs, refusals = [], {}
    for number, job_id in enumerate(sorted(set(job_ids)), 1):
        try:
            may_change(job := rig.jobs.get(job_id))
            jobs.append(job)
        except RigError as error:
            refusals[job_id] = error
        if not number % AT_ONCE:
            await asyncio.sleep(0)
    return [rig.jobs.current(job) for job in jobs], refusals
