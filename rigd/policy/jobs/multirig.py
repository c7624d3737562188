"""The plan of a job that spans several machines, from what each of them offers."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from rigd.base import text
from rigd.costmodel import batchplan
from rigd.costmodel.batchplan import Choice
from rigd.costmodel.steptime import Timing
from rigd.errors import BadInput, RigError
from rigd.model.cards import Card
from rigd.model.jobs import Forecast, Job, Order, Request
from rigd.model.multirig import Seat
from rigd.policy.cards.cardlist import possible
from rigd.policy.jobs import retry
from rigd.policy.jobs.forecast import over_links, size, workload

SAME_NETWORK_RATIO = 2  # Measurements of an unchanged network can differ by this much.


def check(request: Request) -> None:
    given = {
        "--sweep": request.sweep,
        "--after": request.after,
        "--hold": request.hold,
        "--at": request.start_at_unix_s,
        "--service": request.kind == "service",
        "-i": request.interactive,
        "`power tune`": request.tune,
    }
    if request.launcher == "none":
        raise BadInput(
            "a command that starts once is not for a job on several rigs.",
            "If it is written as one rank of several, add --launcher ddp. Otherwise run it on one rig.",
        )
    if clash := next((option for option, value in given.items() if value), None):
        raise BadInput(f"{clash} is not for a job on several rigs.", "Leave it out, or run on one rig.")


def describe(seat: Seat) -> list[str]:
    if len(seat.offers) == 1:
        return list(map(text.printable, seat.offers[0].lines))
    named = zip(seat.names[:8], seat.offers, strict=False)
    lines = [f"On {name}: {line}" for name, offer in named for line in offer.lines]
    if len(seat.names) > 8:
        lines.append(f"And {text.counted(len(seat.names) - 8, 'more machine')}.")
    return [text.printable(line) for line in (*lines, *filter(None, [seat.network]))]


def is_measured(seat: Seat) -> bool:
    return all(offer.timing for offer in seat.offers)


def _slowest_hop(seat: Seat) -> tuple[float, str] | None:
    hops = [
        (offer.busbw_gb_per_s, f"the PCIe links of {name}")
        for name, offer in zip(seat.names, seat.offers, strict=True)
        if offer.busbw_gb_per_s
    ]
    return min([(seat.network_gb_per_s, "the network"), *hops]) if seat.network_gb_per_s else None


def _on_this_network(timing: Timing, then_gb_per_s: float | None, now_gb_per_s: float | None) -> Timing:
    slowdown = then_gb_per_s / now_gb_per_s if then_gb_per_s and now_gb_per_s else 1
    if 1 / SAME_NETWORK_RATIO <= slowdown <= SAME_NETWORK_RATIO:
        return timing
    return dataclasses.replace(timing, allreduce_s=timing.allreduce_s * slowdown)


def _timing(request: Request, seat: Seat) -> tuple[Timing | None, list[str]]:
    # The slowest machine waits for nobody, so what it saw is the all-reduce alone.
    if is_measured(seat) and not request.micro_ms:
        seen = (
            _on_this_network(offer.timing, offer.network_gb_per_s, seat.network_gb_per_s)
            for offer in seat.offers
            if offer.timing
        )
        slowest = max(seen, key=lambda timing: timing.micro_s)
        return slowest, [f"Model, as measured: {batchplan.describe_timing(slowest, seat.world_size)}."]
    if not (hop := _slowest_hop(seat)):
        return None, []
    lines = [f"All-reduce: at most {text.size(hop[0] * 1e9)}/s, since the slowest hop is {hop[1]}."]
    if not (work := workload(request, None)):
        return None, lines
    timing = over_links(work, seat.world_size, hop[0])
    return timing, [*lines, f"Model, as given: {batchplan.describe_timing(timing, seat.world_size)}."]


def forecast(request: Request, seat: Seat, gpus: Sequence[str] = ()) -> Forecast:
    sizing, (timing, lines), hop = request.sizing, _timing(request, seat), _slowest_hop(seat)
    if not request.uses_helper:
        sizing.require_micro_batch()
    accum = seat.offers[0].unfinished_accum if is_measured(seat) else None
    kept = Choice(accum, "as in its last run, which did not finish") if accum else None
    foreseen = size(request, sizing, seat.world_size, timing, kept)
    return replace(
        foreseen,
        gpus=tuple(gpus),
        busbw_gb_per_s=hop[0] if hop else None,
        busbw_source=hop and ("measured" if hop[0] == seat.network_gb_per_s else "link_rates"),
        reasons=(*describe(seat), *lines, *foreseen.reasons),
    )


def seated(order: Order, seat: Seat) -> Order:
    """Returns the order with its seat, and with the global batch of an earlier attempt if there was one."""
    earlier = [offer.kept for offer in seat.offers if offer.kept]
    kept = next((batch for batch in earlier if batch.micro_batches), earlier[0] if earlier else None)
    request = order.request
    if kept:
        if retry.most_cards(request, kept, seat.world_size) != seat.world_size:
            raise RigError(
                f"it cannot keep its global batch on {seat.world_size} of its {kept.cards} cards.",
                "Run it anew to accept another batch.",
            )
        request = retry.sized(request, kept, seat.world_size)
    return replace(order, request=request, seat=seat, kept=kept)


def again(job: Job, order: Order, cards: Sequence[Card]) -> Order:
    """Returns a part's order for its next attempt: no more cards than it had, and none that has gone bad."""
    assert order.seat
    want, world_size = order.want, order.seat.world_size
    if not (want.uuids and len(possible(want, cards)) == len(want.uuids)):
        want = replace(want, uuids=())
        if not (count := min(len(possible(want, cards)), len(job.gpus))):
            raise RigError("no card of this rig can serve.")
        want = replace(want, count=count)
    order = retry.as_observed(job, order)
    kept = order.kept if order.kept and order.kept.micro_batches else retry.batch_of(job, world_size)
    return replace(order, want=want, kept=kept, seat=None)
