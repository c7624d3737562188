"""Which cards a job gets when it asks for a number of them."""

from collections.abc import Callable, Sequence

from rigd.costmodel import Wire, bottleneck
from rigd.model.cards import Card
from rigd.policy.power.admission import Headroom

AS_FAST = 0.9  # measurements of like links differ a little, and that should not outweigh the watts


def link_busbw_gb_per_s(cards: Sequence[Card], measured: bool = False) -> float | None:
    """What the links promise. A job's own measurement is kept beside the figure from their rates alone."""
    paths = [card.wires for card in cards]
    if not measured:
        paths = [tuple(Wire(w.bus_id, w.gen, w.width) for w in path if w.gen) for path in paths]
    slowest = bottleneck(paths)
    return slowest.busbw_gb_per_s if slowest else None


def place(count: int, free: Sequence[Card], headroom: Headroom) -> list[Card]:
    """Like cards, since the slowest sets the pace; then spread over uplinks and budgets, which cards share.

    Where the watts do not suffice for any choice, it returns the one that needs fewest.
    """
    by_model: dict[str | None, list[Card]] = {}
    for card in free:
        by_model.setdefault(card.model, []).append(card)

    def fastest(chosen: list[Card], fitting: Sequence[Card]) -> Card:
        paces = {card.bus_id: _pace([*chosen, card]) for card in fitting}
        near = (card for card in fitting if paces[card.bus_id] >= AS_FAST * max(paces.values()))
        return max(near, key=lambda card: headroom.room_each_w(card.bus_id, bus_ids(chosen)))

    def thriftiest(chosen: list[Card], fitting: Sequence[Card]) -> Card:
        least_w = min(headroom.cost_w(card.bus_id) for card in fitting)
        return fastest(chosen, [card for card in fitting if headroom.cost_w(card.bus_id) == least_w])

    if pair := _nvlink_pair(count, free, headroom):
        return pair
    for pools, merit in ((by_model.values(), fastest), ([free], fastest), ([free], thriftiest)):
        choices = [_pick(count, pool, merit, headroom) for pool in pools if len(pool) >= count]
        if fitting := [choice for choice in choices if not headroom.shortfall(bus_ids(choice))]:
            choices = fitting
            break
    best = max(choices, key=_pace)
    return [card for card in free if card in best]


def _nvlink_pair(count: int, free: Sequence[Card], headroom: Headroom) -> list[Card] | None:
    """Only a job of two gains by it: a longer ring still crosses PCIe."""
    pairs = ([a, b] for a in free for b in free if count == 2 and b.bus_id in a.nvlink_peers)
    return next((pair for pair in pairs if not headroom.shortfall(bus_ids(pair))), None)


def bus_ids(cards: Sequence[Card]) -> list[str]:
    return [card.bus_id for card in cards]


def _pace(cards: Sequence[Card]) -> float:
    return link_busbw_gb_per_s(cards, measured=True) or 0


def _pick(
    count: int,
    pool: Sequence[Card],
    next_card: Callable[[list[Card], Sequence[Card]], Card],
    headroom: Headroom,
) -> list[Card]:
    chosen: list[Card] = []
    rest = list(pool)
    while len(chosen) < count:
        fitting = [card for card in rest if not headroom.shortfall(bus_ids([*chosen, card]))]
        chosen.append(next_card(chosen, fitting or rest))
        rest.remove(chosen[-1])
    return chosen
