"""The answer of `rigctl topo`."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from rigd.model.cards import Card, CardState
from rigd.model.links import LinkResult, Segment, Sharing
from rigd.model.probes import Results
from rigd.model.readings import Hop, Sighting
from rigd.policy.links import pcie


class Placed(Struct, frozen=True):
    index: int | None
    bus_id: str
    name: str | None
    model: str | None
    state: CardState
    slot: str | None
    numa_node: int | None
    path: tuple[Hop, ...]
    links: Sequence[Segment]
    narrowest: str | None
    narrowest_gb_per_s: float | None
    measured: LinkResult | None
    nvlinks: dict[str, int]  # The number of NVLinks to each peer.
    p2p_peers: tuple[str, ...] | None
    acs_ports: tuple[str, ...] | None


class Uplink(Struct, frozen=True):
    bus_id: str
    gpus: Sequence[str]
    gb_per_s: float | None
    oversubscription: float | None  # What its cards' own links could carry, divided by what it can.


class Topology(Struct, frozen=True):
    gpus: Sequence[Placed]
    uplinks: Sequence[Uplink]
    shared: Sequence[Sharing]


def topology(
    cards: Sequence[Card],
    sightings: Sequence[Sighting],
    paths: Mapping[str, Sequence[Segment]],
    results: Results,
    peers: Sequence[tuple[int, int]] | None,
) -> Topology:
    by_index = {card.index: card.bus_id for card in cards}
    placed = []
    for card, seen in zip(cards, sightings, strict=True):
        path = paths.get(card.bus_id, ())
        narrowest = pcie.narrowest(path) if path else None
        nvlinks = seen.identity.nvlink_peers if seen.identity else ()
        peer_indices = (a if b == card.index else b for a, b in peers or () if card.index in (a, b))
        placed.append(
            Placed(
                index=card.index,
                bus_id=card.bus_id,
                name=card.name,
                model=card.model,
                state=card.state,
                slot=card.slot,
                numa_node=card.numa_node,
                path=card.path,
                links=path,
                narrowest=narrowest.bus_id if narrowest else None,
                narrowest_gb_per_s=narrowest.gb_per_s if narrowest else None,
                measured=results.links.get(card.uuid or ""),
                nvlinks={peer: nvlinks.count(peer) for peer in nvlinks},
                p2p_peers=None
                if peers is None
                else tuple(by_index[index] for index in peer_indices if index in by_index),
                acs_ports=seen.slot.acs_ports if seen.slot else None,
            )
        )
    uplinks = []
    for bus_id, below in pcie.uplinks(paths).items():
        rate = next(segment.gb_per_s for segment in paths[below[0]] if segment.bus_id == bus_id)
        own = [paths[card][-1].gb_per_s for card in below]
        uplinks.append(
            Uplink(
                bus_id, below, rate, round(sum(filter(None, own)) / rate, 2) if rate and all(own) else None
            )
        )
    return Topology(placed, uplinks, results.shared)
