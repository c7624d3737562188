"""Which cards a job gets when it asks for a number of them."""

from collections.abc import Callable, Sequence

from rigd.costmodel import bottleneck
from rigd.model.cards import Card
from rigd.policy.power.admission import Headroom


def link_busbw_gb_per_s(cards: Sequence[Card]) -> float | None:
    slowest = bottleneck([card.wires for card in cards])
    return slowest.busbw_gb_per_s if slowest else None


def place(count: int, free: Sequence[Card], headroom: Headroom) -> list[Card]:
    """Like cards, since the slowest sets the pace; then spread over uplinks and budgets, which cards share.

    Where the watts do not suffice for any choice, it returns the one that needs fewest.
    """
    by_model: dict[str | None, list[Card]] = {}
    for card in free:
        by_model.setdefault(card.model, []).append(card)

    def fastest(chosen: list[Card], card: Card) -> tuple[float, ...]:
        return _pace([*chosen, card]), headroom.room_each_w(card.bus_id, bus_ids(chosen))

    def thriftiest(chosen: list[Card], card: Card) -> tuple[float, ...]:
        return -headroom.cost_w(card.bus_id), *fastest(chosen, card)

    for pools, merit in ((by_model.values(), fastest), ([free], fastest), ([free], thriftiest)):
        choices = [_pick(count, pool, merit, headroom) for pool in pools if len(pool) >= count]
        if fitting := [choice for choice in choices if not headroom.shortfall(bus_ids(choice))]:
            choices = fitting
            break
    best = max(choices, key=_pace)
    return [card for card in free if card in best]


def bus_ids(cards: Sequence[Card]) -> list[str]:
    return [card.bus_id for card in cards]


def _pace(cards: Sequence[Card]) -> float:
    return link_busbw_gb_per_s(cards) or 0


def _pick(
    count: int,
    pool: Sequence[Card],
    merit: Callable[[list[Card], Card], tuple[float, ...]],
    headroom: Headroom,
) -> list[Card]:
    chosen: list[Card] = []
    rest = list(pool)
    while len(chosen) < count:
        fitting = [card for card in rest if not headroom.shortfall(bus_ids([*chosen, card]))]
        chosen.append(max(fitting or rest, key=lambda card: merit(chosen, card)))
        rest.remove(chosen[-1])
    return chosen
