"""Decides which values of a flat tensor are quantized in which slabs, and groups the slabs into chunks.

A tile is a rectangle of one matrix, or a run of values that are sent exactly. No slab crosses a tile.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rigd.runtime.collectives import wire

SMALLEST_MATRIX = 4096  # Quantizing a smaller one would save almost nothing.
LONGEST_EXACT_VECTOR = 2**16  # Biases and norms are shorter than this, and their values differ widely.
LONGEST_ROW = 2**24  # The kernels address the values of a slab with 32 bits.
WORTH_TRANSPOSING = 1.15  # A transposed tile is slower to read, so it must save this factor in bytes.

Shape = tuple[int, ...]  # sizes in memory order, outermost first


@dataclass(frozen=True)
class Tile:
    offset: int  # of its first value in the flat tensor
    rows: int
    columns: int
    row_stride: int
    column_stride: int = 1
    exact_values: int = 0  # values per record if the tile is sent exactly, and 0 if it is quantized

    @property
    def slab_shape(self) -> tuple[int, int]:
        return (1, self.exact_values) if self.exact_values else (wire.SLAB_ROWS, wire.SLAB_COLUMNS)

    @property
    def grid(self) -> tuple[int, int]:
        """The number of slabs down and across. Their records are in row-major order."""
        height, width = self.slab_shape
        return math.ceil(self.rows / height), math.ceil(self.columns / width)

    @property
    def records(self) -> int:
        return math.prod(self.grid)


@functools.lru_cache(maxsize=1024)
def chunks(shapes: tuple[Shape, ...], bits: int, most_records: int) -> list[tuple[Tile, ...]]:
    """Returns the tiles of tensors that lie one after another, in chunks of up to `most_records`."""
    found: list[list[Tile]] = []
    room = 0
    for whole in _tiles(shapes, bits):
        for tile in _cut(whole, most_records):
            if tile.records > room:
                found.append([])
                room = most_records
            found[-1].append(tile)
            room -= tile.records
    return [tuple(chunk) for chunk in found]


def _tiles(shapes: tuple[Shape, ...], bits: int) -> list[Tile]:
    """Returns the tiles of all the tensors, with adjacent exact ones joined."""
    tiles: list[Tile] = []
    offset = 0
    for shape in filter(math.prod, shapes):
        for tile in _cheapest(offset, shape, bits):
            if tile.exact_values and tiles and tiles[-1].exact_values:
                tiles[-1] = replace(tiles[-1], columns=tiles[-1].columns + tile.columns)
            else:
                tiles.append(tile)
        offset += math.prod(shape)
    return tiles


def _cheapest(offset: int, shape: Shape, bits: int) -> list[Tile]:
    """Returns the way to send one tensor that takes the fewest records."""
    values = math.prod(shape)

    def exact(first: int) -> list[Tile]:
        rest = Tile(offset + first, 1, values - first, 0, exact_values=wire.exact_values(bits))
        return [rest] if rest.columns else []

    def matrix(width: int) -> list[Tile]:
        plain = Tile(offset, values // width, width, width)
        transposed = Tile(offset, width, plain.rows, 1, width)
        best = transposed if transposed.records * WORTH_TRANSPOSING < plain.records else plain
        return [best, *exact(plain.rows * width)]

    widths = [math.prod(shape[split:]) for split in range(1, len(shape)) if values >= SMALLEST_MATRIX]
    if values > LONGEST_EXACT_VECTOR and values in shape:  # a long vector, or a matrix of one row or column
        widths = [wire.SLAB_COLUMNS]
    ways = [exact(0), *(matrix(width) for width in widths if width <= LONGEST_ROW)]
    return min(ways, key=lambda tiles: sum(tile.records for tile in tiles))


def _cut(tile: Tile, most_records: int) -> Iterator[Tile]:
    """Cuts a tile between its slabs, into pieces of up to `most_records`."""
    height, width = tile.slab_shape
    across = min(tile.grid[1], most_records)
    rows, columns = most_records // across * height, across * width
    for row in range(0, tile.rows, rows):
        for column in range(0, tile.columns, columns):
            yield replace(
                tile,
                offset=tile.offset + row * tile.row_stride + column * tile.column_stride,
                rows=min(rows, tile.rows - row),
                columns=min(columns, tile.columns - column),
            )
