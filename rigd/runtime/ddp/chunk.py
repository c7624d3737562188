"""Turns some tiles of a bucket into rotated blocks for the codec, and back."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from rigd.runtime.ddp import codec
from rigd.runtime.ddp.codec import BLOCK, ROTATED
from rigd.runtime.ddp.tiles import Tile


class Chunk:
    def __init__(self, bucket: Tensor, tiles: list[Tile], bits: int, rotation: Tensor) -> None:
        self.bits = bits
        self.blocks = sum(tile.blocks for tile in tiles)
        self._tiles = tiles
        self._matrices = [_matrix(bucket, tile) for tile in tiles]
        self._rotation = rotation

    def exact_values(self) -> Tensor:
        """Returns what is sent in 32 bits: the exact tiles, and the sizes of the other tiles' columns."""
        pairs = zip(self._tiles, self._matrices, strict=True)
        return torch.cat(
            [each.flatten().float() if tile.exact else _column_sizes(each) for tile, each in pairs]
        )

    def put_exact(self, exact: Tensor) -> None:
        for tile, matrix, values in self._with(exact):
            if tile.exact:
                matrix.copy_(values.view_as(matrix))

    def rotated_blocks(self, exact: Tensor, ranks: int, multiple_of: int = 1) -> Tensor:
        """Returns this rank's part of the mean, with each column divided by its size."""
        blocks = exact.new_zeros(math.ceil(self.blocks / multiple_of) * multiple_of, BLOCK)
        for matrix, place, divisors in self.places(blocks, exact.clamp(min=codec.TINY).mul_(ranks)):
            torch.div(matrix, divisors, out=place)
        return torch.mm(blocks.view(-1, ROTATED), self._rotation / ROTATED).view(-1, BLOCK)

    def restore(self, messages: Tensor, scratch: Tensor | None = None) -> Tensor:
        """Returns the messages' blocks, rotated back."""
        levels, steps = codec.decode(messages, self.bits)
        out = None if scratch is None else scratch.view(-1, ROTATED)
        return torch.mm(levels.view(-1, ROTATED), self._rotation.T, out=out).view(-1, BLOCK).mul_(steps)

    def places(self, blocks: Tensor, exact: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each coded tile's gradients, their place among the blocks, and their columns' sizes.

        Rows are padded to whole blocks there.
        """
        first = 0
        for tile, matrix, sizes in self._with(exact):
            if not tile.exact:
                lines, length = tile.coded_shape
                yield matrix, blocks[first : first + tile.blocks].view(lines, -1)[:, :length], sizes
                first += tile.blocks

    def _with(self, exact: Tensor) -> Iterator[tuple[Tile, Tensor, Tensor]]:
        parts = exact.split([tile.exact_values for tile in self._tiles])
        return zip(self._tiles, self._matrices, parts, strict=True)


def _matrix(bucket: Tensor, tile: Tile) -> Tensor:
    matrix = bucket[tile.offset : tile.offset + tile.values].view(tile.rows, tile.columns)
    return matrix.T if tile.transposed else matrix


def _column_sizes(matrix: Tensor) -> Tensor:
    """Returns each column's mean size, with all rows counting alike, however large they are.

    Dividing by these keeps a large column from drowning the others, and a column of zeros stays zero.
    """
    sizes = matrix.abs().float()
    weights = sizes.amax(1).clamp_(min=codec.TINY).reciprocal_()
    return torch.mv(sizes.T, weights).div_(len(matrix))
