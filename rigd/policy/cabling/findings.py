"""Findings on cards whose circuit or supply is not known for sure."""

from collections.abc import Iterator, Sequence

from rigd.model.cabling import CardCabling
from rigd.model.cards import Card, name_cards
from rigd.model.health import Finding
from rigd.policy.cabling.addresses import kind_of
from rigd.policy.cabling.resolve import Resolved

_EACH = "It counts against each of them, so their other cards may get fewer watts."
_RELOAD = "run `sudo rigctl reload`"


def find(resolved: Resolved, cards: Sequence[Card]) -> Iterator[Finding]:
    present = [card for card in cards if card.state != "missing"]
    yield from _on_no_circuit([card for card in present if card.uuid in resolved.on_no_circuit])
    for card in present:
        if cabling := resolved.memory.cards.get(card.uuid or ""):
            yield from _in_doubt(card, cabling)
    if shifted := [card for card in cards if card.bus_id in resolved.renumbered.values()]:
        yield Finding(
            "renumbered",
            "info",
            tuple(card.bus_id for card in shifted),
            f"{name_cards(shifted)}: the configuration has an old bus address, so rigd follows the card.",
            "Write UUIDs in place of the addresses. `rigctl init -` prints them.",
            evidence=tuple(
                f"{then} means the card at {now}" for then, now in sorted(resolved.renumbered.items())
            ),
        )


def _on_no_circuit(cards: Sequence[Card]) -> Iterator[Finding]:
    uncappable = [card for card in cards if card.state == "unmanaged" or card.min_limit_w is None]
    for card in uncappable:
        message = f"{card.where} is on no circuit, and rigd cannot cap it."
        advice = "See that other_watts of its circuit covers its draw."
        yield Finding("no_circuit", "info", (card.bus_id,), message, advice)
    if cappable := [card for card in cards if card not in uncappable]:
        yield Finding(
            "no_circuit",
            "warn",
            tuple(card.bus_id for card in cappable),
            f"{cappable[0].where} is on no circuit."
            if len(cappable) == 1
            else f"{name_cards(cappable)} are on no circuit.",
            f"Add each card's UUID to `gpus` of the [[circuit]] that it draws from, and {_RELOAD}.",
            "While budgets are held, such a card stays at its lowest limit and counts against every circuit.",
            tuple(f"{card.label} is {card.uuid}" for card in cappable),
        )


def _in_doubt(card: Card, cabling: CardCabling) -> Iterator[Finding]:
    gpus, listed = (card.bus_id,), cabling.listed_budgets
    if cabling.maybe:
        own = f"only {' and '.join(listed)}" if listed else "none of them"
        yield Finding(
            "cabling",
            "warn",
            gpus,
            f"{card.where} is new in its slot, and may draw from {' or '.join(cabling.maybe)}.",
            f"Follow its power cables. If it draws from {own}, run `sudo rigctl gpu accept {card.bus_id} "
            f'--cables`. Otherwise list "{card.uuid}" where it belongs in the configuration, and {_RELOAD}.',
            _EACH,
        )
    for kind in ("circuit", "supply"):
        if len(twice := [label for label in listed if kind_of(label) == kind]) > 1:
            yield Finding(
                "cabling",
                "warn",
                gpus,
                f"{card.where} may be on {' or on '.join(twice)}; the configuration can be read either way.",
                f'List it as "{card.uuid}" under the right one only, and {_RELOAD}.',
                _EACH,
                tuple(
                    f"{each.label} has {each.spelling}" for each in cabling.listings if each.label in twice
                ),
            )
