"""What a job asks for when it runs again: sound cards, and the global batch that it had."""

import dataclasses
import re
from collections.abc import Sequence

from msgspec.structs import replace

from rigd.base import commandline, text
from rigd.costmodel.batchplan import Sizing
from rigd.errors import BadInput, RigError
from rigd.model.cards import Card
from rigd.model.jobs import Job, Order, Request
from rigd.model.multirig import Batch
from rigd.policy.cards.cardlist import may_serve, possible
from rigd.policy.cards.states import failing, obstacle
from rigd.policy.jobs.ending import ran_out_while_keeping


def again(job: Job, order: Order, cards: Sequence[Card]) -> Order:
    """Returns the order for the next attempt, or raises if the global batch cannot be kept."""
    kept = order.kept if order.kept and (order.kept.micro_batches or not job.gpus) else _batch(job)
    order = as_observed(job, order)
    want = order.want
    if kept is None or want.kind == "service":  # It has never started, or has no batch.
        return order
    if want.uuids and len(possible(want, cards)) == len(want.uuids):
        return replace(order, request=sized(order.request, kept, kept.cards), kept=kept, notes=())
    want = replace(want, uuids=(), takes_free=False)
    sound = len(possible(want, cards))
    count = most_cards(order.request, kept, min(sound, kept.cards))
    sick = [card for card in cards if card.bus_id in job.gpus and (card.failure or not may_serve(card))]
    if not count:
        why = (
            obstacle(sick[0]) or failing(sick[0]) if sick else f"only {text.counted(sound, 'card')} can serve"
        )
        raise RigError(
            f"it cannot keep its global batch without {text.counted(kept.cards, 'card')}, and {why}.",
            f"`rigctl retry {job.id} --gpus all` accepts another batch.",
        )
    notes = [f"Avoided: {obstacle(card) or failing(card)}." for card in sick]
    if count < kept.cards:
        notes.append(f"It keeps its global batch on {count} of its {kept.cards} cards, by accumulating more.")
    return replace(
        order,
        request=sized(order.request, kept, count),
        want=replace(want, count=count),
        kept=kept,
        notes=tuple(notes),
    )


def with_arguments(request: Request, arguments: tuple[str, ...]) -> Request:
    """Adds arguments to the command, unless it ends with them already, as after the same retry before."""
    command, program = request.command, commandline.program(request.command)
    if not arguments or command[-len(arguments) :] == arguments:
        return request
    if program and program.code and not program.runs_python:
        if not re.search(r"\$\{?[@*1]", program.code):
            raise BadInput(
                "the job is a line of shell code, which would ignore the arguments.",
                'Run it anew, with them or with "$@" in it.',
            )
        if command[-1] == program.code:  # The shell takes the next word for its own name.
            command = (*command, command[program.place])
    return replace(request, command=(*command, *arguments))


def as_observed(job: Job, order: Order) -> Order:
    """Takes in what the job has shown: whether it uses rigd.train, and whether it has no memory to spare."""
    if ran_out_while_keeping(job, job.error):
        order = replace(order, request=replace(order.request, keep_gathered_bytes=0))
    if job.observed is None:
        return order
    return replace(order, request=replace(order.request, uses_helper=job.observed.layout == "helper"))


def _batch(job: Job) -> Batch | None:
    return batch_of(job, len(job.gpus)) if job.gpus else None


def batch_of(job: Job, cards: int) -> Batch:
    plan, samples = job.plan, job.plan.global_batch
    if plan.own_batch and plan.accum:
        samples = samples and round(samples * plan.own_batch / (plan.accum * cards))
        return Batch(cards, job.micro_batches, samples, grows=True)
    return Batch(cards, job.micro_batches, samples, plan.accum_argument is not None, rate_gain=plan.rate_gain)


def _is_even(request: Request) -> bool:
    """Returns True if every rank has to take the same number of micro-batches."""
    return request.fills_accum or request.is_driven


def most_cards(request: Request, kept: Batch, sound: int) -> int:
    if _is_even(request) and kept.micro_batches:
        return next((count for count in range(sound, 0, -1) if kept.micro_batches % count == 0), 0)
    return sound if sound == kept.cards or kept.micro_batches or request.uses_helper else 0


def sized(request: Request, kept: Batch, count: int) -> Request:
    if not kept.micro_batches or (kept.grows and count == kept.cards):
        return request
    if _is_even(request):
        accum = kept.micro_batches if kept.accum_is_total else kept.micro_batches // count
        sizing = dataclasses.replace(request.sizing, accum=accum, global_batch=None)
        return replace(request, sizing=sizing)
    if count == kept.cards:
        return request
    # rigd.train is told the batch.
    return replace(request, sizing=Sizing(micro_batch=request.sizing.micro_batch))
