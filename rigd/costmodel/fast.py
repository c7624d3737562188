"""Which method --compress auto takes, and the words for that choice and for its gain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from rigd.base import text
from rigd.costmodel import methods, steptime
from rigd.costmodel.iterations import Gain, Iteration
from rigd.costmodel.methods import Compress, Method
from rigd.costmodel.steptime import Timing

WORTH_CHANGING = 1.1  # A smaller gain is worth no change of arithmetic, and no advice.

T = TypeVar("T")


@dataclass(frozen=True)
class Setting:
    method: Method | None = None
    drops_syncs: bool = False  # by --fix-sync under DDP, and by keeping blocks gathered under FSDP
    rounds_weights: bool = False  # under FSDP

    def describe(self) -> str:
        gradients = "shared host memory alone" if self.method == methods.EXACT else name(self.method)
        return gradients + (" and weights in 8 bits" if self.rounds_weights else "")


PLAIN = Setting()


@dataclass(frozen=True)
class Syncing:
    """A model's gradients, and what an all-reduce of them takes if that has been timed by itself."""

    gradient_bytes: int
    value_bytes: float = steptime.GRADIENT_BYTES_PER_PARAM
    buckets: tuple[float, ...] = ()
    plain_s: float | None = None
    host_share: float | None = None  # This field and the next are as in Timing.
    allows_int4: bool = True

    def sent_share(self, method: Method | None) -> float:
        return methods.sent_share(method, self.value_bytes, self.host_share)

    def timing(self, micro_s: float, backward_s: float) -> Timing:
        """Returns the timing without compression."""
        return Timing(
            self.gradient_bytes,
            micro_s,
            backward_s,
            self.plain_s or 0,
            value_bytes=self.value_bytes,
            buckets=self.buckets,
            host_share=self.host_share,
            allows_int4=self.allows_int4,
        )

    def observed(self, iteration: Iteration, method: Method | None, units: float) -> Timing:
        """Returns the timing of one of `units` equal parts of a real iteration that ran with this method."""
        syncs = max(iteration.syncs, 1)
        micro_s = max(iteration.seconds - iteration.waited_s, 1e-9) / units
        backward_s, exposed_s = iteration.backward_s / iteration.passes, iteration.waited_s / syncs
        if method and self.plain_s:
            return with_codec_time(self.timing(micro_s, backward_s), method, exposed_s).with_method(method)
        sent_s = steptime.allreduce_from_exposed_s(exposed_s, backward_s, self.gradient_bytes, self.buckets)
        timing = replace(self, plain_s=sent_s / self.sent_share(method)).timing(micro_s, backward_s)
        return replace(timing, codecs_s={method: 0} if method else {}).with_method(method)


def with_codec_time(timing: Timing, method: Method, exposed_s: float) -> Timing:
    """Counts what a sync adds beyond its time on the link as the codec's. int8 and int4 cost the same."""
    codec_s = max(0, exposed_s - timing.with_method(method).link_exposed_s)
    alike = ("int8", "int4") if methods.is_quantized(method) else (method,)
    return replace(timing, codecs_s=dict.fromkeys(alike, codec_s))


def choose(steps_s: Mapping[T, float], unchanged: T) -> T:
    """Returns the gentlest option that is about as fast as any. They are listed from the gentlest on."""
    quickest_s = min(steps_s.values())
    return next(
        option
        for option, step_s in steps_s.items()
        if step_s <= quickest_s * (WORTH_CHANGING if option == unchanged else steptime.AS_FAST)
    )


def predict_steps_s(timing: Timing, among: Sequence[Method | None], accum: float) -> dict[Setting, float]:
    return {Setting(method): timing.with_method(method).step_s(accum) for method in among}


def compressed(timing: Timing, asked: Compress | None, accum: float = 1) -> tuple[Timing, Method | None]:
    """Predicts the method that a job will choose, and returns it after the timing with it."""
    method = choose(predict_steps_s(timing, timing.candidates(asked), accum), PLAIN).method
    return timing.with_method(method), method


def speedup(timing: Timing, method: Method | None, accum: float = 1) -> float:
    return timing.with_method(None).step_s(accum) / timing.with_method(method).step_s(accum)


def is_worth_compressing(step_s: float, exposed_s: float) -> bool:
    """Returns False if even a sync that took no time would gain little."""
    return step_s >= WORTH_CHANGING * (step_s - exposed_s)


def name(method: Method | None) -> str:
    return "none" if method in (None, methods.EXACT) else str(method)


def compare_transports(plain_s: float, host_share: float) -> str:
    return (
        f"Transport: an exact all-reduce takes {text.duration(plain_s * host_share)} through shared host "
        f"memory, and {text.duration(plain_s)} through NCCL."
    )


def explain_choice(asked: Compress, setting: Setting, uses_host_buffer: bool) -> str:
    method = setting.method
    if asked != methods.AUTO:
        why = "as asked"
    elif method in methods.SENT_BYTES:
        why = "the gentlest that is about as fast as any"
    else:
        why = "since it would gain little"
    transport = " Gradients go through shared host memory." if uses_host_buffer else ""
    weights = " Passes that train get their weights in 8 bits." if setting.rounds_weights else ""
    return f"Compression: {name(method)}, {why}.{weights}{transport}"


def list_times(steps_s: Mapping[Setting, float]) -> str:
    return ", ".join(f"{text.duration(step_s)} with {each.describe()}" for each, step_s in steps_s.items())


def describe_wait(step_s: float, exposed_s: float) -> str:
    return f"Syncing takes up {text.duration(exposed_s)} of a step of {text.duration(step_s)}."


def explain(timing: Timing, asked: Compress, method: Method | None, accum: float = 1) -> str:
    """Explains a predicted choice."""
    choice = explain_choice(asked, Setting(method), timing.uses_host_buffer(method))
    plain = timing.with_method(None)
    if not method and (
        asked == methods.OFF or not is_worth_compressing(plain.step_s(accum), plain.exposed_s)
    ):
        return f"{choice} {describe_wait(plain.step_s(accum), plain.exposed_s)}"
    steps_s = predict_steps_s(timing, (None, *timing.candidates(asked)), accum)
    return f"{choice} A step would take {list_times(steps_s)}."


def advice(flag: str, gain: float, changes: Sequence[str]) -> str:
    return (
        f"{flag} would reach the same loss about {gain:.1f} x as fast. "
        f"It keeps the batch and the steps, and would {' and '.join(changes)}."
    )


def outcome(flag: str, gain: Gain | None, is_tuning: bool) -> list[str]:
    """Returns the closing line. There is none if the flag has turned itself off, and has said so."""
    if gain is None:
        return [f"Too few iterations were timed to tell what {flag} gains."] if is_tuning else []
    if gain.speedup == 1:
        return [f"{flag} changed nothing: the job synced as it does without it."]
    return [
        f"With {flag} it ran {gain.speedup:.1f} x as fast: {text.duration(gain.iteration_s)} an iteration "
        f"over {gain.iterations:,} of them, against {text.duration(gain.plain_iteration_s)} without it."
    ]
