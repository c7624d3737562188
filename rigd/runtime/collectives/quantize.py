"""The codec for int8 and int4 in plain torch. It is the reference for the kernels, and the codec on the CPU.

Nothing here reads a value on the host, so on a card it never waits. Matrix products are given an `out`, which
keeps a script's autocast away from them.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rigd.runtime.collectives import tiles, wire
from rigd.runtime.collectives.tiles import Shape, TiledChunk
from rigd.runtime.collectives.wire import SLAB_COLUMNS, SLAB_ROWS, SLAB_VALUES

# This codec holds several float32 copies of a chunk. On the CPU they should stay in the cache.
CPU_CHUNK_VALUES, CARD_CHUNK_VALUES = 2**19, 2**21


class Constants:
    """The wire format's tables on one device."""

    def __init__(self, device: torch.device) -> None:
        self.hadamard = torch.tensor(wire.hadamard(), dtype=torch.float32, device=device)
        self.inverse_hadamard = self.hadamard / wire.ROTATED
        self.signs = torch.tensor(wire.column_signs(), dtype=torch.float32, device=device).unbind()
        codes = torch.arange(256, dtype=torch.int32, device=device)
        self.column_scales = (codes + wire.COLUMN_BIAS << wire.COLUMN_SHIFT).view(torch.float32) * (codes > 0)
        self.inverse_column_scales = self.column_scales.reciprocal().nan_to_num(posinf=0)


constants = functools.cache(Constants)


