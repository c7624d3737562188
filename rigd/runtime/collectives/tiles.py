"""Decides which values of a flat tensor are quantized in which slabs, and groups them into chunks.

A tile is a rectangle of one matrix, and no slab crosses a tile. Values outside the tiles are sent exactly.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rigd.runtime.collectives import wire
from rigd.runtime.collectives.wire import SLAB_COLUMNS, SLAB_ROWS

SMALLEST_MATRIX = 4096  # Quantizing a smaller one would save almost nothing.
MOST_EXACT_VALUES = 2**16  # Biases and norms are shorter than this, and their values differ widely.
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

    @property
    def across(self) -> int:
        """The number of slabs side by side. Their records are in row-major order."""
        return math.ceil(self.columns / SLAB_COLUMNS)

    @property
    def records(self) -> int:
        return math.ceil(self.rows / SLAB_ROWS) * self.across


@dataclass(frozen=True, eq=False)
class TiledChunk:
    """Its message has a record for each slab of its tiles, and then the exact records."""

    tiles: tuple[Tile, ...]
    slabs: int
    records: int  # including the empty exact records that pad it
    # These tables are on the device.
    tile_table: Tensor  # a row for each tile: its fields, `across` and its first record
    tile_of_slab: Tensor
    exact_offsets: Tensor  # where each exact value lies in the flat tensor


@functools.lru_cache(maxsize=1024)
def chunks(
    shapes: tuple[Shape, ...], bits: int, most_records: int, multiple_of: int, device: torch.device
) -> list[TiledChunk]:
    """Splits tensors that lie one after another into chunks. Each is padded to `multiple_of` records."""
    most_records, per_record = most_records // multiple_of * multiple_of, wire.exact_values(bits)
    groups: list[list[Tile | range]] = []
    room = 0.0
    offset = 0
    for shape in filter(math.prod, shapes):
        for piece in _pieces(offset, shape, per_record, most_records):
            records = piece.records if isinstance(piece, Tile) else len(piece) / per_record
            if records > room:
                groups.append([])
                room = most_records
            groups[-1].append(piece)
            room -= records
        offset += math.prod(shape)
    return [_make_chunk(group, per_record, multiple_of, device) for group in groups]


def _pieces(offset: int, shape: Shape, per_record: int, most_records: int) -> Iterator[Tile | range]:
    """Yields one tensor as tiles and as runs of exact values, none larger than a chunk."""
    end = offset + math.prod(shape)
    if whole := _cheapest_tile(offset, shape, per_record):
        across = min(whole.across, most_records)
        rows, columns = most_records // across * SLAB_ROWS, across * SLAB_COLUMNS
        for row in range(0, whole.rows, rows):
            for column in range(0, whole.columns, columns):
                yield replace(
                    whole,
                    offset=offset + row * whole.row_stride + column * whole.column_stride,
                    rows=min(rows, whole.rows - row),
                    columns=min(columns, whole.columns - column),
                )
        offset += whole.rows * whole.columns
    step = most_records * per_record
    yield from (range(start, min(start + step, end)) for start in range(offset, end, step))


def _cheapest_tile(offset: int, shape: Shape, per_record: int) -> Tile | None:
    """Returns the view of a tensor as a matrix that takes the fewest records, or None to send it exactly."""
    values = math.prod(shape)

    def matrix(width: int) -> Tile:
        plain = Tile(offset, values // width, width, width)
        transposed = Tile(offset, width, plain.rows, 1, width)
        return transposed if transposed.records * WORTH_TRANSPOSING < plain.records else plain

    widths = [math.prod(shape[split:]) for split in range(1, len(shape)) if values >= SMALLEST_MATRIX]
    tiles = [matrix(width) for width in widths if width <= LONGEST_ROW]
    best = min(tiles, key=lambda tile: tile.records, default=None)
    if best and best.records < values / per_record:
        return best
    # A long vector, or a matrix of very few rows or columns, is folded into rows of one slab's width.
    return matrix(SLAB_COLUMNS) if values > MOST_EXACT_VALUES else None


def _make_chunk(
    pieces: list[Tile | range], per_record: int, multiple_of: int, device: torch.device
) -> TiledChunk:
    tiles = tuple(piece for piece in pieces if isinstance(piece, Tile))
    rows, slabs = [], 0
    for tile in tiles:
        rows.append(
            (tile.offset, tile.rows, tile.columns, tile.row_stride, tile.column_stride, tile.across, slabs)
        )
        slabs += tile.records
    runs = (range(0), *(piece for piece in pieces if isinstance(piece, range)))
    exact_offsets = torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in runs])
    records = math.ceil((slabs + len(exact_offsets) / per_record) / multiple_of) * multiple_of
    counts = torch.tensor([tile.records for tile in tiles], dtype=torch.int32, device="cpu")
    tables = (
        torch.tensor(rows, dtype=torch.int64, device="cpu"),
        torch.repeat_interleave(counts),
        exact_offsets,
    )
    return TiledChunk(tiles, slabs, records, *(_upload(table, device) for table in tables))


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies from pinned memory, since a copy from pageable memory would wait for the card."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
