"""Averages a bucket of gradients over the ranks, and sends 4 or 8 bits for each value.

Each chunk takes these steps:
1. An ordinary all-reduce sums the tiles that are sent exactly, and each column's typical size.
2. The other tiles are divided by those sizes, cut into blocks and rotated.
3. The blocks' codes go around the rings of routes.py, until each shard's owner has its sum.
4. All ranks gather the sums' codes and decode them. That takes exact sums and single products only, so they
   get the same bits, also on unlike cards.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rigd.runtime.ddp import codec, routes, tiles
from rigd.runtime.ddp.codec import BLOCK, ROTATED
from rigd.runtime.ddp.lane import Lane
from rigd.runtime.ddp.tiles import Shape, Tile

CHUNKS_AT_ONCE = 2  # One is encoded while the other is on its way. Only these take scratch memory.

Waits = Iterator[Sequence[Any]]  # It yields the collectives that it has started, and needs before it goes on.


def average(lane: Lane, bucket: Tensor, shapes: tuple[Shape, ...], bits: int) -> None:
    waiting = deque(tiles.chunks(shapes, bits, lane.chunk_values))
    running: deque[tuple[Waits, Sequence[Any]]] = deque()
    while waiting or running:
        if waiting and len(running) < CHUNKS_AT_ONCE:
            running.append((_average_chunk(lane, bucket, waiting.popleft(), bits), ()))
        chunk, started = running.popleft()
        for collective in started:
            collective.wait()
        if (more := next(chunk, None)) is not None:
            running.append((chunk, more))


def _average_chunk(lane: Lane, bucket: Tensor, chunk: list[Tile], bits: int) -> Waits:
    matrices = [_matrix(bucket, tile) for tile in chunk]
    means = torch.cat(list(map(_sent_exactly, chunk, matrices))).div_(lane.size)
    yield [dist.all_reduce(means, group=lane.group, async_op=True)]

    coded = []
    for tile, matrix, mean in zip(
        chunk, matrices, means.split([tile.exact_values for tile in chunk]), strict=True
    ):
        if tile.exact:
            matrix.copy_(mean.view_as(matrix))
        else:
            coded.append((tile, matrix, mean))
    if not coded:
        return
    shards = math.prod(routes.ring_sizes(lane.size))
    shard_blocks = math.ceil(sum(tile.blocks for tile, _, _ in coded) / shards)
    blocks = means.new_zeros(shards * shard_blocks, BLOCK)
    for (_, matrix, sizes), place in zip(coded, _places(blocks, coded), strict=True):
        torch.div(matrix, sizes.clamp(min=codec.TINY).mul_(lane.size), out=place)
    rotation = lane.rotations.draw()
    blocks = torch.mm(blocks.view(-1, ROTATED), rotation / ROTATED).view(-1, BLOCK)

    yield from _sum_shards(lane, blocks.view(shards, shard_blocks, BLOCK), bits)
    messages = blocks.new_empty(lane.size, shard_blocks * codec.block_bytes(bits), dtype=torch.uint8)
    yield [_gather(lane, blocks.view(shards, shard_blocks, BLOCK), messages, bits)]

    levels, steps = codec.decode(messages[:shards], bits)
    torch.mm(levels.view(-1, ROTATED), rotation.T, out=blocks.view(-1, ROTATED))
    blocks.mul_(steps)
    for (_, matrix, sizes), place in zip(coded, _places(blocks, coded), strict=True):
        torch.mul(place, sizes, out=matrix)


def _matrix(bucket: Tensor, tile: Tile) -> Tensor:
    matrix = bucket[tile.offset : tile.offset + tile.values].view(tile.rows, tile.columns)
    return matrix.T if tile.transposed else matrix


def _sent_exactly(tile: Tile, matrix: Tensor) -> Tensor:
    return matrix.flatten().float() if tile.exact else _column_sizes(matrix)


def _column_sizes(matrix: Tensor) -> Tensor:
    """Returns each column's mean size, with all rows counting alike, however large they are.

    Dividing by these keeps a large column from drowning the others, and a column of zeros stays zero.
    """
    sizes = matrix.abs().float()
    weights = sizes.amax(1).clamp_(min=codec.TINY).reciprocal_()
    return torch.mv(sizes.T, weights).div_(len(matrix))


def _places(blocks: Tensor, coded: list[tuple[Tile, Tensor, Tensor]]) -> Iterator[Tensor]:
    """Yields each tile's place among the blocks. Its rows are padded to whole blocks there."""
    first = 0
    for tile, _, _ in coded:
        lines, length = tile.coded_shape
        yield blocks[first : first + tile.blocks].view(lines, -1)[:, :length]
        first += tile.blocks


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
