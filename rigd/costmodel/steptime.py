"""What gradient syncs cost on narrow links, and the accumulation that makes up for it.

The daemon plans with these functions and the ranks decide with them, so both reason alike.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from rigd.base import text
from rigd.costmodel import methods, noise
from rigd.costmodel.accum import DEFAULT_EFFICIENCY, DEFAULT_MAX_ACCUM
from rigd.costmodel.methods import Method
from rigd.errors import BadInput

BUCKET_BYTES = 25 * 2**20  # DDP's default bucket
FIRST_BUCKET_BYTES = 2**20
GRADIENT_BYTES_PER_PARAM = 4
AS_FAST = 1.05  # A step that takes at most this many times as long counts as equally fast.
BACKWARD_SHARE = 2 / 3  # the backward pass's part of a micro-batch, where it was not measured
# A busy link hides the codec's work on later buckets. With more than this share, a small error in the link's
# time would pass for a slow codec.
MOST_CODEC_HIDDEN = 0.5

LANE_GB_PER_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
# Published all-reduce runs through host memory reach 44% to 55% of a card's share of its link.
ALLREDUCE_SHARE_OF_LINK = 0.5
COPY_SHARE_OF_LINK = 0.8  # published copies reach 77% to 84%
# These two are assumed until a job or `rigctl bench` has measured: the bandwidth of the host's memory, as of
# two channels of DDR5 or four of DDR4, and the values that a card encodes and decodes in a second.
HOST_MEMORY_GB_PER_S = 80
CODEC_VALUES_PER_S = 6e9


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


@dataclass(frozen=True)
class Timing:
    gradient_bytes: int
    micro_s: float  # forward and backward pass of one micro-batch
    backward_s: float
    allreduce_s: float
    sent_share: float = 1  # the part of the gradients' bytes that compression leaves
    micros_s: tuple[float, ...] = ()  # each rank's micro_s, where faster cards take more micro-batches
    accum_is_total: bool = False  # The script divides {accum} among its ranks, as nanoGPT does.
    value_bytes: float = GRADIENT_BYTES_PER_PARAM
    buckets: tuple[float, ...] = ()  # each one's part of the gradients; they are equal if this is empty
    codec_s: float = 0  # what compression adds to a sync; it competes with the backward pass for the card
    codecs_s: dict[str, float] = field(default_factory=dict)  # the same, for each method that was timed
    noise_scale: float | None = None  # in micro-batches, as in noise.py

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
        positive = all(0 < value < math.inf for value in divisors)
        if not (positive and all(0 <= value < math.inf for value in figures)):
            raise ValueError(f"impossible timing: {self}")

    @property
    def exposed_s(self) -> float:
        """Returns the part of a sync that the backward pass cannot hide: at least the last bucket."""
        return max(link_s + self.codec_s * share for link_s, share in self._waits())

    def codec_for_s(self, exposed_s: float) -> float:
        """Returns the codec's time with which so much of a sync would be exposed."""
        return min((exposed_s - link_s) / share for link_s, share in self._waits())

    def _waits(self) -> Iterator[tuple[float, float]]:
        """Yields the wait and the codec's share in it, for a link that is busy from each bucket on."""
        for send, compute in _tails(self.gradient_bytes, self.buckets):
            yield self.allreduce_s * send - self.backward_s * compute, 1 - min(compute, MOST_CODEC_HIDDEN)

    def with_method(self, method: Method | None) -> "Timing":
        share = methods.sent_share(method, self.value_bytes)
        values = self.gradient_bytes / self.value_bytes
        assumed_s = values / CODEC_VALUES_PER_S if methods.has_codec(method) else 0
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


@dataclass(frozen=True)
class Sizing:
    """What the user asks of k. With neither accum nor global_batch, rigd chooses."""

    accum: int | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    max_accum: int | None = None
    efficiency: float | None = None

    def __post_init__(self) -> None:
        for name in ("accum", "global_batch", "micro_batch", "max_accum"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and 1 <= value < 2**31):
                raise BadInput(
                    f"{name.replace('_', '-')} cannot be {value!r}.", "Give a whole number from 1."
                )
        if self.efficiency is not None and not 0 < self.efficiency < 1:
            raise BadInput(f"efficiency cannot be {self.efficiency:g}.", "Give a share below 1, such as 0.9.")

    @property
    def fixed(self) -> bool:
        return self.accum is not None or self.global_batch is not None

    @property
    def follows_noise(self) -> bool:
        """Returns True if k aims at the least time to a loss, and not at a speed that was asked for."""
        return not self.fixed and self.efficiency is None

    def require_micro_batch(self) -> None:
        if self.global_batch and self.micro_batch is None:
            raise BadInput(
                "--global-batch needs the size of a micro-batch.", "Add --micro-batch N, in samples."
            )


