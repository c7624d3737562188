"""This rig's part of a job that spans several. The rigctl that leads the job reserves and starts it."""

import time

from msgspec.structs import replace

from rigd.daemon.api import submission
from rigd.daemon.jobs.openjob import OpenJob
from rigd.daemon.rig import Rig
from rigd.errors import RigError
from rigd.model.jobs import Job
from rigd.model.multirig import Offer, Seat
from rigd.policy.jobs import multirig

START_LEASE_S = 30


def _waiting(rig: Rig, job_id: int) -> OpenJob:
    entry = rig.jobs.entry(job_id)
    if not (entry and entry.awaits_seat and entry.job.state == "queued"):
        raise RigError(
            f"job {job_id} is no part that waits for its other rigs.", "`rigctl show` has its state."
        )
    return entry


def reserve(rig: Rig, job_id: int, seconds: float) -> Offer | None:
    """Keeps its place in line for so long, and its cards once it has them. No seconds gives both up."""
    entry = _waiting(rig, job_id)
    entry.heard_at = time.monotonic()
    entry.leased_until = entry.heard_at + seconds
    if rig.dispatcher.schedule() or rig.prober.claims:
        rig.wake()
    return submission.offer_of(rig, entry.order, entry.starting.cards) if entry.starting else None


async def start(rig: Rig, job_id: int, seat: Seat) -> Job:
    entry = _waiting(rig, job_id)
    if not entry.starting or len(entry.starting.cards) != seat.offers[seat.position].cards:
        raise RigError(f"job {job_id} no longer has the cards that it offered.", "Run it again.")
    order = multirig.seated(entry.order, seat)
    rig.dispatcher.plan(order, entry.starting.cards)  # refuses now what would only fail at the start
    uuids = tuple(card.uuid or "" for card in entry.starting.cards)
    entry.order = replace(order, want=replace(order.want, count=None, uuids=uuids))
    entry.leased_until = time.monotonic() + START_LEASE_S
    return await submission.settled(rig, job_id)
