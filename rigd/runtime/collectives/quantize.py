"""The codec for int8 and int4 in plain torch. It is the reference for the kernels, and the codec on the CPU.

Nothing here reads a value on the host, so on a card it never waits.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rigd.runtime.collectives import tiles, wire
from rigd.runtime.collectives.tiles import Shape, Tile
from rigd.runtime.collectives.wire import SLAB_COLUMNS, SLAB_ROWS, SLAB_VALUES

# This codec holds several float32 copies of a chunk. On the CPU they should stay in the cache.
CPU_CHUNK_VALUES, CARD_CHUNK_VALUES = 2**19, 2**21


@dataclass(frozen=True)
class TiledChunk:
    tiles: tuple[Tile, ...]
    records: int  # including the empty ones that pad it
    # The table of tiles on the device. Each row has the fields that kernels.py's `_locate` reads.
    table: Tensor
    tile_of_record: Tensor
    is_exact: Tensor  # by record


@dataclass(frozen=True)
class QuantizedCodec:
    bits: int
    device: torch.device
    signs: int  # from wire.column_signs

    def chunks(self, shapes: tuple[Shape, ...], most_records: int, multiple_of: int) -> Sequence[TiledChunk]:
        return _chunks(shapes, self.bits, most_records, multiple_of, self.device)

    def most_records(self, most_bytes: int) -> int:
        return min(self._chunk_values() // SLAB_VALUES, most_bytes // wire.record_bytes(self.bits))

    def empty(self, segments: int, records: int) -> Tensor:
        size = segments, records, wire.record_bytes(self.bits)
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def encode(self, values: Tensor, chunk: TiledChunk, out: Tensor, factor: float) -> None:
        slabs = values.new_zeros(len(values), chunk.records, SLAB_ROWS, SLAB_COLUMNS, dtype=torch.float32)
        for part, place in _pair_up(values, chunk.tiles, slabs):
            place.copy_(part)
        self._quantize(slabs.flatten(0, 1), chunk.is_exact.repeat(len(values)), factor, out)

    def reduce(self, messages: Tensor, out: Tensor) -> None:
        is_exact = _fields(messages[0])[2][:, 0] == wire.EXACT_MARK
        self._quantize(self._sum(messages), is_exact, 1, out)

    def decode(self, messages: Tensor, chunk: TiledChunk, values: Tensor) -> None:
        slabs = self._sum(messages).view(len(values), chunk.records, SLAB_ROWS, SLAB_COLUMNS)
        for part, place in _pair_up(values, chunk.tiles, slabs):
            part.copy_(place)

    def _chunk_values(self) -> int:
        return CPU_CHUNK_VALUES if self.device.type == "cpu" else CARD_CHUNK_VALUES

    def _quantize(self, slabs: Tensor, is_exact: Tensor, factor: float, out: Tensor) -> None:
        """Writes the records of `slabs * factor`, and overwrites `slabs`."""
        bits, (out_codes, out_row_scales, out_column_codes) = wire.bits_of(out.shape[-1]), _fields(out)
        exact = slabs.view(-1, SLAB_VALUES)[:, : wire.exact_values(bits)] * factor

        # A column's size is the mean of its nonzero values, with each row scaled to a largest value of 1.
        magnitudes = slabs.abs()
        row_weights = magnitudes.amax(2).clamp_(min=wire.SMALLEST_SCALE).reciprocal_()
        # autocast leaves a product with `out` alone.
        sums = torch.bmm(row_weights[:, None], magnitudes, out=slabs.new_empty(len(slabs), 1, SLAB_COLUMNS))
        is_nonzero = magnitudes.sign_()
        counts = is_nonzero.sum(1, keepdim=True)
        unrotated = (is_nonzero.sum(2, keepdim=True) < counts.sign().sum(2, keepdim=True)).float()
        column_codes = _column_codes(sums.div_(counts.clamp_(min=1)))

        slabs.div_(self._column_scales(column_codes).masked_fill_(column_codes == 0, math.inf))
        self._rotate(slabs, out=magnitudes, factor=1 / wire.ROTATED)
        slabs.lerp_(magnitudes, 1 - unrotated)

        middle = (2**bits - 1) / 2
        largest = torch.abs(slabs, out=magnitudes).amax(2, keepdim=True)
        # bfloat16 rounds a scale by less than 1/256, so the largest value still gets the outermost code.
        row_scales = _normal(largest.mul_(factor).div_(middle - unrotated / 2)).bfloat16()
        slabs.mul_(factor / row_scales.float().clamp_(min=wire.SMALLEST_SCALE))
        # The cast drops the fraction, which with the added half rounds to the nearest code.
        codes = slabs.add_(middle + 0.5 + unrotated / 2).to(torch.int16).to(torch.uint8).view(len(slabs), -1)
        if bits == 4:
            pairs = codes.view(torch.int16)
            codes = (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)

        is_exact = is_exact[:, None]
        out_codes.copy_(
            torch.where(is_exact, exact.view(torch.int32), codes.view(torch.int32)).view(torch.uint8)
        )
        out_row_scales.copy_(row_scales.copysign_(0.5 - unrotated)[..., 0].masked_fill_(is_exact, 0))
        out_column_codes.copy_(column_codes[:, 0].masked_fill_(is_exact, wire.EXACT_MARK))

    def _sum(self, messages: Tensor) -> Tensor:
        """Adds the messages in order, as the kernels do, so that both give the same bits."""
        return functools.reduce(Tensor.add_, map(self._dequantize, messages))

    def _dequantize(self, message: Tensor) -> Tensor:
        bits, (codes, row_scales, column_codes) = wire.bits_of(message.shape[-1]), _fields(message)
        exact = codes.view(torch.float32)
        if bits == 4:
            pairs = codes.to(torch.int16)
            codes = (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.uint8)
        row_scales = row_scales.float()[..., None]
        unrotated = row_scales.signbit().float()
        slabs = codes.float().reshape(-1, SLAB_ROWS, SLAB_COLUMNS).sub_((2**bits - 1 + unrotated) / 2)
        # Sums of levels are exact on every card, even in TF32 or bfloat16 products.
        slabs.lerp_(self._rotate(slabs, out=torch.empty_like(slabs)), 1 - unrotated)
        slabs.mul_(self._column_scales(column_codes[:, None])).mul_(row_scales.abs_())
        start = slabs.view(-1, SLAB_VALUES)[:, : exact.shape[1]]
        start.copy_(torch.where(column_codes[:, :1] == wire.EXACT_MARK, exact, start))
        return slabs

    def _column_scales(self, codes: Tensor) -> Tensor:
        """Returns the scales with the columns' signs."""
        sizes = (codes.int() + wire.COLUMN_BIAS << wire.COLUMN_SHIFT).view(torch.float32)
        return sizes.masked_fill_(codes == 0, 0).mul_(_signs(self.signs, self.device))

    def _rotate(self, slabs: Tensor, out: Tensor, factor: float = 1) -> Tensor:
        matrix = hadamard(self.device, torch.float32) * factor
        torch.mm(slabs.view(-1, wire.ROTATED), matrix, out=out.view(-1, wire.ROTATED))
        return out


