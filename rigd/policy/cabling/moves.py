"""Tells a card that was moved from one that was renumbered.

rigd cannot see power cables. They may have gone with a card that was moved, or have stayed with the slot, so
the card may be on the budgets of either until the owner says which.
"""

from collections.abc import Collection, Mapping

from rigd.model.cabling import Cabling, CardCabling, Listing, Spot
from rigd.policy.cabling.addresses import kind_of


def _has_port(spot: Spot) -> bool:
    """Returns False if no port shows above the card, as in some virtual machines."""
    return spot.place != spot.bus_id


def slot_of(spot: Spot) -> str:
    """Returns a name for a card's slot.

    Where no port shows, the name includes the card's position, since an address alone names the same slot
    only while the cards before it stay the same.
    """
    return spot.place if _has_port(spot) else f"{spot.bus_id} #{spot.order}"


def _way_down(spot: Spot) -> str:
    """Returns the place without its root's bus number, which firmware may also change."""
    return spot.place.split(":", 2)[-1] if _has_port(spot) else ""


def has_moved(before: Spot, now: Spot) -> bool:
    renumbered = before.order == now.order and _way_down(before) == _way_down(now)
    return before.place != now.place and not renumbered


def newcomer(spot: Spot, memory: Cabling, labels: Collection[str], present: Collection[str]) -> CardCabling:
    """Returns the cabling of a card that rigd has not met.

    It has probably taken the cables that it found. It may be on any supply if its slot was empty, or if the
    slot's card is still present and may have kept them. A card that no circuit lists counts against them all.
    """
    supplies = [label for label in labels if kind_of(label) == "supply" and memory.cards]
    found = memory.slots.get(slot_of(spot))
    was_vacated = any(
        slot_of(card.spot) == slot_of(spot) for uuid, card in memory.cards.items() if uuid in present
    )
    return CardCabling(spot, maybe=(*(found or ()), *(supplies if found is None or was_vacated else ())))


def follow(
    before: CardCabling,
    spot: Spot,
    listings: tuple[Listing, ...],
    slots: Mapping[str, Collection[str]],
    labels: Collection[str],
) -> CardCabling:
    """Returns a card's cabling now that it is at `spot`. `labels` names every budget that it can be on."""
    maybe = set(before.maybe)
    if has_moved(before.spot, spot):
        maybe.update(slots.get(slot_of(spot), labels))
    renamed = {kind_of(label) for label in maybe if label not in labels}
    maybe = {label for label in labels if label in maybe or kind_of(label) in renamed}
    # To list a card anew is to say where it is. To rename its circuit is not.
    edited = {kind_of(listing.label) for listing in set(before.listings) ^ set(listings)}
    edited -= {kind_of(listing.label) for listing in before.listings if listing.label not in labels}
    maybe -= {listing.label for listing in listings}
    return CardCabling(
        spot, listings, tuple(sorted(label for label in maybe if kind_of(label) not in edited))
    )
