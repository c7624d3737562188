"""What gradient syncs cost on narrow links, and so how long a step takes.

The daemon plans with these functions and the ranks decide with them, so both reason alike.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rigd.costmodel import methods
from rigd.costmodel.methods import Compress, Method

BUCKET_BYTES = 25 * 2**20  # DDP's default bucket
FIRST_BUCKET_BYTES = 2**20
GRADIENT_BYTES_PER_PARAM = 4
AS_FAST = 1.05  # A step that takes at most this many times as long counts as equally fast.
BACKWARD_SHARE = 2 / 3  # the backward pass's part of a micro-batch, where it was not measured

LANE_GB_PER_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
# Published all-reduce runs through host memory reach 44% to 55% of a card's share of its link.
ALLREDUCE_SHARE_OF_LINK = 0.5
COPY_SHARE_OF_LINK = 0.8  # published copies reach 77% to 84%
# These two are assumed until a job or `rigctl bench` has measured. The host's memory is taken to be two
# channels of DDR5 or four of DDR4.
HOST_MEMORY_GB_PER_S = 80
# A bucket of 7 million values takes the host 0.4 ms, and an H200 0.07 ms. A 3090 may need four times that.
CODEC_VALUES_PER_S = 1e10


@dataclass(frozen=True)
class Wire:
    """One PCIe link, named by the device at its lower end."""

    bus_id: str
    gen: int | None  # None for a bottleneck that only a measurement has shown
    width: int | None
    measured_gb_per_s: float | None = None  # the rate that a copy over it reached

    @property
    def gb_per_s(self) -> float:
        """Returns its rate in theory, or that of a sound link which would measure the same."""
        if self.measured_gb_per_s:
            return self.measured_gb_per_s / COPY_SHARE_OF_LINK
        return LANE_GB_PER_S[self.gen or 1] * (self.width or 1)


@dataclass(frozen=True)
class Bottleneck:
    wire: Wire
    cards: int  # how many of the job's cards share it

    @property
    def busbw_gb_per_s(self) -> float:
        return self.wire.gb_per_s / self.cards * ALLREDUCE_SHARE_OF_LINK

    @property
    def copy_gb_per_s(self) -> float:
        """The rate of each card's copies in one direction, while all the cards copy."""
        return self.wire.gb_per_s / self.cards * COPY_SHARE_OF_LINK


def bottleneck(paths: Sequence[Sequence[Wire]]) -> Bottleneck | None:
    """Returns the link that sets the pace when the cards at the ends of these paths all send at once."""
    if not paths or not all(paths):
        return None
    users = Counter(wire for path in paths for wire in path)
    return min((Bottleneck(*use) for use in users.items()), key=lambda found: found.busbw_gb_per_s)


def within_host_memory(busbw_gb_per_s: float, cards: int) -> float:
    """Bounds a bus bandwidth by the host's memory, where each byte that is sent is written and read."""
    return min(busbw_gb_per_s, HOST_MEMORY_GB_PER_S / (2 * cards))


def ring_bytes(gradient_bytes: float, ranks: int) -> float:
    """Returns what each rank sends in a ring all-reduce. Divided by the time, it is the bus bandwidth."""
    return 2 * (ranks - 1) / ranks * gradient_bytes


def bucket_count(gradient_bytes: int) -> int:
    return max(1, math.ceil(gradient_bytes / BUCKET_BYTES))


def bucket_shares(sizes_bytes: Sequence[int]) -> tuple[float, ...]:
    """Returns the part of the gradients in each of DDP's buckets, which it fills from the model's end."""
    filled_bytes = [0]
    for size_bytes in reversed(sizes_bytes):
        if filled_bytes[-1] >= (BUCKET_BYTES if len(filled_bytes) > 1 else FIRST_BUCKET_BYTES):
            filled_bytes.append(0)
        filled_bytes[-1] += size_bytes
    total_bytes = sum(filled_bytes)
    return tuple(each / total_bytes for each in filled_bytes if each)


def _tails(gradient_bytes: int, buckets: Sequence[float]) -> list[tuple[float, float]]:
    """Returns, for the moment at which each bucket is full, the parts still to send and still to compute."""
    if not buckets:  # Among equal buckets only the first and the last can be the worst.
        each = 1 / bucket_count(gradient_bytes)
        return [(each, 0), (1, 1 - each)]
    to_send = list(itertools.accumulate(reversed(buckets)))
    return list(zip(to_send, (0, *to_send), strict=False))


