"""Which cards a job gets when it asks for a number of them."""

import functools
from collections.abc import Sequence

from rigd.costmodel.steptime import Wire, bottleneck
from rigd.model.cards import Card, name_cards
from rigd.policy.power.admission import Headroom

AS_FAST = 0.9  # measurements of like links differ a little, and that should not outweigh the watts
FULL_RIG_WEIGHT = 2  # A lone card's watts on a full rig weigh this much against those that it gets now.


def link_busbw_gb_per_s(cards: Sequence[Card], measured: bool = False) -> float | None:
    """Returns the all-reduce bandwidth that the links promise, by their rates or by measured copies."""
    paths = [card.wires for card in cards]
    if not measured:
        paths = [tuple(Wire(w.bus_id, w.gen, w.width) for w in path if w.gen) or path for path in paths]
    slowest = bottleneck(paths)
    return slowest.busbw_gb_per_s if slowest else None


def place(count: int, free: Sequence[Card], headroom: Headroom) -> list[Card]:
    """Picks like cards, as the slowest sets the pace: one model, fast links, and like watts on a full rig.

    Among equals it spreads over uplinks and budgets, which cards share. Where the watts do not suffice for
    any choice, it returns the one that needs fewest.
    """
    by_model: dict[str | None, list[Card]] = {}
    for card in free:
        by_model.setdefault(card.model, []).append(card)

    if pair := _nvlink_pair(count, free, headroom):
        return pair
    for pools, thrifty in ((by_model.values(), False), ([free], False), ([free], True)):
        choices = [_strongest(count, pool, headroom, thrifty) for pool in pools if len(pool) >= count]
        if fitting := [choice for choice in choices if not headroom.shortfall(bus_ids(choice))]:
            choices = fitting
            break
    best = max(choices, key=_pace)
    return [card for card in free if card in best]


def explain(chosen: Sequence[Card], free: Sequence[Card], headroom: Headroom) -> str:
    """Says why these cards were chosen, and not the others that were free."""
    passed: dict[str, list[Card]] = {}
    bridged = len(chosen) == 2 and chosen[1].bus_id in chosen[0].nvlink_peers
    for card in free:
        if card not in chosen and not bridged and (why := _drawback(card, chosen, headroom)):
            passed.setdefault(why, []).append(card)
    facts = [f"{name_cards(chosen)} of the {len(free)} free"]
    if bridged:
        facts.append("joined by NVLink")
    if len(chosen) > 1 and _one_model(chosen):
        facts.append("all of one model")
    if not bridged and (slowest := bottleneck([card.wires for card in chosen])):
        wire = slowest.wire
        rate = (
            f"{wire.measured_gb_per_s:.1f} GB/s measured"
            if wire.measured_gb_per_s
            else f"{wire.gb_per_s:.1f} GB/s in theory"
        )
        facts.append(f"the slowest link at {rate}")
        if slowest.cards > 1:
            facts.append(f"shared by {slowest.cards}")
    placement = f"Placement: {', '.join(facts)}."
    others = "; ".join(f"{name_cards(cards)} for {why}" for why, cards in passed.items())
    return f"{placement} Passed over: {others}." if others else placement


def _drawback(card: Card, chosen: Sequence[Card], headroom: Headroom) -> str | None:
    if card.desktop_bytes and not any(other.desktop_bytes for other in chosen):
        return "the memory that a desktop holds"
    if len(chosen) > 1 and _one_model(chosen) and card.model != chosen[0].model:
        return "being of another model"
    if _pace([card]) < AS_FAST * (pace := _pace(chosen)):
        return "a slower link"
    swaps = [[card if other is out else other for other in chosen] for out in chosen]
    if not (as_fast := [swap for swap in swaps if _pace(swap) >= AS_FAST * pace]):
        return "a shared uplink"
    if all(headroom.shortfall(bus_ids(swap)) for swap in as_fast):
        return "lack of watts"
    level, full_level = _level(chosen, headroom), _full_level(chosen, headroom)
    if all(_level(swap, headroom) < level for swap in as_fast):
        return "fewer watts"
    if headroom.full_level(card.bus_id) < full_level:
        return "fewer watts on a full rig"
    if len(chosen) > 1 and all(
        headroom.full_level(card.bus_id) > headroom.full_level(c.bus_id) for c in chosen
    ):
        return "more watts on a full rig than the job's other cards could match"
    return None