def _fields(message: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns views of the codes, the row scales and the column scales, with one row per record."""
    records = message.view(-1, message.shape[-1])
    codes, rows, columns = records.tensor_split([-wire.SCALES_BYTES, -SLAB_COLUMNS], 1)
    return codes, rows.view(torch.bfloat16), columns


def _column_codes(sizes: Tensor) -> Tensor:
    codes = (sizes.view(torch.int32) >> wire.COLUMN_SHIFT).sub_(wire.COLUMN_BIAS)
    return codes.clamp_(1, wire.LARGEST_COLUMN_CODE).masked_fill_(sizes == 0, 0)


def _normal(scales: Tensor) -> Tensor:
    """Raises denormal scales, which bfloat16 would round too coarsely. Zero stays zero."""
    return scales.clamp(min=wire.SMALLEST_SCALE).masked_fill_(scales == 0, 0)


def _pair_up(values: Tensor, chunk: tuple[Tile, ...], slabs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields views of `values` and of `slabs` that hold the same values."""
    for size, offset, strides, slab_offset, slab_strides in _rectangles(chunk):
        size = (len(values), *size)
        yield (
            values.as_strided(size, (values.stride(0), *strides), values.storage_offset() + offset),
            slabs.as_strided(size, (slabs.stride(0), *slab_strides), slab_offset),
        )


@functools.lru_cache(maxsize=1024)
def _rectangles(chunk: tuple[Tile, ...]) -> list[tuple[Shape, int, Shape, int, Shape]]:
    """Splits each tile into its full slabs and its edges, as sizes, offsets and strides for `_pair_up`."""

    def runs(length: int, step: int) -> list[tuple[int, int, int]]:
        """Returns the first slab, the number of slabs and their size, for the full slabs and for the rest."""
        full, rest = divmod(length, step)
        return [run for run in ((0, full, step), (full, 1, rest)) if run[1] and run[2]]

    found: list[tuple[Shape, int, Shape, int, Shape]] = []
    first_record = 0
    for tile in chunk:
        (height, width), across = tile.slab_shape, tile.grid[1]
        strides = height * tile.row_stride, tile.row_stride, width * tile.column_stride, tile.column_stride
        slab_strides = across * SLAB_VALUES, SLAB_COLUMNS, SLAB_VALUES, 1
        for top, *down in runs(tile.rows, height):
            for left, *sideways in runs(tile.columns, width):
                offset = tile.offset + top * strides[0] + left * strides[2]
                slab_offset = (first_record + top * across + left) * SLAB_VALUES
                found.append(((*down, *sideways), offset, strides, slab_offset, slab_strides))
        first_record += tile.records
    return found


@functools.lru_cache(maxsize=1024)
def _chunks(
    shapes: tuple[Shape, ...], bits: int, most_records: int, multiple_of: int, device: torch.device
) -> list[TiledChunk]:
    found = []
    for chunk in tiles.chunks(shapes, bits, most_records // multiple_of * multiple_of):
        used = sum(tile.records for tile in chunk)
        records = math.ceil(used / multiple_of) * multiple_of
        rows, first_record = [], 0
        for tile in (*chunk, Tile(0, 0, SLAB_COLUMNS, 0)):  # The padding belongs to a tile without rows.
            geometry = tile.offset, tile.rows, tile.columns, tile.row_stride, tile.column_stride
            rows.append((*geometry, tile.exact_values, first_record, tile.grid[1]))
            first_record += tile.records
        counts = [*(tile.records for tile in chunk), records - used]
        table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        tile_of_record = torch.repeat_interleave(torch.tensor(counts, dtype=torch.int32, device="cpu"))
        on_host = table, tile_of_record, table[tile_of_record, 5] > 0
        found.append(TiledChunk(chunk, records, *(_upload(each, device) for each in on_host)))
    return found


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies from pinned memory, since a copy from pageable memory would wait for the card."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@functools.cache
def hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(wire.hadamard(), dtype=dtype, device=device)


def _signs(signs: int, device: torch.device) -> Tensor:
    return 1 - 2 * (signs >> torch.arange(SLAB_COLUMNS, device=device) % wire.ROTATED & 1).float()