class QuantizedCodec:
    def __init__(self, bits: int, device: torch.device, seed: int) -> None:
        self.bits, self.device = bits, device
        self._constants = constants(device)
        self._signs = self._constants.signs[seed % wire.SIGN_PATTERNS]

    def chunks(self, shapes: tuple[Shape, ...], most_records: int, multiple_of: int) -> Sequence[TiledChunk]:
        return tiles.chunks(shapes, self.bits, most_records, multiple_of, self.device)

    def most_records(self, most_bytes: int) -> int:
        return min(self._chunk_values() // SLAB_VALUES, most_bytes // wire.record_bytes(self.bits))

    def empty(self, segments: int, records: int) -> Tensor:
        size = segments, records, wire.record_bytes(self.bits)
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def encode(self, values: Tensor, chunk: TiledChunk, out: Tensor, factor: float) -> None:
        records = out.view(len(values), chunk.records, -1)
        if chunk.slabs:
            slabs = values.new_zeros(len(values), chunk.slabs, SLAB_ROWS, SLAB_COLUMNS, dtype=torch.float32)
            for part, place in _pair_up(values, chunk, slabs):
                place.copy_(part)
            self._quantize(slabs, factor, records[:, : chunk.slabs])
        if count := chunk.records - chunk.slabs:
            exact = values.new_zeros(len(values), count * wire.exact_values(self.bits), dtype=torch.float32)
            exact[:, : len(chunk.exact_offsets)] = values.index_select(1, chunk.exact_offsets)
            _store_exact(exact.mul_(factor).view(len(values), count, -1), records[:, chunk.slabs :])

    def reduce(self, messages: Tensor, out: Tensor, encoder: "QuantizedCodec") -> None:
        """Sums each record both as a quantized and as an exact one, and lets its mark pick the result."""
        records = out.view(messages.shape[1], -1)
        is_exact = messages[0, :, -SLAB_COLUMNS, None] == wire.EXACT_MARK
        kept = wire.exact_values(wire.bits_of(min(messages.shape[-1], out.shape[-1])))
        _store_exact(_sum_exact(messages, kept), exact_records := torch.zeros_like(records))
        encoder._quantize(self._sum_quantized(messages), 1, records)
        records.copy_(torch.where(is_exact, exact_records, records))

    def decode(self, messages: Tensor, chunk: TiledChunk, values: Tensor) -> None:
        records = messages.view(len(messages), len(values), chunk.records, -1)
        if chunk.slabs:
            slabs = self._sum_quantized(records[:, :, : chunk.slabs])
            for part, place in _pair_up(values, chunk, slabs):
                part.copy_(place)
        if count := len(chunk.exact_offsets):
            exact = _sum_exact(records[:, :, chunk.slabs :], wire.exact_values(self.bits))
            values.index_copy_(1, chunk.exact_offsets, exact.flatten(1)[:, :count].to(values.dtype))

    def _chunk_values(self) -> int:
        return CPU_CHUNK_VALUES if self.device.type == "cpu" else CARD_CHUNK_VALUES

    def _quantize(self, slabs: Tensor, factor: float, out: Tensor) -> None:
        """Writes the records of `slabs * factor`, and overwrites `slabs`."""
        bits, slabs = wire.bits_of(out.shape[-1]), slabs.view(-1, SLAB_ROWS, SLAB_COLUMNS)

        scratch = slabs.abs()
        scratch.mul_(scratch.amax(2, keepdim=True).clamp_(min=wire.SMALLEST_SCALE).reciprocal_())
        sums = scratch.sum(1, keepdim=True)
        # A float's bits grow with its logarithm, so their mean gives the geometric mean.
        code_sums = scratch.copy_(scratch.view(torch.int32)).sum(1, keepdim=True).div_(2**wire.COLUMN_SHIFT)
        is_nonzero = scratch.sign_()
        counts = is_nonzero.sum(1, keepdim=True)
        is_used = counts.sign()
        rotated = (is_nonzero.sum(2, keepdim=True) == is_used.sum(2, keepdim=True)).float()
        limits = (code_sums / counts.clamp_(min=1)).int().add_(wire.MOST_ABOVE_GEOMETRIC_MEAN)
        column_codes = torch.minimum(sums.div_(counts).view(torch.int32) >> wire.COLUMN_SHIFT, limits)
        column_codes.sub_(wire.COLUMN_BIAS).clamp_(1, wire.LARGEST_COLUMN_CODE).masked_fill_(is_used == 0, 0)
        slabs.mul_(self._constants.inverse_column_scales.take(column_codes.long()).mul_(self._signs))
        slabs.lerp_(_rotate(slabs, self._constants.inverse_hadamard, scratch), rotated)

        # bfloat16 rounds a scale by less than 1/256, so the largest value still gets the outermost code.
        top_level = (rotated + (2**bits - 2)).div_(2)
        sizes = torch.abs(slabs, out=scratch).amax(2, keepdim=True).mul_(factor).div_(top_level)
        row_scales = sizes.clamp(min=wire.SMALLEST_SCALE).bfloat16()
        # The cast drops the fraction, which with the added half rounds to the nearest code.
        slabs.mul_(row_scales.float().reciprocal_().mul_(factor)).add_((2**bits + 1 - rotated).div_(2))
        codes = slabs.to(torch.int16).to(torch.uint8)
        if bits == 4:
            pairs = codes.view(torch.int16)
            codes = (pairs >> 4).bitwise_or_(pairs)
        row_scales.masked_fill_(sizes == 0, 0).copysign_(rotated.sub_(0.5))
        for field, content in zip(_fields(out), (codes, row_scales, column_codes), strict=True):
            field.copy_(content.view(field.shape))

    def _sum_quantized(self, messages: Tensor) -> Tensor:
        """Adds the messages in order, as the kernels do, so that both give the same bits."""
        return functools.reduce(Tensor.add_, self._dequantize(messages).unbind())

    def _dequantize(self, records: Tensor) -> Tensor:
        bits, (codes, row_scales, column_codes) = wire.bits_of(records.shape[-1]), _fields(records)
        if bits == 4:
            pairs = codes.to(torch.int16)
            codes = (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.uint8)
        row_scales = row_scales.float()[..., None]
        rotated = (~row_scales.signbit()).float()
        slabs = codes.float().view(*row_scales.shape[:-1], SLAB_COLUMNS).sub_((2**bits - rotated).div_(2))
        # Sums of levels are exact on every card, even in TF32 or bfloat16 products.
        slabs.lerp_(
            _rotate(slabs, self._constants.hadamard, torch.empty_like(slabs)).add_(wire.NUDGE), rotated
        )
        column_scales = self._constants.column_scales.take(column_codes.long()).mul_(self._signs)
        return slabs.mul_(column_scales[..., None, :]).mul_(row_scales.abs_())


def _rotate(slabs: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
    torch.mm(slabs.view(-1, wire.ROTATED), matrix, out=out.view(-1, wire.ROTATED))
    return out


def _fields(records: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns views of the codes, the row scales and the column scales."""
    codes, rows, columns = records.tensor_split([-wire.SCALES_BYTES, -SLAB_COLUMNS], -1)
    return codes, rows.view(torch.bfloat16), columns


def _store_exact(exact: Tensor, records: Tensor) -> None:
    records.view(torch.float32)[..., : exact.shape[-1]] = exact
    records[..., -wire.SCALES_BYTES :].fill_(wire.EXACT_MARK)


def _sum_exact(messages: Tensor, values_per_record: int) -> Tensor:
    return functools.reduce(torch.add, messages.view(torch.float32)[..., :values_per_record].unbind())


def _pair_up(values: Tensor, chunk: TiledChunk, slabs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields views of `values` and of `slabs` that hold the same values."""
    segments, start = len(values), values.storage_offset()
    for size, offset, strides, slab_offset, slab_strides in _rectangles(chunk):
        yield (
            values.as_strided((segments, *size), (values.stride(0), *strides), start + offset),
            slabs.as_strided((segments, *size), (slabs.stride(0), *slab_strides), slab_offset),
        )


@functools.lru_cache(maxsize=1024)
def _rectangles(chunk: TiledChunk) -> list[tuple[Shape, int, Shape, int, Shape]]:
    """Splits each tile into its full slabs and its edges, as sizes, offsets and strides for `_pair_up`."""

    def runs(length: int, step: int) -> list[tuple[int, int, int]]:
        """Returns the first slab, the number of slabs and their size, for the full slabs and for the rest."""
        full, rest = divmod(length, step)
        return [run for run in ((0, full, step), (full, 1, rest)) if run[1] and run[2]]

    found: list[tuple[Shape, int, Shape, int, Shape]] = []
    first_slab = 0
    for tile in chunk.tiles:
        strides = (
            SLAB_ROWS * tile.row_stride,
            tile.row_stride,
            SLAB_COLUMNS * tile.column_stride,
            tile.column_stride,
        )
        slab_strides = tile.across * SLAB_VALUES, SLAB_COLUMNS, SLAB_VALUES, 1
        for top, *down in runs(tile.rows, SLAB_ROWS):
            for left, *sideways in runs(tile.columns, SLAB_COLUMNS):
                offset = tile.offset + top * strides[0] + left * strides[2]
                slab_offset = (first_slab + top * tile.across + left) * SLAB_VALUES
                found.append(((*down, *sideways), offset, strides, slab_offset, slab_strides))
        first_slab += tile.records
    return found
