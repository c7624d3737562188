"""A job's --power and --clock: what is accepted, what stops the job, and what it is told."""

from collections.abc import Sequence

from msgspec.structs import replace

from rigd.errors import BadInput
from rigd.model.cards import Card, name_cards
from rigd.model.jobs import Order, Request
from rigd.model.tuning import Setpoint
from rigd.model.values import PowerLimit


def with_power(order: Order, tuned: Setpoint | None) -> Order:
    """Checks --power, and spells it as rigd does. `tuned` is the stored result for this script."""
    request = order.request
    if request.share_bytes and (request.power is not None or request.clock_mhz or request.tune):
        raise BadInput(
            "a cap or a clock would also hold for the jobs that share the card.", "Leave out --share."
        )
    if request.power is None:
        return order
    if str(request.power).strip().lower() != "auto":
        try:
            limit = str(PowerLimit.parse(request.power))
        except ValueError as error:
            raise BadInput(f"--power: {error}.", "No job was started.") from None
        return replace(order, request=replace(request, power=limit), tuned=None)
    if request.tune:
        raise BadInput("--power auto is what tuning finds.", "Give the highest cap to try, or leave it out.")
    if tuned is None:
        what = "script" if request.script else "command"
        raise BadInput(
            f"--power auto: you have not tuned this {what}.", "Run it under `rigctl power tune` first."
        )
    return replace(order, request=replace(request, power="auto"), tuned=tuned)


def refusal(request: Request, cards: Sequence[Card]) -> str | None:
    """Returns why a job cannot be capped or tuned on these cards, or None if it can.

    A job's own cap may be all that keeps a supply from tripping, so the job does not run without it.
    """
    for card in cards:
        if (request.power or request.clock_mhz or request.tune) and card.cap.state == "unenforced":
            return f"{card.label} cannot be capped: {card.cap.reason}"
        if request.tune and card.power_w is None:
            return f"{card.label} does not report its draw, so it cannot be tuned"
    return None


def notes(request: Request, cards: Sequence[Card]) -> list[str]:
    """Returns a line for each group of cards on which the job gets other than the usual limit."""
    alike: dict[str, list[Card]] = {}
    for card in cards:
        cap = card.cap
        if (
            cap.state != "unenforced"
            and not request.tune
            and (request.power or request.clock_mhz or cap.wanted_w != cap.ceiling_w)
        ):
            # A card that gets just the watts that were given has them in its reason already.
            watts = f"{cap.wanted_w:g} W: " if cap.wanted_w and cap.wanted_w != cap.given_w else ""
            alike.setdefault(watts + cap.reason, []).append(card)
    return [f"Cap on {name_cards(group)}: {reason}." for reason, group in alike.items()]
