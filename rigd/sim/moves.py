"""Moves, swaps, adds and renumbers the cards of a simulated rig.

The moves are kept in the simulator's folder, and applied to the rig file anew at each start.
"""

import uuid
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from rigd.model.values import BusId, CardId
from rigd.runtime import jobfiles
from rigd.sim.rigfile import CardSpec, Device, Rig

D = TypeVar("D", bound=Device)

FILE = "moves.json"
_OF_THE_SLOT = (*Device.__struct_fields__, "slot", "nvlink")


class Move(msgspec.Struct, frozen=True):
    kind: str  # One of faultnames.MOVES.
    uuids: tuple[str, ...] = ()
    model: str = ""  # The model of a card that is added.

    @property
    def needs_reboot(self) -> bool:
        return self.kind != "add"


def read(folder: Path) -> list[Move]:
    path = folder / FILE
    return msgspec.json.decode(path.read_bytes(), type=list[Move]) if path.exists() else []


def append(folder: Path, move: Move) -> None:
    jobfiles.write_json(folder / FILE, msgspec.to_builtins([*read(folder), move]))


def apply(rig: Rig, moves: Iterable[Move]) -> Rig:
    """Returns the rig after these moves, with a UUID on every card and a port above every device."""
    rig = _with_uuids_and_ports(rig)
    for move in moves:
        chosen = [card for card in rig.cards if card.uuid in move.uuids]
        others = [card for card in rig.cards if card not in chosen]
        match move.kind, chosen:
            case "swap", [first, second]:
                rig = replace(rig, cards=(*others, _in_slot_of(first, second), _in_slot_of(second, first)))
            case "bridge", [first, second]:
                beside = BusId(f"{first.bus_id[:-4]}{int(first.bus_id[-4:-2], 16) + 1:02x}.0")
                joined = replace(second, bus_id=beside, port=first.port, behind=first.behind)
                rig = replace(rig, cards=(*others, first, joined))
            case "move", [card]:
                rig = replace(rig, cards=(*others, _in_slot_of(card, _in_new_slot(rig, card.model))))
            case "add", []:
                added = replace(_in_new_slot(rig, move.model), uuid=CardId(move.uuids[0]))
                rig = replace(rig, cards=(*others, added))
            case "renumber", _:
                rig = _renumbered(rig)
    return replace(rig, cards=tuple(_in_bus_order(rig.cards)))


def _in_bus_order(cards: Iterable[CardSpec]) -> list[CardSpec]:
    return sorted(cards, key=lambda card: (len(card.bus_id), card.bus_id))


def _bus(address: str) -> int:
    return int(address.split(":")[1], 16)


def _free_ports(domain: str, bus: int, taken: set[str]) -> Iterator[BusId]:
    names = (f"{domain}:{(bus + n // 32) % 256:02x}:{n % 32:02x}" for n in count(0 if bus else 1))
    return (BusId(f"{name}.0") for name in names if name not in taken)


def _taken(rig: Rig) -> set[str]:
    return {name[:-2] for device in rig.devices for name in (device.bus_id, device.port) if name}


def _with_uuids_and_ports(rig: Rig) -> Rig:
    taken = _taken(rig)
    port_bus: dict[str | None, int] = {None: 0}  # The bus of the ports below each switch.
    for switch in rig.switches:
        port_bus[switch.name] = port_bus[switch.behind] if switch.hidden else _bus(switch.bus_id) + 1

    def with_port(device: D) -> D:
        port = device.port or next(_free_ports(device.bus_id.split(":")[0], port_bus[device.behind], taken))
        taken.add(port[:-2])
        return replace(device, port=port)

    def with_uuid(card: CardSpec) -> CardSpec:
        derived = CardId(f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, card.bus_id + card.model)}")
        return replace(card, uuid=card.uuid or derived)

    switches = tuple(switch if switch.hidden else with_port(switch) for switch in rig.switches)
    cards = tuple(with_uuid(with_port(card)) for card in _in_bus_order(rig.cards))
    return replace(rig, switches=switches, cards=cards)


def _in_slot_of(card: CardSpec, other: CardSpec) -> CardSpec:
    return replace(card, **{key: getattr(other, key) for key in _OF_THE_SLOT})


def _in_new_slot(rig: Rig, model: str) -> CardSpec:
    """Returns a card in a slot that has never held one, after all the others on the bus."""
    last = _in_bus_order(rig.cards)[-1]
    domain = last.bus_id.split(":")[0]
    bus = 1 + max(_bus(device.bus_id) for device in rig.devices if device.bus_id.startswith(domain))
    # The function number sets it apart from the ports that cards have left.
    port = BusId(f"{domain}:00:{bus % 32:02x}.{1 + bus // 32 % 7}")
    return CardSpec(BusId(f"{domain}:{bus % 256:02x}:00.0"), last.link, port=port, model=model)


def _renumbered(rig: Rig) -> Rig:
    """Raises all bus numbers below the root ports by one, as a new NVMe drive does."""

    def shifted(address: str) -> BusId:
        domain, _, rest = address.split(":")
        return BusId(f"{domain}:{(_bus(address) + 1) % 256:02x}:{rest}")

    below_root = {switch.name for switch in rig.switches if not switch.hidden}

    def renumber(device: D) -> D:
        port = shifted(device.port) if device.port and device.behind in below_root else device.port
        return replace(device, bus_id=shifted(device.bus_id), port=port)

    cards = (replace(renumber(card), nvlink=card.nvlink and shifted(card.nvlink)) for card in rig.cards)
    return replace(rig, switches=tuple(map(renumber, rig.switches)), cards=tuple(cards))
