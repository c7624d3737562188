"""Which cards a job gets when it asks for a number of them."""

from collections.abc import Sequence

from rigd.costmodel import bottleneck
from rigd.model.cards import Card


def link_busbw_gb_per_s(cards: Sequence[Card]) -> float | None:
    slowest = bottleneck([card.wires for card in cards])
    return slowest.busbw_gb_per_s if slowest else None


def place(count: int, free: Sequence[Card]) -> list[Card]:
    """Like cards, since the slowest sets the pace; then spread over uplinks, which cards compete for."""
    by_model: dict[str | None, list[Card]] = {}
    for card in free:
        by_model.setdefault(card.model, []).append(card)
    pools = [pool for pool in by_model.values() if len(pool) >= count] or [list(free)]
    best = max((_spread(count, pool) for pool in pools), key=_pace)
    return [card for card in free if card in best]


def _pace(cards: Sequence[Card]) -> float:
    return link_busbw_gb_per_s(cards) or 0


def _spread(count: int, pool: Sequence[Card]) -> list[Card]:
    chosen: list[Card] = []
    rest = list(pool)
    while len(chosen) < count:
        chosen.append(max(rest, key=lambda card: _pace([*chosen, card])))
        rest.remove(chosen[-1])
    return chosen