def allreduce_from_exposed_s(
    exposed_s: float, backward_s: float, gradient_bytes: int, buckets: Sequence[float]
) -> float:
    """Returns the all-reduce time for which Timing.exposed_s would give this figure."""
    tails = _tails(gradient_bytes, buckets)
    return min((exposed_s + backward_s * to_compute) / to_send for to_send, to_compute in tails)


def shares(micro_batches: int, micros_s: Sequence[float]) -> list[int]:
    """Returns how many micro-batches each rank takes, so that the last rank finishes soonest."""
    rate = sum(1 / each_s for each_s in micros_s)
    least = int(micro_batches >= len(micros_s))
    spare = micro_batches - least * len(micros_s)
    counts = [max(least, int(spare / each_s / rate)) for each_s in micros_s]
    for _ in range(micro_batches - sum(counts)):
        counts[min(range(len(counts)), key=lambda rank: (counts[rank] + 1) * micros_s[rank])] += 1
    return counts


@dataclass(frozen=True, slots=True)
class Timing:
    gradient_bytes: int
    micro_s: float  # forward and backward pass of one micro-batch
    backward_s: float
    allreduce_s: float
    sent_share: float = 1  # allreduce_s as a share of the plain all-reduce's
    micros_s: tuple[float, ...] = ()  # each rank's micro_s, where faster cards take more micro-batches
    accum_is_total: bool = False  # The script divides {accum} among its ranks, as nanoGPT does.
    value_bytes: float = GRADIENT_BYTES_PER_PARAM
    buckets: tuple[float, ...] = ()  # each one's part of the gradients; they are equal if this is empty
    codec_s: float = 0  # what compression adds to a sync, beyond its time on the link
    codecs_s: dict[str, float] = field(default_factory=dict)  # the same, for each method that has run
    noise_scale: float | None = None  # in micro-batches, as in noise.py
    host_share: float | None = None  # an all-reduce's time through shared host memory, as a share of NCCL's
    allows_int4: bool = True  # False if `auto` stops at int8 for the script's optimizer

    def __post_init__(self) -> None:
        figures: tuple[float, ...] = (
            self.gradient_bytes,
            self.micro_s,
            self.backward_s,
            self.allreduce_s,
            self.codec_s,
        )
        figures += (*self.codecs_s.values(), self.noise_scale or 0)
        divisors = (self.micro_s, self.sent_share, self.value_bytes, *self.micros_s, *self.buckets)
        divisors += () if self.host_share is None else (self.host_share,)
        positive = all(0 < value < math.inf for value in divisors)
        if not (positive and all(0 <= value < math.inf for value in figures)):
            raise ValueError(f"impossible timing: {self}")

    @property
    def link_exposed_s(self) -> float:
        """Returns the time on the link that the backward pass cannot hide: at least the last bucket's."""
        tails = _tails(self.gradient_bytes, self.buckets)
        return max(self.allreduce_s * to_send - self.backward_s * to_compute for to_send, to_compute in tails)

    @property
    def exposed_s(self) -> float:
        return self.link_exposed_s + self.codec_s

    def candidates(self, asked: Compress | None) -> list[Method | None]:
        return methods.candidates(asked, self.value_bytes, self.host_share, self.allows_int4)

    def uses_host_buffer(self, method: Method | None) -> bool:
        return bool(method and self.host_share and self.host_share < 1)

    def with_method(self, method: Method | None) -> "Timing":
        share = methods.sent_share(method, self.value_bytes, self.host_share)
        values = self.gradient_bytes / self.value_bytes
        assumed_s = values / CODEC_VALUES_PER_S if methods.is_quantized(method) else 0
        return replace(
            self,
            allreduce_s=self.allreduce_s / self.sent_share * share,
            sent_share=share,
            codec_s=self.codecs_s.get(method or "", assumed_s),
        )

    def step_s(self, accum: float) -> float:
        if not self.micros_s:
            return math.ceil(accum) * self.micro_s + self.exposed_s
        counts = shares(round(accum * len(self.micros_s)), self.micros_s)
        return (
            max(count * each_s for count, each_s in zip(counts, self.micros_s, strict=True)) + self.exposed_s
        )

    def efficiency(self, accum: float) -> float:
        """Returns the speed as a share of the speed with no communication."""
        return accum * self.micro_s / self.step_s(accum)
