"""Which method --compress auto takes, what --fast gains, and the words for both."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rigd.base import text
from rigd.costmodel import methods, steptime
from rigd.costmodel.methods import Compress, Method
from rigd.costmodel.steptime import Timing

WORTH_CHANGING = 1.1  # A smaller gain is worth no change of arithmetic, and no advice.
# Real steps may lower the link's timing to this share of it. They may not lower it further, since a sync that
# the backward pass hides says little about the link.
LEAST_CORRECTED = 0.8


@dataclass(frozen=True)
class Syncing:
    """A model's side of a sync, and what the methods took if they were timed."""

    gradient_bytes: int
    value_bytes: float = steptime.GRADIENT_BYTES_PER_PARAM
    buckets: tuple[float, ...] = ()
    plain_s: float | None = None
    codecs_s: dict[str, float] = field(default_factory=dict)
    host_share: float | None = None  # These two are as in Timing.
    allows_int4: bool = True

    def sent_share(self, method: Method | None) -> float:
        return methods.sent_share(method, self.value_bytes, self.host_share)

    def timing(self, micro_s: float, backward_s: float) -> Timing:
        """Returns the timing without compression."""
        plain = Timing(self.gradient_bytes, micro_s, backward_s, self.plain_s or 0)
        return self.with_method_times(replace(plain, value_bytes=self.value_bytes, buckets=self.buckets))

    def with_method_times(self, timing: Timing) -> Timing:
        return replace(
            timing, codecs_s=self.codecs_s, host_share=self.host_share, allows_int4=self.allows_int4
        )

    def overlapped_s(self, method: Method | None, backward_s: float) -> float:
        """Returns by how much the codec's work on all buckets but the last slows a backward pass."""
        last = self.buckets[-1] if self.buckets else 1
        return min(self.codecs_s.get(method or "", 0) * (1 - last), backward_s / 2)

    def observed(
        self, working_s: float, backward_s: float, exposed_s: float, method: Method | None, units: float
    ) -> Timing:
        """Returns the timing of real steps, which worked for so many units between two syncs."""
        sent_s = steptime.allreduce_from_exposed_s(exposed_s, backward_s, self.gradient_bytes, self.buckets)
        if self.plain_s is None:
            plain_s = sent_s / self.sent_share(method)
            guess = replace(self, plain_s=plain_s, codecs_s={method: 0} if method else {})
            return guess.timing(working_s / units, backward_s).with_method(method)
        overlapped_s = self.overlapped_s(method, backward_s)
        timing = self.timing((working_s - overlapped_s) / units, backward_s - overlapped_s)
        if not method:  # A timing that was disturbed must not make a fast link look slow.
            return replace(timing, allreduce_s=min(self.plain_s, sent_s))
        if not methods.is_quantized(method):  # Its time is all on the link, and so tells of the plain one.
            shown_s = sent_s / self.sent_share(method)
            corrected_s = min(self.plain_s, max(shown_s, LEAST_CORRECTED * self.plain_s))
            timing = replace(timing, allreduce_s=corrected_s)
        # Beside a backward pass a method takes longer than it did alone, and so will the others of its kind.
        sent = timing.with_method(method)
        more_s = sent.codec_for_s(exposed_s + overlapped_s) - sent.codec_s
        codecs_s = {
            each: max(0, codec_s + more_s)
            if methods.is_quantized(each) == methods.is_quantized(method)
            else codec_s
            for each, codec_s in self.codecs_s.items()
        }
        return replace(timing, codecs_s=codecs_s).with_method(method)


def choose(timing: Timing, among: Sequence[Method | None], accum: float = 1) -> Method | None:
    """Returns the gentlest method that is about as fast as any."""
    steps_s = {method: timing.with_method(method).step_s(accum) for method in among}
    quickest_s = min(steps_s.values())
    return next(
        method
        for method, step_s in steps_s.items()
        if step_s <= quickest_s * (steptime.AS_FAST if method else WORTH_CHANGING)
    )


def compressed(timing: Timing, asked: Compress | None, accum: float = 1) -> tuple[Timing, Method | None]:
    method = choose(timing, timing.candidates(asked), accum)
    return timing.with_method(method), method


def speedup(timing: Timing, method: Method | None, accum: float = 1) -> float:
    return timing.with_method(None).step_s(accum) / timing.with_method(method).step_s(accum)


def most_speedup(timing: Timing, accum: float = 1) -> float:
    """Returns what a sync that took no time would gain. Where that is little, no codec needs timing."""
    return 1 / timing.with_method(None).efficiency(accum)


def name(method: Method | None) -> str:
    return "none" if method in (None, methods.EXACT) else str(method)


def compare_transports(plain_s: float, host_share: float) -> str:
    return (
        f"Transport: an exact all-reduce takes {text.duration(plain_s * host_share)} through shared host "
        f"memory, and {text.duration(plain_s)} through NCCL."
    )


def explain(timing: Timing, asked: Compress, method: Method | None, accum: float = 1) -> str:
    if not method and (asked == methods.OFF or most_speedup(timing, accum) < WORTH_CHANGING):
        plain = timing.with_method(None)
        return (
            f"Compression: none, {'as asked' if asked == methods.OFF else 'since it would gain little'}. "
            f"The all-reduce takes up {text.duration(plain.exposed_s)} of a step of "
            f"{text.duration(plain.step_s(accum))}."
        )
    steps = ", ".join(
        f"{text.duration(timing.with_method(each).step_s(accum))} with "
        + ("shared host memory alone" if each == methods.EXACT else name(each))
        for each in dict.fromkeys((None, *timing.candidates(asked)))
    )
    if asked != methods.AUTO:
        why = "as asked"
    elif method in methods.SENT_BYTES:
        why = "the gentlest that is about as fast as any"
    else:
        why = "since it would gain little"
    transport = " Gradients go through shared host memory." if timing.uses_host_buffer(method) else ""
    return f"Compression: {name(method)}, {why}.{transport} A step would take {steps}."


def advice(flag: str, gain: float, changes: Sequence[str]) -> str:
    return (
        f"{flag} would reach the same loss about {gain:.1f} x as fast. "
        f"It keeps the batch and the steps, and would {' and '.join(changes)}."
    )


def outcome(flag: str, step_s: float, plain_step_s: float) -> str:
    """Says the gain. The plain step is the run's own work, with the all-reduce that it timed as it began."""
    return (
        f"With {flag} it ran {plain_step_s / step_s:.1f} x as fast: {text.duration(step_s)} a step, "
        f"against {text.duration(plain_step_s)} with the plain all-reduce as it was timed."
    )
