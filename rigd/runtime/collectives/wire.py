"""The wire format of int8 and int4, which quantize.py and kernels.py both implement.

A message is a sequence of records. Each record holds one slab: 32 rows by 64 columns of one matrix. A record
can be decoded by itself, so a message can be split between ranks at any record.

    codes          one for each value, row by row; in 4 bits, the even column is in the low half of a byte
    row scales     32 bfloat16; the sign bit marks a row that is not rotated
    column scales  64 bytes, each the exponent and three mantissa bits of a float up to 1; 0 is zero

A value is its level * row scale * column scale * column sign. The scales keep a large row or column from
drowning the others, and keep a row or column of zeros at zero. A column's scale is the mean of its nonzero
magnitudes, after each row has been scaled to a largest value of 1.

Each half of a row is normally rotated by a Hadamard matrix before rounding, which spreads outliers. Its codes
then stand for the levels -7.5 to 7.5 (in 4 bits). The column signs are random and change with the seed, so
that rounding errors average out over steps. Rotation would turn a zero into noise, and Adam would turn that
noise into full steps. So a row with any other exact zero is not rotated, and its levels are -7 to 7.

Inf or NaN gives its row a scale that is not finite.

An exact record holds float32 values in place of the codes, and EXACT_MARK in every byte of its scales.
"""

import random

SLAB_ROWS, SLAB_COLUMNS = 32, 64
SLAB_VALUES = SLAB_ROWS * SLAB_COLUMNS
ROTATED = 32  # the size of the Hadamard matrix
SIGN_PATTERNS = 251  # a prime, so that each bucket of a model meets them all
SCALES_BYTES = 2 * SLAB_ROWS + SLAB_COLUMNS

EXACT_MARK = 255
LARGEST_COLUMN_CODE = 254
# A column scale has the float32 bits (code + COLUMN_BIAS) << COLUMN_SHIFT, so the largest code stands for 1.
COLUMN_SHIFT = 20
COLUMN_BIAS = (127 << 3) - LARGEST_COLUMN_CODE
# A column's code is at most this much above that of its geometric mean, which is a factor of about 5. A row
# in which a huge column happens to be small would otherwise inflate the scales of all the other columns.
MOST_ABOVE_GEOMETRIC_MEAN = 18

# Rotating back gives integers. Adding this avoids chance zeros, which the next rounding would have to keep.
NUDGE = 1 / 16
SMALLEST_SCALE = 2.0**-126  # the smallest normal float32


def code_bytes(bits: int) -> int:
    return SLAB_VALUES * bits // 8


def record_bytes(bits: int) -> int:
    return code_bytes(bits) + SCALES_BYTES


def bits_of(size_bytes: int) -> int:
    """Returns the bits per value in a record of this size."""
    return (size_bytes - SCALES_BYTES) * 8 // SLAB_VALUES


def exact_values(bits: int) -> int:
    """Returns the number of values in an exact record."""
    return code_bytes(bits) // 4


def column_signs() -> list[list[int]]:
    """Returns the patterns of signs from which the seed picks one."""
    draw = random.Random(0)  # A generator of its own leaves the script's random numbers alone.
    patterns = (draw.getrandbits(SLAB_COLUMNS) for _ in range(SIGN_PATTERNS))
    return [[(bits >> column & 1) * 2 - 1 for column in range(SLAB_COLUMNS)] for bits in patterns]


def hadamard() -> list[list[int]]:
    return [[(-1) ** (row & column).bit_count() for column in range(ROTATED)] for row in range(ROTATED)]
