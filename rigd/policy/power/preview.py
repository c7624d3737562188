"""What a new limit would do to the budgets, with every card busy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rigd.model.cards import Card
from rigd.model.config import Circuit
from rigd.model.power import BudgetEffect, CapEffect, Preview
from rigd.policy.power import report
from rigd.policy.power.asks import LimitRequest
from rigd.policy.power.budgets import BoundsByCard, CardBounds, Pool, Share, allot

LimitRequests = Mapping[str, LimitRequest | None]  # The owner's limits, by bus address.


def preview(
    cards: Sequence[Card],
    bounds: BoundsByCard,
    pools: Sequence[Pool],
    before: LimitRequests | None,
    after: LimitRequests,
) -> Preview:
    """Returns what the limits in `after` would do. `before` is None while rigd enforces no budget."""
    busy = _busy(bounds, after)
    shares = allot(busy, pools)
    before_w = {bus_id: card_bounds.counted_w for bus_id, card_bounds in bounds.items()}
    if before is not None:
        before_w |= {bus_id: share.limit_w for bus_id, share in allot(_busy(bounds, before), pools).items()}

    caps = []
    for card in cards:
        ask, share = after.get(card.bus_id), shares.get(card.bus_id)
        if ask or share:
            asked_w = ask.limit_w if ask else busy[card.bus_id].ceiling_w
            reason = ask.reason if ask else "the card's default"
            busy_w, outcome = share.limit_w if share else asked_w, _outcome(asked_w, reason, ask, share)
            if share and share.bound_by:
                reason = f"its share of {share.bound_by.group.label}"
            caps.append(CapEffect(card.bus_id, card.index, asked_w, busy_w, reason, outcome))

    owner_w = {bus_id: ask.limit_w for bus_id, ask in after.items() if ask and ask.limit_w}
    found = Preview(caps, [], [], [])
    for pool in pools:
        group = pool.group
        columns = ((before_w[m], busy[m].ceiling_w, shares[m].limit_w) for m in pool.members)
        totals_w = [sum(column) for column in zip((0, 0, 0), *columns, strict=True)]
        effect = BudgetEffect(
            group.name, *(round(w, 1) for w in (group.budget_w, *map(group.load_w, totals_w)))
        )
        (found.circuits if isinstance(group, Circuit) else found.psus).append(effect)
        found.warnings.extend(report.on_enforced(pool, bounds, owner_w, cards))
    return found


def _outcome(asked_w: float | None, reason: str, ask: LimitRequest | None, share: Share | None) -> str:
    if asked_w is None:
        return f"would not be capped: {reason}"
    if share and share.limit_w > asked_w:
        return f"would stay at {share.limit_w:g} W, since rigd cannot set {asked_w:g} W there now"
    if share and share.bound_by:
        return (
            f"would get {share.limit_w:g} W and not {asked_w:g} W, so that {share.bound_by.group.label} holds"
        )
    return (
        f"would get {reason}"
        if ask and ask.given_w == asked_w
        else f"would get {asked_w:g} W, which is {reason}"
    )


def _busy(bounds: BoundsByCard, asks: LimitRequests) -> dict[str, CardBounds]:
    def ceiling_w(card_bounds: CardBounds, ask: LimitRequest | None) -> float:
        return max(card_bounds.least_w, (ask and ask.limit_w) or card_bounds.default_w)

    return {
        bus_id: replace(card_bounds, activity="job", ceiling_w=ceiling_w(card_bounds, asks.get(bus_id)))
        for bus_id, card_bounds in bounds.items()
    }
