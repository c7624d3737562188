"""The codec for int8 and int4 as three Triton kernels. One program handles one record of wire.py's format.

Importing this module needs Triton, so only kernelbuild.py does it.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rigd.runtime.collectives import wire
from rigd.runtime.collectives.codec import CHUNK_VALUES
from rigd.runtime.collectives.quantize import QuantizedCodec
from rigd.runtime.collectives.tiles import TiledChunk

ROWS = tl.constexpr(wire.SLAB_ROWS)
COLUMNS = tl.constexpr(wire.SLAB_COLUMNS)
ROTATED = tl.constexpr(wire.ROTATED)
SCALES_BYTES = tl.constexpr(wire.SCALES_BYTES)
EXACT_MARK = tl.constexpr(wire.EXACT_MARK)
LARGEST_COLUMN_CODE = tl.constexpr(wire.LARGEST_COLUMN_CODE)
COLUMN_SHIFT = tl.constexpr(wire.COLUMN_SHIFT)
COLUMN_BIAS = tl.constexpr(wire.COLUMN_BIAS)
MOST_ABOVE_GEOMETRIC_MEAN = tl.constexpr(wire.MOST_ABOVE_GEOMETRIC_MEAN)
NUDGE = tl.constexpr(wire.NUDGE)
SMALLEST_SCALE = tl.constexpr(wire.SMALLEST_SCALE)
TABLE_COLUMNS = tl.constexpr(7)  # of TiledChunk.tile_table
# The ways to access a slab: 16 bytes at a time, as nearly all are; by unaligned rows; and transposed.
BY_VECTOR, BY_ROW, BY_COLUMN, WAYS = map(tl.constexpr, range(4))
MAGNITUDE = tl.constexpr(0x7FFFFFFF)  # all of a float32 but its sign
NAN = tl.constexpr(0x7FC00000)
ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding this to a float32 leaves the nearest integer in its low bits.

# Without fused multiply-adds, decoding gives the same bits on every card and in the reference. Each warp
# repeats the work on the column scales, so few are best, except for a reduce's few and long programs.
OPTIONS: dict[str, dict[str, Any]] = {
    name: {"num_warps": warps, "enable_fp_fusion": False}
    for name, warps in (("encode", 2), ("reduce", 4), ("decode", 2))
}


@triton.jit
def _locate(segment, tile_table, tile_of_slab):
    """Returns where this program's slab starts, the rows and columns left from there on, and its strides."""
    tile = tile_table + tl.load(tile_of_slab + tl.program_id(0)) * TABLE_COLUMNS
    offset, rows, columns = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    row_stride, column_stride = tl.load(tile + 3), tl.load(tile + 4)
    across, index = tl.load(tile + 5).to(tl.int32), tl.program_id(0) - tl.load(tile + 6).to(tl.int32)
    row, column = (index // across).to(tl.int64) * ROWS, (index % across).to(tl.int64) * COLUMNS
    start = segment + offset + row * row_stride + column * column_stride
    rows_left = tl.minimum(rows - row, ROWS).to(tl.int32)
    columns_left = tl.minimum(columns - column, COLUMNS).to(tl.int32)
    return start, rows_left, columns_left, row_stride.to(tl.int32), column_stride.to(tl.int32)


@triton.jit
def _locate_exact(segment, slabs, exact_offsets, exact_count, BITS: tl.constexpr):
    """Returns where the values of this program's exact record are, and which of them exist."""
    per_record: tl.constexpr = ROWS * COLUMNS * BITS // 32
    index = (tl.program_id(0) - slabs) * per_record + tl.arange(0, per_record)
    return segment + tl.load(exact_offsets + index, index < exact_count, 0), index < exact_count


@triton.jit
def _access(start, columns, row_stride, column_stride):
    """Returns the way in which a slab can be read and written."""
    is_aligned = (columns == COLUMNS) & (start % 8 == 0) & (row_stride % 8 == 0)
    return tl.where(column_stride != 1, BY_COLUMN, tl.where(is_aligned, BY_VECTOR, BY_ROW))


@triton.jit
def _addresses(values, start, rows, columns, row_stride, column_stride, ACCESS: tl.constexpr):
    """Returns pointers to a slab's values, and which of them exist."""
    if ACCESS == BY_VECTOR:  # The rounding changes nothing, but shows the alignment to the compiler.
        start, row_stride, columns = start // 8 * 8, row_stride // 8 * 8, COLUMNS
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets = row + column * column_stride if ACCESS == BY_COLUMN else row * row_stride + column
    return values + start + offsets, (row < rows) & (column < columns)


@triton.jit
def _record(message, index, BITS: tl.constexpr):
    return message + index.to(tl.int64) * (ROWS * COLUMNS * BITS // 8 + SCALES_BYTES)


@triton.jit
def _fields(record, BITS: tl.constexpr):
    """Returns pointers to a record's codes, row scales and column scales."""
    width: tl.constexpr = COLUMNS * BITS // 8
    codes = record + (tl.arange(0, ROWS)[:, None] * width + tl.arange(0, width)[None, :])
    row_scales = _scales(record, BITS).to(tl.pointer_type(tl.int16)) + tl.arange(0, ROWS)
    return codes, row_scales, _scales(record, BITS) + 2 * ROWS + tl.arange(0, COLUMNS)


@triton.jit
def _scales(record, BITS: tl.constexpr):
    return record + ROWS * COLUMNS * BITS // 8


@triton.jit
def _exact_fields(record, BITS: tl.constexpr):
    return record.to(tl.pointer_type(tl.float32)) + tl.arange(0, ROWS * COLUMNS * BITS // 32)


@triton.jit
def _load_rotation(rotation):
    index = tl.arange(0, ROTATED)
    return tl.load(rotation + (index[:, None] * ROTATED + index[None, :]))


@triton.jit
def _rotate(slab, matrix):
    halves = tl.reshape(slab, (ROWS * COLUMNS // ROTATED, ROTATED))
    return tl.reshape(tl.dot(halves, matrix), (ROWS, COLUMNS))


@triton.jit
def _column_scales(codes, signs):
    sizes = tl.where(codes == 0, 0, (codes + COLUMN_BIAS) << COLUMN_SHIFT).to(tl.float32, bitcast=True)
    return sizes * tl.load(signs + tl.arange(0, COLUMNS))


@triton.jit
def _quantize(slab, factor, record, rotation, signs, BITS: tl.constexpr):
    # Magnitudes are compared as integers, because a floating-point maximum would drop NaN.
    row_sizes = tl.max(slab.to(tl.int32, bitcast=True) & MAGNITUDE, 1).to(tl.float32, bitcast=True)
    row_sizes = tl.where(row_sizes < SMALLEST_SCALE, SMALLEST_SCALE, row_sizes)
    slab = slab * (1 / row_sizes)[:, None]

    # One sum gives each column's count of nonzero values, and the sum of their codes for the geometric mean.
    magnitudes = slab.to(tl.int32, bitcast=True) & MAGNITUDE
    tallies = tl.sum(tl.where(magnitudes == 0, 0, (magnitudes >> COLUMN_SHIFT) + (1 << 24)), 0)
    is_zero_column = tallies == 0
    shares = 1 / tl.maximum(tallies >> 24, 1).to(tl.float32)
    limits = ((tallies & 0xFFFFFF) * shares).to(tl.int32) + MOST_ABOVE_GEOMETRIC_MEAN
    column_codes = (tl.sum(tl.abs(slab), 0) * shares).to(tl.int32, bitcast=True) >> COLUMN_SHIFT
    column_codes = tl.minimum(
        tl.maximum(tl.minimum(column_codes, limits) - COLUMN_BIAS, 1), LARGEST_COLUMN_CODE
    )
    column_codes = tl.where(is_zero_column, 0, column_codes)
    unrotated = tl.min(magnitudes | is_zero_column.to(tl.int32)[None, :], 1) == 0

    slab = slab * (1 / tl.where(is_zero_column, 1.0, _column_scales(column_codes, signs)))[None, :]
    slab = tl.where(unrotated[:, None], slab, _rotate(slab, _load_rotation(rotation)))

    half = tl.where(unrotated, 0.5, 0.0)
    middle: tl.constexpr = ((1 << BITS) - 1) / 2
    largest = tl.max(tl.abs(slab), 1)
    unit = row_sizes * factor * tl.where(unrotated, 1.0, 1 / ROTATED)
    scale_bits = (largest / (middle - half) * unit).to(tl.int32, bitcast=True) & MAGNITUDE
    scale_bits = tl.where(scale_bits == 0, 0, tl.minimum(tl.maximum(scale_bits, 1 << 23), NAN))
    short_bits = (scale_bits + 0x8000) >> 16  # rounded to bfloat16
    per_level = unit / tl.maximum((short_bits << 16).to(tl.float32, bitcast=True), SMALLEST_SCALE)
    codes = tl.fma(slab, per_level[:, None], (middle + half)[:, None]) + ROUNDER
    codes = codes.to(tl.int32, bitcast=True)
    if BITS == 4:
        even, odd = tl.split(tl.reshape(codes, (ROWS, COLUMNS // 2, 2)))
        codes = even | odd << 4

    # Stored flat, the codes do not force their wide rows of bytes on the slab's register layout.
    _, out_row_scales, out_column_codes = _fields(record, BITS)
    size: tl.constexpr = ROWS * COLUMNS * BITS // 8
    tl.store(record + tl.arange(0, size), tl.reshape(codes.to(tl.uint8), (size,)))
    tl.store(out_row_scales, (short_bits | unrotated.to(tl.int32) << 15).to(tl.int16))
    tl.store(out_column_codes, column_codes.to(tl.uint8))


@triton.jit
def _dequantize(record, matrix, signs, BITS: tl.constexpr):
    in_codes, in_row_scales, in_column_codes = _fields(record, BITS)
    codes, short_bits = tl.load(in_codes), tl.load(in_row_scales).to(tl.int32)
    column_scales = _column_scales(tl.load(in_column_codes).to(tl.int32), signs)
    if BITS == 4:
        codes = tl.reshape(tl.join(codes & 15, codes >> 4), (ROWS, COLUMNS))
    # These are the float16 bits of 1024 + code. The difference is exact, and so are the sums of the rotation.
    # The repeated casts are for Triton 3.0 and 3.1, which widen a tensor to the type of a Python number.
    codes = (codes.to(tl.int16) | 0x6400).to(tl.int16).to(tl.float16, bitcast=True) - (1024 + (1 << BITS - 1))
    unrotated = (short_bits < 0)[:, None]
    levels = tl.where(unrotated, codes.to(tl.float32), _rotate((codes + 0.5).to(tl.float16), matrix) + NUDGE)
    row_scales = (short_bits << 16 & MAGNITUDE).to(tl.float32, bitcast=True)
    return levels * column_scales[None, :] * row_scales[:, None]


@triton.jit
def _sum_quantized(messages, index, count, stride, rotation, signs, BITS: tl.constexpr):
    matrix, total = _load_rotation(rotation).to(tl.float16), tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(count):
        total += _dequantize(_record(messages, index, BITS), matrix, signs, BITS)
        index += stride
    return total


@triton.jit
def _sum_exact(messages, index, count, stride, BITS: tl.constexpr, KEPT_BITS: tl.constexpr):
    total = tl.zeros((ROWS * COLUMNS * KEPT_BITS // 32,), tl.float32)
    for _ in range(count):
        total += tl.load(_exact_fields(_record(messages, index, BITS), KEPT_BITS))
        index += stride
    return total


@triton.jit
def _store_exact(exact, record, BITS: tl.constexpr, KEPT_BITS: tl.constexpr):
    tl.store(_exact_fields(record, KEPT_BITS), exact)
    tl.store(
        _scales(record, BITS) + tl.arange(0, SCALES_BYTES), tl.full((SCALES_BYTES,), EXACT_MARK, tl.uint8)
    )


@triton.jit(do_not_specialize=["stride", "slabs", "exact_count"])
def encode(
    values, stride: tl.int64, tile_table, tile_of_slab, slabs, exact_offsets, exact_count,
    out, factor, rotation, signs, BITS: tl.constexpr,
):  # fmt: skip
    segment = tl.program_id(1).to(tl.int64) * stride
    record = _record(out, tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), BITS)
    if tl.program_id(0) < slabs:
        start, rows, columns, row_stride, column_stride = _locate(segment, tile_table, tile_of_slab)
        # Each way gets its own copy of the code, or all would get the register layout of the slowest.
        for way in tl.static_range(WAYS):
            if _access(start, columns, row_stride, column_stride) == way:
                pointers, inside = _addresses(values, start, rows, columns, row_stride, column_stride, way)
                _quantize(tl.load(pointers, inside, 0).to(tl.float32), factor, record, rotation, signs, BITS)
    else:
        offsets, exists = _locate_exact(segment, slabs, exact_offsets, exact_count, BITS)
        _store_exact(tl.load(values + offsets, exists, 0).to(tl.float32) * factor, record, BITS, BITS)


@triton.jit(do_not_specialize=["count"])
def reduce(messages, count, out, rotation, signs, out_signs, BITS: tl.constexpr, OUT_BITS: tl.constexpr):
    index, records = tl.program_id(0), tl.num_programs(0)
    record = _record(out, index, OUT_BITS)
    if tl.load(_scales(_record(messages, index, BITS), BITS) + 2 * ROWS) != EXACT_MARK:
        total = _sum_quantized(messages, index, count, records, rotation, signs, BITS)
        tl.debug_barrier()  # `out` may be one of the messages, so all reads must be done.
        _quantize(total, 1.0, record, rotation, out_signs, OUT_BITS)
    else:
        kept_bits: tl.constexpr = BITS if BITS < OUT_BITS else OUT_BITS
        exact = _sum_exact(messages, index, count, records, BITS, kept_bits)
        tl.debug_barrier()
        _store_exact(exact, record, OUT_BITS, kept_bits)


@triton.jit(do_not_specialize=["stride", "slabs", "exact_count", "count"])
def decode(
    values, stride: tl.int64, tile_table, tile_of_slab, slabs, exact_offsets, exact_count,
    messages, count, rotation, signs, BITS: tl.constexpr, EXACT_BITS: tl.constexpr,
):  # fmt: skip
    segment = tl.program_id(1).to(tl.int64) * stride
    index = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    records = tl.num_programs(1) * tl.num_programs(0)
    if tl.program_id(0) < slabs:
        start, rows, columns, row_stride, column_stride = _locate(segment, tile_table, tile_of_slab)
        slab = _sum_quantized(messages, index, count, records, rotation, signs, BITS)
        for way in tl.static_range(WAYS):
            if _access(start, columns, row_stride, column_stride) == way:
                pointers, inside = _addresses(values, start, rows, columns, row_stride, column_stride, way)
                tl.store(pointers, slab, inside)
    else:
        offsets, exists = _locate_exact(segment, slabs, exact_offsets, exact_count, EXACT_BITS)
        tl.store(values + offsets, _sum_exact(messages, index, count, records, BITS, EXACT_BITS), exists)


class FusedCodec(QuantizedCodec):
    def encode(self, values: Tensor, chunk: TiledChunk, out: Tensor, factor: float) -> None:
        launch = encode[chunk.records, values.shape[0]]
        launch(*_layout(values, chunk), out, float(factor), *self._rotation(), self.bits, **OPTIONS["encode"])

    def reduce(self, messages: Tensor, out: Tensor, encoder: QuantizedCodec) -> None:
        count, records, size_bytes = messages.shape
        bits = wire.bits_of(size_bytes), wire.bits_of(out.shape[-1])
        reduce[(records,)](
            messages, count, out, *self._rotation(), encoder._signs, *bits, **OPTIONS["reduce"]
        )

    def decode(self, messages: Tensor, chunk: TiledChunk, values: Tensor) -> None:
        bits = wire.bits_of(messages.shape[-1]), self.bits
        launch = decode[chunk.records, values.shape[0]]
        launch(
            *_layout(values, chunk),
            messages,
            messages.shape[0],
            *self._rotation(),
            *bits,
            **OPTIONS["decode"],
        )

    def _chunk_values(self) -> int:
        return CHUNK_VALUES

    def _rotation(self) -> tuple[Tensor, Tensor]:
        return self._constants.hadamard, self._signs


def _layout(values: Tensor, chunk: TiledChunk) -> tuple[Tensor | int, ...]:
    tiled = chunk.tile_table, chunk.tile_of_slab, chunk.slabs
    return values, values.stride(0), *tiled, chunk.exact_offsets, chunk.exact_offsets.numel()