@dataclass(frozen=True)
class Choice:
    accum: float  # fractional only when a checkpoint's batch is spread over another number of cards
    why: str


def choose_accum(sizing: Sizing, ranks: int, timing: Timing | None) -> Choice | None:
    """Chooses k, or returns None if that takes a timing or a micro-batch size which is not known yet."""
    if sizing.global_batch is not None:
        return _split_batch(sizing, sizing.global_batch, ranks)
    if sizing.accum is not None:
        return Choice(sizing.accum, "as asked")
    if ranks == 1:
        return Choice(1, "one card has nothing to sync")
    return least_needed(sizing, ranks, timing) if timing else None


def most_accum(sizing: Sizing) -> int:
    return sizing.max_accum or DEFAULT_MAX_ACCUM


def least_needed(sizing: Sizing, own_batch: int, timing: Timing) -> Choice:
    """Returns the least of what the links need, what --max-accum allows and what the noise permits."""
    for_links = _for_links(sizing, timing)
    if not sizing.follows_noise or timing.noise_scale is None:
        return for_links
    permitted = noise.permitted_accum(timing.noise_scale, own_batch, timing.exposed_s / timing.micro_s)
    if permitted >= for_links.accum:
        return for_links
    return Choice(
        permitted, f"the most that the gradient's noise permits; the links would take {for_links.accum}"
    )


def _for_links(sizing: Sizing, timing: Timing) -> Choice:
    target, bound = sizing.efficiency or DEFAULT_EFFICIENCY, most_accum(sizing)
    # The small term keeps rounding from adding one to an exact fit.
    needed = max(1, math.ceil(target / (1 - target) * timing.exposed_s / timing.micro_s - 1e-9))
    while timing.micros_s and needed <= bound and timing.efficiency(needed) < target:
        needed += 1  # Cards of unlike speed finish together only at some values of k.
    if needed > bound:
        takes = f"{needed} or more" if timing.micros_s else str(needed)
        return Choice(bound, f"the most that --max-accum allows; {target:.0%} efficiency would take {takes}")
    if needed == 1:
        return Choice(1, f"the links are fast enough for {target:.0%} efficiency")
    return Choice(
        needed, f"the smallest that reaches {target:.0%} efficiency (k = 1 gives {timing.efficiency(1):.0%})"
    )


def _split_batch(sizing: Sizing, global_batch: int, ranks: int) -> Choice | None:
    if sizing.micro_batch is None:
        return None
    unit = ranks * sizing.micro_batch
    accum, rest = divmod(global_batch, unit)
    split = f"{text.counted(ranks, 'card')} x {text.counted(sizing.micro_batch, 'sample')}"
    if rest:
        nearest = " or ".join(str(k * unit) for k in (accum, accum + 1) if k)
        raise BadInput(f"a global batch of {global_batch} is no multiple of {split}.", f"Use {nearest}.")
    if sizing.accum not in (None, accum):
        raise BadInput(
            f"a global batch of {global_batch} on {split} takes k = {accum}, not {sizing.accum}.",
            "Give either the global batch or the accumulation.",
        )
    if sizing.max_accum is not None and accum > sizing.max_accum:
        raise BadInput(
            f"a global batch of {global_batch} on {split} takes k = {accum}, more than --max-accum.",
            f"Raise --max-accum, or use {sizing.max_accum * unit}.",
        )
    return Choice(accum, f"for the global batch of {global_batch:,} that was asked for")


@dataclass(frozen=True)
class Plan:
    accum: int | float | None = None
    global_batch: int | None = None
    efficiency: float | None = None
    step_s: float | None = None
    reasons: tuple[str, ...] = ()
    accum_argument: int | None = None  # what {accum} is, for a script that divides it among its ranks
    compress: Method | None = None  # the method in use
    own_batch: int | None = None  # the micro-batches in a step at k = 1, if k follows the noise in the run
    rate_gain: float = 1  # SGD's rate is this many times the script's, and other optimizers take the root.

    def __post_init__(self) -> None:
        if self.accum is not None and not 0 < self.accum < 2**31:
            raise ValueError("an impossible k")  # A plan can come from a file that the user can write.
        if not 0 < self.rate_gain < 2**31:
            raise ValueError("an impossible gain")

    def micro_batches(self, ranks: int) -> int | None:
        """Returns the micro-batches in a step over all ranks, before any growth of k."""
        if self.own_batch:
            return self.own_batch if 0 < self.own_batch < 2**31 else None
        return round(self.accum * ranks) or None if self.accum and 0 < ranks < 2**20 else None


