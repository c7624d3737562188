"""Chooses the accumulation that makes up for a slow sync, and puts the plan into words."""

import math
from dataclasses import dataclass, replace

from rigd.base import text
from rigd.costmodel import methods, noise
from rigd.costmodel.accum import DEFAULT_EFFICIENCY, DEFAULT_MAX_ACCUM
from rigd.costmodel.methods import Method
from rigd.costmodel.steptime import AS_FAST, Timing, ring_bytes, shares
from rigd.errors import BadInput


@dataclass(frozen=True, slots=True)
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


def least_needed(sizing: Sizing, own_batch: int, timing: Timing, lost_share: float | None = None) -> Choice:
    """Returns the least of what the links need, what --max-accum allows and what the noise permits."""
    for_links = _for_links(sizing, timing)
    if not sizing.follows_noise or timing.noise_scale is None:
        return for_links
    permitted = noise.permitted_accum(
        timing.noise_scale, own_batch, timing.exposed_s / timing.micro_s, lost_share
    )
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


# Records that are stored have slots. Otherwise msgspec leaves a field that an older release did not store to
# the class's default, and then omits it from the API's answers.
@dataclass(frozen=True, slots=True)
class Plan:
    accum: int | float | None = None
    global_batch: int | None = None
    efficiency: float | None = None
    step_s: float | None = None
    reasons: tuple[str, ...] = ()
    accum_argument: int | None = None  # what {accum} is, for a script that divides it among its ranks
    compress: Method | None = None  # the method in use, if it rounds
    own_batch: int | None = None  # the micro-batches in a step at k = 1, if k follows the noise in the run
    rate_gain: float = 1  # SGD's rate is this many times the script's, and other optimizers take the root.
    host_buffer: bool = False  # True if gradients go through shared host memory
    rounds_weights: bool = False  # True if a sharded model's weights are gathered in 8 bits
    kept_bytes: int = 0  # the spare memory in which each card keeps blocks of a sharded model

    @property
    def method(self) -> Method | None:
        return self.compress or (methods.EXACT if self.host_buffer else None)

    def with_method(self, method: Method | None, has_host_buffer: bool) -> "Plan":
        compress = None if method == methods.EXACT else method
        return replace(self, compress=compress, host_buffer=bool(method and has_host_buffer))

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
    is_compressed = timing.sent_share < timing.with_method(methods.EXACT).sent_share
    kind = "a compressed" if is_compressed else "an"
    return f"{words}, {text.duration(timing.allreduce_s + timing.codec_s)} {kind} all-reduce ({busbw}/s)"


@dataclass(frozen=True, slots=True)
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
