"""Estimates when waiting jobs will start, from when the jobs ahead of them will end."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from rigd.model.cards import Card
from rigd.model.jobs import Job, Want
from rigd.policy.cards.cardlist import possible
from rigd.policy.cards.states import obstacle


@dataclass(frozen=True)
class Waiting:
    job: Job
    want: Want
    after: Collection[int]  # the jobs that have yet to succeed
    is_in_line: bool  # True if it waits for nothing but rigd's own jobs


def _ends_in_s(job: Job) -> float:
    limit_s = math.inf if job.time_limit_s is None else max(0, job.time_limit_s - (job.run_s or 0))
    return min(limit_s, math.inf if job.progress.eta_s is None else job.progress.eta_s)


def starts_in_s(
    running: Sequence[Job], waiting: Iterable[Waiting], cards: Sequence[Card], now_unix_s: float
) -> dict[int, float]:
    """Returns the waits that can be foreseen. `waiting` is in the queue's order.

    A job that has not started is taken to last for its time limit. Without one, no start behind it is known.
    """
    ends_s = {job.id: _ends_in_s(job) for job in running}
    usable = [card for card in cards if not obstacle(card)]
    free_s = {card.bus_id: max((ends_s.get(each, 0) for each in card.job_ids), default=0) for card in usable}
    starts_s = {}
    for each in waiting:
        want, job = each.want, each.job
        own_wait_s = max(
            (job.start_at_unix_s or 0) - now_unix_s, *(ends_s.get(i, math.inf) for i in each.after), 0
        )
        if not (each.is_in_line or 0 < own_wait_s < math.inf):
            continue
        fitting = sorted((card.bus_id for card in possible(want, usable)), key=free_s.__getitem__)
        chosen = fitting[: want.count]
        start_s = max(own_wait_s, *(free_s[bus_id] for bus_id in chosen), 0)
        is_short = not want.no_cards and len(chosen) < (want.count or len(want.uuids) or 1)
        # With no wait at all, it lacks watts or memory. One that shares may fit before the card is empty.
        if is_short or not start_s or (want.share_bytes and start_s > own_wait_s):
            start_s = math.inf
        ends_s[job.id] = start_s + (job.time_limit_s or math.inf)
        if start_s < math.inf:
            starts_s[job.id] = start_s
        if each.is_in_line or each.after:  # A job that waits for its --at lets later ones go ahead.
            free_s |= dict.fromkeys(chosen, ends_s[job.id])
    return starts_s