def _level(cards: Sequence[Card], headroom: Headroom) -> float:
    ids = bus_ids(cards)
    return min(min(headroom.level(bus_id, ids), headroom.top_level(bus_id)) for bus_id in ids)


def _full_level(cards: Sequence[Card], headroom: Headroom) -> float:
    return min(headroom.full_level(card.bus_id) for card in cards)


def _one_model(cards: Sequence[Card]) -> bool:
    return len({card.model for card in cards}) == 1


def _nvlink_pair(count: int, free: Sequence[Card], headroom: Headroom) -> list[Card] | None:
    """Returns a bridged pair for a job of two. A longer ring would still cross PCIe."""
    pairs = ([a, b] for a in free for b in free if count == 2 and b.bus_id in a.nvlink_peers)
    fitting = (pair for pair in pairs if not headroom.shortfall(bus_ids(pair)))
    return max(fitting, key=lambda pair: _full_level(pair, headroom), default=None)


def bus_ids(cards: Sequence[Card]) -> list[str]:
    return [card.bus_id for card in cards]


def _pace(cards: Sequence[Card]) -> float:
    return _pace_of_paths(tuple(card.wires for card in cards))


@functools.lru_cache(maxsize=4096)  # Each pass weighs the same sets of cards many times.
def _pace_of_paths(paths: tuple[tuple[Wire, ...], ...]) -> float:
    slowest = bottleneck(paths)
    return slowest.busbw_gb_per_s if slowest else 0


def _as_fast(choices: Sequence[list[Card]]) -> list[list[Card]]:
    paces = [_pace(choice) for choice in choices]
    least = AS_FAST * max(paces)
    return [choice for choice, pace in zip(choices, paces, strict=True) if pace >= least]


def _strongest(count: int, pool: Sequence[Card], headroom: Headroom, thrifty: bool) -> list[Card]:
    """Picks the cards whose weakest keeps most on a full rig, unless they are slower or lack watts.

    A job cannot change its cards when others start beside it, so this counts before the watts it gets now.
    """
    if count == 1:
        return _pick(count, pool, headroom, thrifty)
    levels = sorted((headroom.full_level(card.bus_id) for card in pool), reverse=True)
    among_all = _pick(count, pool, headroom, thrifty)
    for least in sorted(set(levels[count - 1 :]) - {levels[-1]}, reverse=True):
        strong = [card for card in pool if headroom.full_level(card.bus_id) >= least]
        choice = _pick(count, strong, headroom, thrifty)
        if not headroom.shortfall(bus_ids(choice)) and _pace(choice) >= AS_FAST * _pace(among_all):
            return choice
    return among_all


def _pick(count: int, pool: Sequence[Card], headroom: Headroom, thrifty: bool) -> list[Card]:
    """Takes several cards weakest first, which leaves the others to jobs that can use their watts."""

    def merit(cards: Sequence[Card]) -> tuple[float, float]:
        added = cards[-1].bus_id
        level, full_level = headroom.level(added, bus_ids(cards)), headroom.full_level(added)
        if count == 1:  # A lone card holds no other back, so the watts that it gets now count as well.
            return _level(cards, headroom) + FULL_RIG_WEIGHT * full_level, level
        return -full_level, level

    chosen: list[Card] = []
    rest = list(pool)
    while len(chosen) < count:
        fitting = [card for card in rest if not headroom.shortfall(bus_ids([*chosen, card]))] or rest
        if thrifty:
            least_w = min(headroom.cost_w(card.bus_id) for card in fitting)
            fitting = [card for card in fitting if headroom.cost_w(card.bus_id) == least_w]
        chosen = max(_as_fast([[*chosen, card] for card in fitting]), key=merit)
        rest.remove(chosen[-1])
    return chosen
