"""Reads a configuration against the cards that are there."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from rigd.model.cabling import Cabling, Listing, Meanings, Spot
from rigd.model.config import Circuit, Config, GpuSettings, Psu
from rigd.model.readings import Sighting
from rigd.model.values import CardId, CardRef
from rigd.policy.cabling import addresses, moves
from rigd.policy.links.pcie import place_of

G = TypeVar("G", Circuit, Psu)

_EVERY_CARD = "*"  # The spelling in the only table of its kind, if that lists no card.


@dataclass(frozen=True)
class Resolved:
    """A configuration that has been read against the cards that are there.

    `config` names each card by UUID, or by today's address if its UUID is unknown.
    """

    config: Config
    memory: Cabling
    on_no_circuit: frozenset[str] = frozenset()  # By UUID.
    renumbered: Mapping[str, str] = field(default_factory=dict)  # Today's address, by the configured one.
    absent: tuple[str, ...] = ()  # Addresses and UUIDs that mean no card that rigd knows.


@dataclass(frozen=True)
class Survey:
    """Where the cards are. The sets have UUIDs, or the address of a card that has told none."""

    spots: Sequence[Spot]
    missing: Collection[str] = ()  # These have left the bus, and the owner has not given them up.
    uncappable: Collection[str] = ()
    silent: Collection[str] = ()  # These do not answer, and may be at work all the same.


def survey(sightings: Sequence[Sighting]) -> Survey:
    present = sorted((seen for seen in sightings if seen.is_present), key=lambda s: (len(s.bus_id), s.bus_id))
    return Survey(
        [
            Spot(seen.uuid, seen.bus_id, place_of(seen.bus_id, seen.slot.path if seen.slot else ()), order)
            for order, seen in enumerate(present)
        ],
        {seen.uuid for seen in sightings if seen.uuid and not seen.is_present},
        {seen.uuid or seen.bus_id for seen in sightings if seen.is_uncappable},
        {seen.uuid or seen.bus_id for seen in sightings if seen.fault and seen.fault.kind == "hung"},
    )


def resolve(config: Config, found: Survey, memory: Cabling) -> Resolved:
    """Works out which budgets each card counts against.

    A card on no circuit counts against all of them. One that cannot be capped does not, since the manual has
    its owner add its draw to other_watts.
    """
    spots = found.spots
    meanings = addresses.read(address_tables(config), memory.meanings or {}, spots, memory.cards)
    listed = _listings(config, meanings, spots)
    labels = [group.label for group in config.groups if group.room_w > 0]
    circuits = {circuit.label for circuit in config.circuits if circuit.room_w > 0}
    present = {spot.card for spot in spots}
    elsewhere = {each.label for card, own in listed.items() if card not in present for each in own}

    cards, slots, on_no_circuit = dict(memory.cards), dict(memory.slots), set()
    homes: dict[str, set[str]] = {}
    for spot in spots:
        listings = tuple(sorted(listed.get(spot.card, ())))
        own = homes[spot.uuid or spot.bus_id] = {listing.label for listing in listings}
        before = memory.cards.get(spot.uuid or "") or moves.newcomer(
            spot, memory, labels, present if spot.uuid else ()
        )
        if spot.uuid is None:  # It may be any listed card that has not been found, or its slot's last one.
            own.update(elsewhere)
            if elsewhere or spot.bus_id not in found.uncappable:
                own.update(memory.slots.get(moves.slot_of(spot), ()))
            if spot.bus_id in found.silent:
                own.update(moves.follow(before, spot, listings, memory.slots, labels).maybe)
                own.update(circuits if circuits.isdisjoint(own) else ())
            continue
        cards[spot.uuid] = moves.follow(before, spot, listings, memory.slots, labels)
        if circuits and circuits.isdisjoint(own):
            on_no_circuit.add(spot.uuid)
            own.update(() if spot.uuid in found.uncappable else circuits)
        own.update(cards[spot.uuid].maybe)
        slots[moves.slot_of(spot)] = tuple(sorted(own))

    def with_cards(group: G) -> G:
        return replace(group, gpus=tuple(CardRef(card) for card, own in homes.items() if group.label in own))

    resolved = replace(
        config,
        circuits=tuple(map(with_cards, config.circuits)),
        psus=tuple(map(with_cards, config.psus)),
        gpus=_settings(config, meanings, spots),
    )
    return Resolved(
        resolved,
        Cabling(cards, meanings, slots),
        frozenset(on_no_circuit),
        _renumbered(meanings, spots),
        _absent(config, meanings, {*present, *found.missing}),
    )


def with_doubts(memory: Cabling, uuid: str, labels: tuple[str, ...]) -> Cabling:
    """Returns the memory with these as the budgets that the card may have joined."""
    return replace(memory, cards=memory.cards | {uuid: replace(memory.cards[uuid], maybe=labels)})


def _is_uuid(card_id: str) -> bool:
    return card_id.startswith("GPU-")


def _label(gpu: GpuSettings) -> str:
    """Labels a [[gpu]] entry by its settings, since the owner may correct its address."""
    return f"gpu {gpu.name}" if gpu.name else f"gpu {gpu.limit}, {gpu.expect}, {gpu.schedulable}"


def address_tables(config: Config) -> dict[str, list[str]]:
    """Returns the bus addresses that the configuration names, by the label of their table."""
    written: list[tuple[str, str]] = [(_label(gpu), gpu.id) for gpu in config.gpus]
    written += (
        (group.label, card) for group in config.groups for card in group.gpus if config.id_of(card) == card
    )
    tables: dict[str, list[str]] = {}
    for label, card_id in written:
        if not _is_uuid(card_id):
            tables.setdefault(label, []).append(card_id)
    return tables


def _meant(label: str, card_id: str, meanings: Meanings) -> tuple[str, ...]:
    return (card_id,) if _is_uuid(card_id) else meanings[label][card_id]


def _listings(config: Config, meanings: Meanings, spots: Sequence[Spot]) -> dict[str, set[Listing]]:
    by_id = {gpu.id: gpu for gpu in config.gpus}
    listed: dict[str, set[Listing]] = {}
    for groups in (config.circuits, config.psus):
        for group in groups:
            named = [(spot.card, _EVERY_CARD) for spot in spots if len(groups) == 1 and not group.gpus]
            for spelling in group.gpus:
                card_id = config.id_of(spelling)
                assert card_id
                label = group.label if card_id == spelling else _label(by_id[card_id])
                named += ((card, spelling) for card in _meant(label, card_id, meanings))
            for card, how in named:
                listed.setdefault(card, set()).add(Listing(group.label, str(how)))
    return listed


def _settings(config: Config, meanings: Meanings, spots: Sequence[Spot]) -> tuple[GpuSettings, ...]:
    """Returns each card's settings. If two entries mean one card, the second only fills the first's gaps."""
    ids = {spot.card: spot.uuid or spot.bus_id for spot in spots}
    found: dict[str, GpuSettings] = {}
    for gpu in config.gpus:
        cards = _meant(_label(gpu), gpu.id, meanings)
        present = [ids[card] for card in cards if card in ids]
        meant = present or [card for card in cards if _is_uuid(card)][-1:]
        for card_id in meant:
            first = found.get(card_id, GpuSettings(gpu.id))
            found[card_id] = GpuSettings(
                CardId(card_id),
                first.name or (gpu.name if card_id == meant[0] else None),
                first.limit or gpu.limit,
                first.expect or gpu.expect,
                first.schedulable and gpu.schedulable,
                first.foreign_above_gib or gpu.foreign_above_gib,
                first.curve or gpu.curve,
                first.clock_mhz or gpu.clock_mhz,
            )
    return tuple(found.values())


def _renumbered(meanings: Meanings, spots: Sequence[Spot]) -> dict[str, str]:
    today = {spot.card: spot.bus_id for spot in spots}
    return {
        address: today[card]
        for table in meanings.values()
        for address, cards in table.items()
        for card in cards
        if today.get(card, address) != address
    }


def _absent(config: Config, meanings: Meanings, known: set[str]) -> tuple[str, ...]:
    spellings = {*(gpu.id for gpu in config.gpus), *(card for group in config.groups for card in group.gpus)}
    absent = {
        str(card) for card in spellings if _is_uuid(card) and config.id_of(CardRef(card)) == card
    } - known
    absent.update(
        address for table in meanings.values() for address, cards in table.items() if known.isdisjoint(cards)
    )
    return tuple(sorted(absent))