def make_plan(
    choice: Choice,
    ranks: int,
    micro_batch: int | None,
    timing: Timing | None,
    sizing: Sizing,
    unknown_unit: str = "the script's micro-batch",
) -> Plan:
    accum = choice.accum
    micro_batches = round(accum * ranks)
    global_batch = None if micro_batch is None else micro_batches * micro_batch
    split = f"{text.counted(ranks, 'card')} x k = {accum:.4g}"
    reasons = [
        f"Accumulation: k = {accum:.4g}, {choice.why}.",
        f"Global batch: {micro_batches:,} x {unknown_unit} ({split})."
        if global_batch is None
        else f"Global batch: {global_batch:,} samples ({split} x {micro_batch:,} in a micro-batch).",
    ]
    if timing is None:
        return Plan(accum, global_batch, reasons=tuple(reasons))

    efficiency, step_s = timing.efficiency(accum), timing.step_s(accum)
    unit, scale = ("micro-batches/s", 1) if micro_batch is None else ("samples/s", micro_batch)
    rate, rate_alone = micro_batches * scale / step_s, scale / timing.micro_s
    reasons.append(
        f"Predicted: {efficiency:.0%} efficiency, {text.duration(step_s)} a step, {rate:,.1f} {unit}."
    )
    if timing.micros_s:
        counts = ", ".join(map(str, shares(micro_batches, timing.micros_s)))
        reasons.append(f"The cards differ in speed, so the ranks take {counts} of a step's micro-batches.")
    elif sizing.global_batch and (fewer := _fewer_cards(micro_batches, ranks, timing)):
        count, its_step_s = fewer
        reasons.append(
            f"With this batch, {text.counted(count, 'card')} would be as fast: "
            f"{text.duration(its_step_s)} a step with --gpus {count}."
        )
    elif ranks > 1 and rate < rate_alone:
        mend = "raise k" if timing.sent_share < 1 else "add --fast"
        reasons.append(
            f"That is slower than one card alone ({rate_alone:,.1f} {unit}): {mend} or use one card."
        )
    argument = micro_batches if timing.accum_is_total and not sizing.fixed else None
    if argument:
        reasons.append(f"The script divides {{accum}} among its ranks, so it is given {argument:,}.")
    return Plan(accum, global_batch, efficiency, step_s, tuple(reasons), argument)


def _fewer_cards(micro_batches: int, ranks: int, timing: Timing) -> tuple[int, float] | None:
    for count in (count for count in range(1, ranks) if micro_batches % count == 0):
        fewer = replace(timing, allreduce_s=timing.allreduce_s * ring_bytes(1, count) / ring_bytes(1, ranks))
        if (step_s := fewer.step_s(micro_batches // count)) <= AS_FAST * timing.step_s(micro_batches / ranks):
            return count, step_s
    return None


def describe_timing(timing: Timing, ranks: int) -> str:
    words = f"{text.size(timing.gradient_bytes)} of gradients, {text.duration(timing.micro_s)} a micro-batch"
    if ranks == 1 or not timing.allreduce_s:
        return words
    busbw = text.size(ring_bytes(timing.gradient_bytes * timing.sent_share, ranks) / timing.allreduce_s)
    kind = "a compressed" if timing.sent_share < 1 else "an"
    return f"{words}, {text.duration(timing.allreduce_s + timing.codec_s)} {kind} all-reduce ({busbw}/s)"


@dataclass(frozen=True)
class Measured:
    """A run so far. Step time and efficiency are means over its full steps."""

    steps: int
    step_s: float
    efficiency: float
    samples_per_s: float | None


def compare(measured: Measured, plan: Plan) -> str:
    words = f"Measured over {text.counted(measured.steps, 'step')}: {measured.efficiency:.0%} efficiency"
    if plan.efficiency is not None:
        words += f" (predicted {plan.efficiency:.0%})"
    words += f", {text.duration(measured.step_s)} a step"
    if plan.step_s is not None:
        words += f" (predicted {text.duration(plan.step_s)})"
    if measured.samples_per_s is not None:
        words += f", {measured.samples_per_s:,.1f} samples/s"
    return words + "."
