"""Cuts a bucket's gradients into tiles, and gathers those into chunks of a bounded size.

A tile is some rows of one gradient, seen as a matrix. No block of the codec crosses a row, so a large row
never drowns a small one, and a row of zeros stays zero. Adam would turn any noise there into full steps.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rigd.runtime.ddp.codec import BLOCK, block_bytes

EXACT_BYTES = 4
SMALLEST_MATRIX = 4096  # A smaller one saves less time than its own operations take.
LONGEST_EXACT_VECTOR = 2**16  # Biases and norms are shorter than this, and their values differ widely.
WORTH_TRANSPOSING = 1.15

Shape = tuple[int, ...]  # Its sizes are in the order in which they lie in memory.


@dataclass(frozen=True)
class Tile:
    offset: int  # This is its place in the bucket, in values.
    rows: int
    columns: int
    exact: bool = False
    transposed: bool = False  # Its blocks run down the columns, since its rows are short.

    @property
    def values(self) -> int:
        return self.rows * self.columns

    @property
    def coded_shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def blocks(self) -> int:
        lines, length = self.coded_shape
        return 0 if self.exact else lines * math.ceil(length / BLOCK)

    @property
    def exact_values(self) -> int:
        """Counts what it sends in 32 bits: all its values, or else a scale for each coded column."""
        return self.values if self.exact else self.coded_shape[1]

    def sent_bytes(self, bits: int) -> int:
        return self.blocks * block_bytes(bits) + self.exact_values * EXACT_BYTES


@functools.lru_cache(maxsize=1024)
def chunks(shapes: tuple[Shape, ...], bits: int, most_values: int) -> list[list[Tile]]:
    """Returns the tiles of gradients that lie one after another, in chunks of up to so many values."""
    found: list[list[Tile]] = []
    offset = room = 0
    for shape in shapes:
        for tile in _tiles(shape, bits, most_values):
            if tile.values > room:
                found.append([])
                room = most_values
            found[-1].append(replace(tile, offset=offset + tile.offset))
            room -= tile.values
        offset += math.prod(shape)
    return found


def _tiles(shape: Shape, bits: int, most_values: int) -> list[Tile]:
    values = math.prod(shape)
    if not values:
        return []
    widths = [math.prod(shape[split:]) for split in range(1, len(shape)) if values >= SMALLEST_MATRIX]
    if len(shape) == 1 and values > LONGEST_EXACT_VECTOR:
        widths = [BLOCK]
    ways = (list(_cut(values, width, bits, most_values)) for width in (1, *widths) if width <= most_values)
    return min(ways, key=lambda tiles: sum(tile.sent_bytes(bits) for tile in tiles))


def _cut(values: int, width: int, bits: int, most_values: int) -> Iterator[Tile]:
    """Cuts so many values into rows of this width. What fills no row is sent exactly."""
    rows, rest = divmod(values, width)
    most_rows = most_values // width
    for first in range(0, rows, most_rows):
        plain = Tile(first * width, min(most_rows, rows - first), width)
        turned = replace(plain, transposed=True)
        coded = turned if turned.sent_bytes(bits) * WORTH_TRANSPOSING < plain.sent_bytes(bits) else plain
        yield min(replace(plain, exact=True), coded, key=lambda tile: tile.sent_bytes(bits))
    if rest:
        yield Tile(rows * width, 1, rest, exact=True)
