"""Takes requests for jobs: refuses what could never run, and plans or queues the rest."""

import os

from msgspec.structs import replace

from rigd.daemon.rig import Rig
from rigd.errors import BadInput, Forbidden, RigError
from rigd.model.cards import Card
from rigd.model.jobs import Caller, Forecast, Job, Order, Request
from rigd.model.power import Cap
from rigd.policy import cardlist, launch, queue
from rigd.policy.forecast import forecast
from rigd.policy.power import jobs as job_power
from rigd.policy.power.asks import Use

SUBMIT_WAIT_S = 2  # for caps, so that a job which has its cards is answered as running


def plan(rig: Rig, caller: Caller, request: Request) -> Forecast:
    order, choice = _consider(rig, caller, request)
    if isinstance(choice, queue.Wait):
        raise RigError(f"the job would be {choice.reason}.", "`rigctl status` shows the cards.")
    caps = rig.power.caps_with({card.bus_id: Use(None, False, *order.limit) for card in choice.cards})
    cards = [_under(card, caps[card.bus_id]) for card in choice.cards]
    result = forecast(request, cards, rig.store.profiles(caller.uid), rig.links.benches(rig.cards()))
    notes = (*choice.notes, *job_power.notes(replace(request, clock_mhz=None), cards))
    return replace(result, reasons=(*notes, *result.reasons, *launch.advice_on_accum(request, result)))


async def submit(rig: Rig, caller: Caller, request: Request) -> Job:
    if os.geteuid() not in (0, caller.uid):
        raise Forbidden("this rigd is not root, so it runs jobs for its own user only.", "Start your own.")
    if not request.command:
        raise BadInput("the job has no command.", "Give a script, or a command after --.")
    order, choice = _consider(rig, caller, request)
    if isinstance(choice, queue.Start):
        rig.jobs.plan(
            order, choice.cards, rig.links.benches(rig.cards())
        )  # refuses now what would only fail at the start
    return await _queued(rig, rig.jobs.add(order))


async def retry(rig: Rig, job_id: int, power: str | float | None, clock_mhz: int | None) -> Job:
    order = rig.jobs.held_order(job_id)
    request = replace(order.request, clock_mhz=clock_mhz or order.request.clock_mhz)
    order = replace(order, request=request)
    if power is not None:
        order = _with_power(rig, replace(order, request=replace(request, power=power)))
    rig.jobs.retry(job_id, order)
    return await _queued(rig, job_id)


async def _queued(rig: Rig, job_id: int) -> Job:
    if rig.prober.claims:
        rig.wake()  # a probe that nobody asked for gives way
    if rig.schedule():
        rig.wake()
        if any(entry.job.id == job_id for entry in rig.jobs.starting()):
            return await rig.jobs.wait(job_id, False, SUBMIT_WAIT_S)
    return rig.jobs.get(job_id)


def _consider(rig: Rig, caller: Caller, request: Request) -> tuple[Order, queue.Start | queue.Wait]:
    cards, fault = rig.cards(), rig.inventory.nvml.fault
    if fault and not any(card.uuid for card in cards):
        raise RigError(f"no card can be seen: {fault.message}.", "Try again when `rigctl status` lists them.")
    order = _with_power(rig, Order(caller, request, cardlist.want(request.gpus, cards)))
    watts = rig.power.watts()
    queue.require_watts(order.want, cards, watts)
    return order, queue.preview(order.want, cards, watts)


def _with_power(rig: Rig, order: Order) -> Order:
    tuned = rig.store.setpoint(order.caller.uid, order.request.subject) if order.request.power else None
    return job_power.with_power(order, tuned)


def _under(card: Card, cap: Cap) -> Card:
    settable = cap.wanted_w and cap.state != "unenforced"
    return replace(card, cap=cap, limit_w=cap.wanted_w if settable else card.limit_w)
