"""Remembers which card each bus address in the configuration meant.

Addresses shift when a device is added or removed, so a table that has not been edited keeps its cards. In
one that has, an address may have been typed before the shift or after it. If the table as it reads today has
all the cards that it had, the owner has corrected it. Otherwise the address means both cards.
"""

from collections.abc import Collection, Mapping, Sequence

from rigd.model.cabling import CardCabling, Meanings, Spot

Tables = Mapping[str, Collection[str]]  # The addresses in each table, by its label.
_Table = Mapping[str, tuple[str, ...]]


def kind_of(label: str) -> str:
    """Returns circuit, supply or gpu."""
    return label.partition(" ")[0]


def read(
    tables: Tables, before: Meanings, spots: Sequence[Spot], known: Mapping[str, CardCabling]
) -> Meanings:
    """Returns the cards that each address means now. `known` has the cards that were seen before."""
    here = {spot.bus_id: spot for spot in spots}
    newcomers = [spot for spot in spots if spot.uuid not in known]
    meanings: Meanings = {}
    for label, addresses in tables.items():
        meant = _read_table(label, addresses, before, here)
        meanings[label] = {
            address: _with_successor(address, cards, newcomers, here, known)
            for address, cards in meant.items()
        }
    return meanings


def _read_table(label: str, addresses: Collection[str], before: Meanings, here: Mapping[str, Spot]) -> _Table:
    own = before.get(label, {})
    if own.keys() == set(addresses):
        return own
    today = {address: (here[address].card,) if address in here else () for address in addresses}
    had = _cards(own) & {spot.card for spot in here.values()}
    if had and had <= _cards(today):
        return today
    same_kind = [table for other, table in before.items() if kind_of(other) == kind_of(label)]
    if renamed := next((table for table in same_kind if table.keys() == set(addresses)), None):
        return renamed
    earlier = {address: cards for table in (*same_kind, own) for address, cards in table.items()}
    if kind_of(label) == "gpu":  # A name cannot go to two cards.
        return {address: earlier.get(address) or today[address] for address in addresses}
    return {
        address: tuple(dict.fromkeys((*earlier.get(address, ()), *today[address]))) for address in addresses
    }


def _cards(table: _Table) -> set[str]:
    return {card for cards in table.values() for card in cards}


def _with_successor(
    address: str,
    cards: tuple[str, ...],
    newcomers: Sequence[Spot],
    here: Mapping[str, Spot],
    known: Mapping[str, CardCabling],
) -> tuple[str, ...]:
    """Returns an address's cards, with any new card that takes over.

    A new card takes over from one that has gone from its slot, and takes an address that meant no card.
    """
    if not cards:
        return tuple(spot.card for spot in newcomers if spot.bus_id == address)
    if any(spot.card in cards for spot in here.values()):
        return cards
    named = {f"@{spot.place}": spot.card for spot in here.values()}  # These have told their UUIDs by now.
    places = {known[card].spot.place for card in cards if card in known}
    successors = (spot.uuid for spot in newcomers if spot.uuid and spot.place in places)
    return (*(named.get(card, card) for card in cards), *successors)
