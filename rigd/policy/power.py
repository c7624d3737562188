"""The cap that each card should have, and how the caps stand against circuits and supplies."""

from collections.abc import Iterable, Mapping, Sequence

from rigd.model.cards import Budget, Cap, Card, name_cards
from rigd.model.config import Circuit, Config, Psu
from rigd.model.readings import Fault, Identity, Sighting
from rigd.model.values import PowerLimit

ALL_CARDS = "all"  # the key of a `power set` for the whole rig; the other keys are UUIDs
TOLERANCE_W = 0.5


def asked_limit(
    identity: Identity, config: Config, overrides: Mapping[str, PowerLimit]
) -> tuple[PowerLimit, str] | None:
    """The limit that applies to a card, and where it comes from."""
    sources = (
        (overrides.get(identity.uuid) or overrides.get(ALL_CARDS), "`rigctl power set`"),
        (config.settings_for(identity.bus_id, identity.uuid).limit, "[[gpu]] limit"),
        (config.power.limit, "[power] limit"),
    )
    return next(((limit, source) for limit, source in sources if limit), None)


def cap(seen: Sighting, asked: tuple[PowerLimit, str] | None, last_failure: Fault | None) -> Cap:
    if asked is None or seen.identity is None:
        return Cap()
    limit, source = asked
    low_w, high_w = seen.identity.min_limit_w, seen.identity.max_limit_w
    reason = f"{limit} from {source}"
    asked_w = limit.watts(seen.identity.default_limit_w)
    if asked_w is None or low_w is None or high_w is None:
        return Cap("unenforced", None, f"{reason}, but this card has no adjustable limit")
    wanted_w = float(min(max(round(asked_w), low_w), high_w))
    if wanted_w != round(asked_w):
        reason += f", clamped to this board's range of {low_w:g} to {high_w:g} W"
    if seen.fault is None and matches(seen.sensors.limit_w, wanted_w):
        return Cap("held", wanted_w, reason)
    if last_failure is None:
        return Cap("pending", wanted_w, reason)
    # Waiting mends neither of these, so jobs run on such a card and are told.
    lasting = last_failure.kind in ("denied", "unsupported")
    return Cap("unenforced" if lasting else "failed", wanted_w, f"{reason}, but {last_failure.message}")


def matches(limit_w: float | None, wanted_w: float) -> bool:
    return limit_w is not None and abs(limit_w - wanted_w) <= TOLERANCE_W


def budget(group: Circuit | Psu, cards: Sequence[Card]) -> Budget:
    members = [card for card in cards if card.bus_id in group.gpus or card.uuid in group.gpus]

    def load_w(values: Iterable[float | None]) -> float | None:
        listed = list(values)
        return None if None in listed else round(group.load_w(sum(filter(None, listed))), 1)

    return Budget(
        name=group.name,
        gpus=tuple(card.bus_id for card in members),
        budget_w=round(group.budget_w, 1),
        # A card whose limit cannot be read counts at the highest that it may hold.
        allocated_w=load_w(card.limit_w or card.max_limit_w for card in members),
        draw_w=load_w(card.power_w for card in members),
    )


def warnings(config: Config, cards: Sequence[Card]) -> list[str]:
    uncapped: dict[str, list[Card]] = {}
    for card in cards:
        if card.cap.state in ("failed", "unenforced"):
            uncapped.setdefault(card.cap.reason, []).append(card)
    found = [f"Not capped: {name_cards(group)}: {reason}." for reason, group in uncapped.items()]
    groups: tuple[Circuit | Psu, ...] = (*config.circuits, *config.psus)
    return found + [line for group in groups if (line := _overload(group, budget(group, cards)))]


def _overload(group: Circuit | Psu, use: Budget) -> str | None:
    if use.allocated_w is None or use.allocated_w <= use.budget_w or not use.gpus:
        return None
    base_w = group.load_w(0)
    even_w = int((group.budget_w - base_w) / (group.load_w(len(use.gpus)) - base_w) + 1e-9)
    return (
        f"The limits on {use.name} add up to {use.allocated_w:,.0f} W, over its budget of "
        f"{use.budget_w:,.0f} W. rigd does not lower caps for a budget: {max(even_w, 0)} W a card would fit."
    )
