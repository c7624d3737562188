"""The interface of a codec, and the codec for floating-point messages.

A codec reads and writes `values` of the shape (segments, length). All segments have the same layout: there is
one for an all-reduce, and one per rank for the large side of a reduce-scatter or an all-gather. A message has
the shape (segments, records, record size).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from rigd.runtime.collectives.tiles import Shape

CHUNK_VALUES = 2**24  # This holds one of DDP's buckets in 16 bits. Larger tensors overlap with themselves.
FLOAT_RECORD_VALUES = 128  # This keeps every shard aligned for the copy engines.


class Chunk(Protocol):
    """The part of a segment that is sent in one message."""

    @property
    def records(self) -> int: ...


class Codec(Protocol):
    def chunks(self, shapes: tuple[Shape, ...], most_records: int, multiple_of: int) -> Sequence[Chunk]:
        """Splits a segment into chunks, each padded to a multiple of `multiple_of` records."""

    def most_records(self, most_bytes: int) -> int:
        """Returns the largest number of records in a message, which bounds the scratch memory."""

    def empty(self, segments: int, records: int) -> Tensor:
        """Allocates a message."""

    def encode(self, values: Tensor, chunk: Any, out: Tensor, factor: float) -> None:
        """Writes the message for a chunk of `values * factor`."""

    def reduce(self, messages: Tensor, out: Tensor, encoder: Any) -> None:
        """Writes `encoder`'s message for the sum over the first dimension. `out` may be one of `messages`."""

    def decode(self, messages: Tensor, chunk: Any, values: Tensor) -> None:
        """Writes the sum over the first dimension into a chunk of `values`."""


@dataclass(frozen=True)
class Span:
    values: slice
    records: int


@dataclass(frozen=True)
class FloatCodec:
    """Sends values in a floating-point type, which is exact if that is their own type."""

    dtype: torch.dtype
    device: torch.device

    def chunks(self, shapes: tuple[Shape, ...], most_records: int, multiple_of: int) -> list[Span]:
        length = sum(map(math.prod, shapes))
        unit = FLOAT_RECORD_VALUES * multiple_of
        step = most_records // multiple_of * unit
        spans = ((start, min(start + step, length)) for start in range(0, length, step))
        return [
            Span(slice(start, stop), math.ceil((stop - start) / unit) * multiple_of) for start, stop in spans
        ]

    def most_records(self, most_bytes: int) -> int:
        return min(CHUNK_VALUES, most_bytes // self.dtype.itemsize) // FLOAT_RECORD_VALUES

    def empty(self, segments: int, records: int) -> Tensor:
        return torch.empty(segments, records, FLOAT_RECORD_VALUES, dtype=self.dtype, device=self.device)

    def encode(self, values: Tensor, chunk: Span, out: Tensor, factor: float) -> None:
        part = values[:, chunk.values]
        place = out.view(len(part), -1)[:, : part.shape[1]]
        if factor == 1:  # A product would change the bits of a NaN, and some tensors only pose as floats.
            place.copy_(part)
        else:  # Scaling comes before rounding, which keeps a mean within float16's range.
            torch.mul(part, factor, out=place)

    def reduce(self, messages: Tensor, out: Tensor, encoder: Codec) -> None:
        out.copy_(messages.sum(0))

    def decode(self, messages: Tensor, chunk: Span, values: Tensor) -> None:
        part = values[:, chunk.values]
        total = messages[0] if len(messages) == 1 else messages.sum(0)
        part.copy_(total.view(len(part), -1)[:, : part.shape[1]])
