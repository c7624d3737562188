"""Averages a bucket of gradients over the ranks, and sends 4 or 8 bits for each value.

Each chunk takes these steps:
1. An ordinary all-reduce sums the tiles that are sent exactly, and each column's typical size.
2. The other tiles are divided by those sizes, cut into blocks and rotated.
3. The blocks' codes go around the rings of routes.py, until each shard's owner has its sum.
4. All ranks gather the sums' codes and decode them. That takes exact sums and single products only, so they
   get the same bits, also on unlike cards.

Two ranks swap their whole messages instead, each with its own columns' sizes. That sends no more bytes,
takes one collective for three, and rounds each value once.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rigd.runtime.ddp import codec, routes, tiles
from rigd.runtime.ddp.chunk import Chunk
from rigd.runtime.ddp.codec import BLOCK
from rigd.runtime.ddp.lane import Lane, Rest
from rigd.runtime.ddp.tiles import Shape

CHUNKS_AT_ONCE = 2  # One is encoded while the other is on its way. Only these take scratch memory.

Waits = Iterator[Sequence[Any]]  # It yields the collectives that it has started, and needs before it goes on.


def average(lane: Lane, bucket: Tensor, shapes: tuple[Shape, ...], bits: int) -> Rest:
    """Sends the first chunks on their way, so that the link does not wait for the bucket before to end."""
    average_chunk = _by_swapping if lane.size == 2 else _in_rings
    waiting: deque[Waits] = deque()
    running: deque[tuple[Waits, Sequence[Any]]] = deque()
    for tiles_of_chunk in tiles.chunks(shapes, bits, lane.chunk_values):
        first_group = lane.models_group if len(waiting) < CHUNKS_AT_ONCE else lane.group
        chunk = Chunk(bucket, tiles_of_chunk, bits, lane.rotations.draw())
        waiting.append(average_chunk(lane, first_group, chunk))

    def start_more() -> None:
        while waiting and len(running) < CHUNKS_AT_ONCE:
            steps = waiting.popleft()
            running.append((steps, next(steps)))

    def finish() -> None:
        while running:
            chunk, started = running.popleft()
            for collective in started:
                collective.wait()
            if (more := next(chunk, None)) is not None:
                running.append((chunk, more))
            start_more()

    start_more()
    return finish


def _in_rings(lane: Lane, first_group: Any, chunk: Chunk) -> Waits:
    means = chunk.exact_values().div_(lane.size)
    yield [dist.all_reduce(means, group=first_group, async_op=True)]

    chunk.put_exact(means)
    if not chunk.blocks:
        return
    shards = math.prod(routes.ring_sizes(lane.size))
    blocks = chunk.rotated_blocks(means, lane.size, multiple_of=shards).view(shards, -1, BLOCK)
    yield from _sum_shards(lane, blocks, chunk.bits)
    messages = blocks.new_empty(lane.size, blocks.shape[1] * codec.block_bytes(chunk.bits), dtype=torch.uint8)
    yield [_gather(lane, blocks, messages, chunk.bits)]

    for matrix, place, sizes in chunk.places(chunk.restore(messages[:shards], blocks), means):
        torch.mul(place, sizes, out=matrix)


def _by_swapping(_lane: Lane, first_group: Any, chunk: Chunk) -> Waits:
    halves = chunk.exact_values().div_(2)
    own = halves.view(torch.uint8)
    exact_bytes = len(own)
    if chunk.blocks:
        own = torch.cat([own, codec.encode(chunk.rotated_blocks(halves, ranks=2), chunk.bits)])
    messages = [torch.empty_like(own) for _ in range(2)]
    yield [dist.all_gather(messages, own, group=first_group, async_op=True)]

    exact = [message[:exact_bytes].view(torch.float32) for message in messages]
    chunk.put_exact(exact[0] + exact[1])
    if chunk.blocks:
        ones, others = (
            chunk.places(chunk.restore(messages[rank][exact_bytes:]), exact[rank]) for rank in (0, 1)
        )
        for (matrix, one, ones_sizes), (_, other, others_sizes) in zip(ones, others, strict=True):
            torch.add(one.mul_(ones_sizes), other.mul_(others_sizes), out=matrix)


def _sum_shards(lane: Lane, shards: Tensor, bits: int) -> Waits:
    def blocks_of(transfer: routes.Transfer) -> Tensor:
        return shards[transfer.shards.start : transfer.shards.stop].view(-1, BLOCK)

    for hop in routes.routes(lane.size)[lane.rank].hops:
        transfers = []
        if hop.receive:
            received = shards.new_empty(
                len(blocks_of(hop.receive)) * codec.block_bytes(bits), dtype=torch.uint8
            )
            transfers.append(dist.P2POp(dist.irecv, received, lane.members[hop.receive.peer], lane.group))
        if hop.send:
            message = codec.encode(blocks_of(hop.send), bits)
            transfers.append(dist.P2POp(dist.isend, message, lane.members[hop.send.peer], lane.group))
        yield dist.batch_isend_irecv(transfers) if transfers else ()
        if hop.receive:
            blocks_of(hop.receive).addcmul_(*codec.decode(received, bits))


def _gather(lane: Lane, shards: Tensor, messages: Tensor, bits: int) -> Any:
    """Starts to fill `messages` in the order of the shards. Ranks that own none fill the rows after those."""
    owned = [route.shard for route in routes.routes(lane.size)]
    spare_rows = iter(range(len(shards), lane.size))
    rows = [messages[next(spare_rows) if shard is None else shard] for shard in owned]
    own = codec.encode(shards[owned[lane.rank] or 0], bits)
    return dist.all_gather(rows, own, group=lane.group, async_op=True)
