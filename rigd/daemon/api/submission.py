"""Takes requests for jobs: refuses what could never run, and plans or queues the rest."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from rigd.base import jobenv, text
from rigd.daemon.rig import Rig
from rigd.errors import BadInput, Forbidden, RigError, TooMany
from rigd.model.cards import Card
from rigd.model.jobs import Caller, Forecast, Job, Order, Request, Want
from rigd.model.multirig import Offer, Seat
from rigd.model.power import Cap
from rigd.policy.cards import cardlist, vram
from rigd.policy.jobs import kinds, launch, members, multirig, queue, sweep
from rigd.policy.jobs.decisions import Start, Wait
from rigd.policy.jobs.forecast import busbw_gb_per_s, describe_rig, forecast, with_earlier_run
from rigd.policy.power import jobs as job_power
from rigd.policy.power.asks import JobUse

SUBMIT_WAIT_S = 2  # A job that has its cards gets this long for its caps, so that the answer says "running".
MOST_OPEN_JOBS = 50_000  # This many of each user's may wait.
MOST_OPEN_BYTES = 2**29  # Their commands and variables may come to this.
LEAST_MEMORY_BYTES = 64 * 2**20


def offer(rig: Rig, caller: Caller, request: Request) -> Offer:
    """Returns what this rig would bring to a job on several rigs."""
    multirig.check(request)
    return offer_of(rig, *_cards_for(rig, caller, request)[:2])


def offer_of(rig: Rig, order: Order, cards: Sequence[Card]) -> Offer:
    busbw = busbw_gb_per_s(cards, rig.links.benches(rig.cards()))
    offered = Offer(len(cards), tuple(describe_rig(cards)), busbw, kept=order.kept)
    profiles = rig.store.profiles(order.caller.uid) if order.request.hosts else []
    return with_earlier_run(offered, order.request, profiles)


def _cards_for(rig: Rig, caller: Caller, request: Request) -> tuple[Order, list[Card], Sequence[str]]:
    """Returns the order, its cards with the caps that they would have, and why they were chosen."""
    order = build_order(rig, caller, request)
    if order.want.no_cards:
        raise BadInput("a job with --gpus none has no cards to plan for.", "Run it, or ask for cards.")
    choice = rig.dispatcher.preview(order.want)
    if isinstance(choice, Wait):
        raise RigError(f"the job would be {choice.reason}.", "`rigctl status` shows the cards.")
    caps = rig.power.caps_with({card.bus_id: JobUse(None, False, *order.limit) for card in choice.cards})
    return order, [_under(card, caps[card.bus_id]) for card in choice.cards], choice.notes


def plan(rig: Rig, caller: Caller, request: Request, seat: Seat | None = None) -> Forecast:
    _, cards, why = _cards_for(rig, caller, request)
    if seat:
        result = multirig.forecast(request, seat, [card.bus_id for card in cards])
    else:
        result = forecast(request, cards, rig.store.profiles(caller.uid), rig.links.benches(rig.cards()))
    notes = (*why, *job_power.notes(replace(request, clock_mhz=None), cards))
    if why_not := rig.why_no_jobs or rig.why_no_cuda:
        notes = (f"No job can start now: {why_not}.", *notes)
    return replace(result, reasons=(*notes, *result.reasons, *launch.advice_on_accum(request, result)))


async def submit(rig: Rig, caller: Caller, request: Request) -> tuple[Job, list[int]]:
    """Queues the request, and returns its first job and the ids of all that a sweep makes."""
    if os.geteuid() not in (0, caller.uid):
        raise Forbidden("this rigd is not root, so it runs jobs for its own user only.", "Start your own.")
    if job_ids := rig.store.submitted(caller.uid, request.token):
        return rig.jobs.get(job_ids[0]), job_ids
    if not request.command:
        raise BadInput("the job has no command.", "Give a script, or a command after --.")
    if request.name == "":
        raise BadInput("the job's name is empty.", "Give it one, or leave it out.")
    require_own_scheduler(rig)
    request = replace(request, env=jobenv.users_own(request.env))
    if request.hosts:
        multirig.check(request)
    kinds.check(request)
    requests = sweep.expand(request)
    require_allowance(rig, caller.uid, requests)
    for job_id in request.after:
        check_dependency(rig, job_id)
    order = build_order(rig, caller, requests[0])
    _check_batch(rig, order)
    shared = {"power": order.request.power, "priority": order.request.priority}
    job_ids = rig.jobs.add([replace(order, request=replace(each, **shared)) for each in requests])
    return await settled(rig, job_ids[0]), job_ids


async def settled(rig: Rig, job_id: int) -> Job:
    """Returns the job once it has started, or has a reason for waiting."""
    if rig.dispatcher.schedule() or rig.prober.claims:  # a probe that nobody asked for gives way
        rig.wake()
    if (entry := rig.jobs.entry(job_id)) and (entry.starting or entry.run):
        return await rig.jobs.wait(job_id, "started", SUBMIT_WAIT_S)
    return rig.jobs.get(job_id)


def require_own_scheduler(rig: Rig) -> None:
    if (scheduler := rig.config.jobs.scheduler) != "rigd":
        raise RigError(
            f"this rig leaves scheduling to {scheduler}.",
            "Submit the job there, with `rigctl exec` as its command.",
        )


def require_allowance(rig: Rig, uid: int, requests: Sequence[Request]) -> None:
    waiting = (*rig.jobs.entries("queued"), *rig.jobs.entries("held"))
    sizes = [entry.size_bytes for entry in waiting if entry.job.uid == uid]
    sizes += (request.size_bytes for request in requests)
    if len(sizes) > MOST_OPEN_JOBS or sum(sizes) > MOST_OPEN_BYTES:
        raise TooMany(
            f"a user may have {MOST_OPEN_JOBS:,} jobs waiting, with {text.gib(MOST_OPEN_BYTES)} of commands "
            "and variables.",
            "Submit this when some have run.",
        )


def check_dependency(rig: Rig, job_id: int) -> None:
    if (job := rig.jobs.get(job_id)).kind == "service":
        raise BadInput(f"--after: job {job.id} is a service, which never succeeds.", "Leave it out.")
    if job.ended and job.state != "succeeded":
        raise BadInput(
            f"--after: job {job.id} did not succeed, so this one would never start.",
            f"`rigctl retry {job.id}` first.",
        )


def build_order(rig: Rig, caller: Caller, request: Request) -> Order:
    kinds.check(request)
    cards, fault = rig.cards(), rig.inventory.nvml.fault
    if fault and not any(card.uuid for card in cards) and not cardlist.is_word(request.gpus, "none", cards):
        raise RigError(f"no card can be seen: {fault.message}.", "Try again when `rigctl status` lists them.")
    if request.now and not rig.is_admin(caller):
        raise members.not_for_members("let a job through the schedule", "Leave out --now")
    if (want := cardlist.want(request, cards)).no_cards:
        kinds.check_without_cards(request)
    order = within_limits(rig, with_power(rig, Order(caller, request, want)))
    require_room(rig, order.want, cards)
    return order


def within_limits(rig: Rig, order: Order) -> Order:
    """Applies [access] as it is now."""
    if rig.is_admin(order.caller):
        return replace(order, want=replace(order.want, member_uid=None))
    return members.limited(order, rig.config.access)


def _check_batch(rig: Rig, order: Order) -> None:
    """Refuses now a batch that could not be met at the start. Other jobs are spared the slow placement."""
    request = order.request
    if (request.sizing.global_batch or request.fills_accum) and not request.hosts:
        choice = rig.dispatcher.preview(order.want)
        if isinstance(choice, Start):
            rig.dispatcher.plan(order, choice.cards)


def require_room(rig: Rig, want: Want, cards: Sequence[Card]) -> None:
    for option, asked_bytes, least_bytes in (
        ("--share", want.share_bytes, vram.LEAST_SHARE_BYTES),
        ("--mem", want.memory_bytes, LEAST_MEMORY_BYTES),
    ):
        if asked_bytes and asked_bytes < least_bytes:
            raise BadInput(f"{option} is too small for any job.", f"Give {text.gib(least_bytes)} or more.")
    if want.all and want.member_uid is not None and (most := rig.config.access.max_cards):
        want = replace(want, count=min(most, len(cardlist.possible(want, cards))))
    queue.require_room(want, cards, rig.power.watts(), rig.dispatcher.memory_bytes)


def with_power(rig: Rig, order: Order) -> Order:
    tuned = rig.store.setpoint(order.caller.uid, order.request.subject) if order.request.power else None
    return job_power.with_power(order, tuned)


def _under(card: Card, cap: Cap) -> Card:
    settable = cap.wanted_w and cap.state != "unenforced"
    return replace(card, cap=cap, limit_w=cap.wanted_w if settable else card.limit_w)
