"""How the budgets stand, in figures and in warnings."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

from rigd.base import text
from rigd.model.cards import Card, name_cards
from rigd.model.power import Budget
from rigd.policy.power.budgets import EPSILON_W, BoundsByCard, CardBounds, Pool, allot

_SILENT = ("lost", "unresponsive")


def budget(
    pool: Pool, bounds: BoundsByCard, cards: Sequence[Card], enforced: bool, unlisted: Collection[str]
) -> Budget:
    """Returns how a budget stands.

    `unlisted` has the UUIDs of the cards that are on no circuit, for which it only sets watts aside.
    """
    group = pool.group
    own = [card for card in cards if card.bus_id in pool.members and card.uuid not in unlisted]
    draws_w = [card.power_w for card in own if card.power_w is not None or card.state not in _SILENT]
    counted_w = {member: bounds[member].counted_w for member in pool.members}
    allocated_w = group.room_w - pool.spare_w(bounds, counted_w) if enforced else sum(counted_w.values())
    return Budget(
        name=group.name,
        gpus=tuple(card.bus_id for card in own),
        budget_w=round(group.budget_w, 1),
        allocated_w=round(group.load_w(max(allocated_w, 0)), 1),
        draw_w=None
        if None in draws_w or (own and not draws_w)
        else round(group.load_w(sum(filter(None, draws_w))), 1),
        floors_fit=pool.floors_fit(bounds),
        enforced=enforced,
        draw_is_partial=0 < len(draws_w) < len(own) and None not in draws_w,
    )


def uncapped(cards: Sequence[Card]) -> list[str]:
    by_reason: dict[str, list[Card]] = {}
    for card in cards:
        if card.cap.state in ("failed", "unenforced"):
            by_reason.setdefault(card.cap.reason, []).append(card)
    return [f"Not capped: {name_cards(group)}: {reason}." for reason, group in by_reason.items()]


def on_enforced(
    pool: Pool, bounds: BoundsByCard, owner_w: Mapping[str, float], cards: Sequence[Card]
) -> Iterator[str]:
    """Yields the warnings on a budget that rigd enforces. `owner_w` has the limits that the owner gave."""
    group, count = pool.group, text.counted(len(pool.members), "card")
    if not pool.floors_fit(bounds):
        yield (
            f"Even at their floors, {_need(pool, count, pool.floors_w(bounds))}. "
            "Idle cards count at their idle draw, and jobs wait for watts."
        )
    elif owner_w.keys() & set(pool.members):
        limits_w = {member: owner_w.get(member, bounds[member].default_w) for member in pool.members}
        if (total_w := sum(limits_w.values())) > group.room_w + EPSILON_W:
            asked = f"{count} at {_span(list(limits_w.values()))}"
            yield (
                f"The limit cannot be met: {_need(pool, asked, total_w)}. "
                f"With all of them busy, each gets {_even_split(pool, bounds, limits_w)}."
            )
    least_w = {member: bounds[member].least_w for member in pool.members}
    if pool.spare_w(bounds, least_w) < 0:
        fixed = [c for c in cards if c.bus_id in least_w and least_w[c.bus_id] > bounds[c.bus_id].floor_w]
        why = f"rigd cannot lower {name_cards(fixed)}" if fixed else "too many of its cards are in use"
        yield f"The limits on {group.label} are over its budget of {group.budget_w:,.0f} W: {why}."


def on_dormant(pool: Pool, bounds: BoundsByCard) -> Iterator[str]:
    """Yields a warning if the cards' limits exceed a budget that rigd does not enforce yet."""
    limits_w = {member: bounds[member].counted_w for member in pool.members}
    if (total_w := sum(limits_w.values())) > pool.group.room_w + EPSILON_W:
        asked = f"{text.counted(len(limits_w), 'card')} at {_span(list(limits_w.values()))}"
        yield f"{_need(pool, asked, total_w)}. rigd holds this budget once a limit is set."


def _need(pool: Pool, subject: str, cards_w: float) -> str:
    group = pool.group
    verb = "needs" if len(pool.members) == 1 else "need"
    return (
        f"{subject} {verb} {group.load_w(cards_w):,.0f} W{group.where}, "
        f"and {group.label} gives {group.budget_w:,.0f} W"
    )


def _even_split(pool: Pool, bounds: BoundsByCard, limits_w: Mapping[str, float]) -> str:
    return _split_of(pool, tuple((bounds[m].floor_w, limits_w[m], bounds[m].default_w) for m in pool.members))


@functools.lru_cache(maxsize=64)  # it is asked each second, and changes rarely
def _split_of(pool: Pool, boards: tuple[tuple[float, float, float], ...]) -> str:
    busy = {
        member: CardBounds("job", floor_w, floor_w, limit_w, default_w, limit_w, 0)
        for member, (floor_w, limit_w, default_w) in zip(pool.members, boards, strict=True)
    }
    return _span([share.limit_w for share in allot(busy, [pool]).values()])


def _span(limits_w: Sequence[float]) -> str:
    low_w, high_w = min(limits_w), max(limits_w)
    return f"{low_w:g} W" if low_w == high_w else f"{low_w:g} to {high_w:g} W"
