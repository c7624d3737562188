"""The way that codes take between the ranks, until each owner has the sum of one shard.

NCCL pins about 19 MB of host memory for each rank that another sends to, so sending to all would take 12 GB
at 26 ranks. Here the ranks stand in small rings, level upon level, and send only to the next in each ring.
Every hop rounds a partial sum once more, so the rings are as short as the limit on pairs allows.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

MOST_PAIRS = 64  # This bounds the pairs of a sender and a receiver, unless two levels take more.
# Ranks that own no shard lengthen their rings and the gathering. One counts as this many roundings.
SPARE_RANK_COST = 1.25


@dataclass(frozen=True)
class Transfer:
    peer: int
    shards: range


@dataclass(frozen=True)
class Hop:
    send: Transfer | None = None
    receive: Transfer | None = None


@dataclass(frozen=True)
class Route:
    hops: tuple[Hop, ...]  # Every rank has as many, though some may be empty.
    shard: int | None  # The rank ends up with the sum of this one.


@functools.cache
def ring_sizes(ranks: int) -> tuple[int, ...]:
    """Returns the size of the rings at each level. Their product is the number of shards."""

    def cost(sizes: tuple[int, ...]) -> float:
        return sum(size - 1 for size in sizes) / 2 + SPARE_RANK_COST * (ranks - math.prod(sizes))

    ways = (
        sizes
        for shards in range(ranks, ranks // 2, -1)
        for sizes in _factorings(shards, max(2, MOST_PAIRS // ranks), shards)
        if ranks - shards <= math.prod(sizes[1:])  # Each ring of the first level takes one spare rank.
    )
    return min(ways, key=cost)


def _factorings(number: int, most_factors: int, largest: int) -> Iterator[tuple[int, ...]]:
    if number == 1:
        yield ()
    for factor in range(min(number, largest), 1, -1) if most_factors else ():
        if number % factor == 0:
            yield from ((factor, *rest) for rest in _factorings(number // factor, most_factors - 1, factor))


@functools.cache
def routes(ranks: int) -> tuple[Route, ...]:
    """Returns each rank's route. The first rings, which carry most, are of neighbours, and so of one rig."""
    sizes = ring_sizes(ranks)
    hops: list[list[Hop]] = [[] for _ in range(ranks)]
    summing = {range(math.prod(sizes)): list(range(ranks))}  # These ranks hold parts of these shards' sums.
    for size in sizes:
        before, summing = summing, {}
        for shards, holders in before.items():
            count, length = len(shards) // size, len(holders)
            parts = [shards[place * count : (place + 1) * count] for place in range(size)]
            for number in range(count):
                ring = holders[number * length // count : (number + 1) * length // count]
                for place, rank in enumerate(ring):
                    hops[rank] += _around(ring, place, parts)
                for part, owner in zip(parts, ring, strict=False):
                    summing.setdefault(part, []).append(owner)
        longest = max(map(len, hops))
        hops = [own + [Hop()] * (longest - len(own)) for own in hops]
    owned = {holders[0]: shards[0] for shards, holders in summing.items()}
    return tuple(Route(tuple(own), owned.get(rank)) for rank, own in enumerate(hops))


def _around(ring: list[int], place: int, parts: list[range]) -> Iterator[Hop]:
    """Yields one member's hops. Each part goes once around the ring, and ends at the place of its number."""

    def transfer(peer_place: int, part: int) -> Transfer | None:
        part %= len(ring)
        return Transfer(ring[peer_place % len(ring)], parts[part]) if part < len(parts) else None

    for turn in range(1, len(ring)):
        yield Hop(transfer(place + 1, place - turn), transfer(place - 1, place - turn - 1))
