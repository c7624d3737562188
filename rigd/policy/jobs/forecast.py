"""The plan for a job before it has run: from the link rates, or from what earlier jobs measured."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import structs

from rigd.base import text
from rigd.costmodel import batchplan, fast, methods, steptime
from rigd.costmodel.batchplan import Choice, Sizing
from rigd.costmodel.sharding import Sharded
from rigd.costmodel.steptime import GRADIENT_BYTES_PER_PARAM, Timing
from rigd.model.cards import Card, name_cards
from rigd.model.jobs import Forecast, Profile, Request
from rigd.model.links import Allreduce
from rigd.model.multirig import Offer
from rigd.policy.jobs.placement import link_busbw_gb_per_s
from rigd.policy.power.tune.window import FEWEST_STEPS

TRAINING_COPIES = 4  # the weights, their gradients and Adam's two moments
# Small all-reduces are bound by latency, so a measurement speaks only for gradients of about its size.
SIMILAR_SIZE_RATIO = 4


@dataclass(frozen=True)
class Bandwidth:
    gb_per_s: float
    source: Literal["link_rates", "measured"]
    origin: str


@dataclass(frozen=True)
class Bench:
    allreduce: Allreduce
    cards: Sequence[Card]


def describe_rig(cards: Sequence[Card]) -> list[str]:
    models = Counter(text.model(card.model or "unknown model") for card in cards)
    kinds = ", ".join(f"{count} x {model}" for model, count in models.items())
    limits_w = sorted({round(card.limit_w) for card in cards if card.limit_w is not None})
    watts = f", limited to {' and '.join(map(str, limits_w))} W" if limits_w else ""
    lines = [f"Cards: {kinds}{watts}: {name_cards(cards)}."]
    if len(cards) == 1:
        return lines
    slowest = steptime.bottleneck([card.wires for card in cards])
    if slowest is None:
        return [
            *lines,
            "Slowest link: unknown, since not every link can be read. `rigctl bench` measures it.",
        ]
    wire = slowest.wire
    behind = name_cards([card for card in cards if wire in card.wires])
    if wire.gen is None:
        whose = "the path of" if wire.bus_id in (card.bus_id for card in cards) else "a path shared by"
        return [
            *lines,
            f"Slowest link: {whose} {behind}, measured at {wire.measured_gb_per_s:.1f} GB/s.",
        ]
    rate = (
        f"{wire.measured_gb_per_s:.1f} GB/s measured"
        if wire.measured_gb_per_s
        else f"{wire.gb_per_s:.1f} GB/s"
    )
    where = f"the uplink to {wire.bus_id}, shared by {behind}" if slowest.cards > 1 else f"to {behind}"
    return [*lines, f"Slowest link: {text.link(wire.gen, wire.width)} ({rate}), {where}."]


def forecast(
    request: Request, cards: Sequence[Card], profiles: Sequence[Profile], benches: Sequence[Bench]
) -> Forecast:
    """Plans a job on these cards. `profiles` are the user's own; they and the benches are newest first."""
    ranks, profiles = len(cards), [each for each in profiles if not each.hosts]
    reasons = describe_rig(cards)
    profile = _script_profile(request, profiles)
    work = workload(request, profile)
    if work and profile:
        work = replace(work, noise_scale=_remembered_noise(request, profile, profiles))
    bandwidth = _bandwidth(cards, work, profiles, benches) if ranks > 1 else None
    timing = work if ranks == 1 else None
    if bandwidth:
        reasons.append(f"All-reduce: {text.size(bandwidth.gb_per_s * 1e9)}/s, {bandwidth.origin}.")
        if work:
            timing = over_links(work, ranks, bandwidth.gb_per_s)
        may_use_host_buffer = methods.may_use_host_buffer(request.compress, request.fast)
        if may_use_host_buffer and (host := _host_buffer(cards, profiles, benches)):
            host_share, origin = host
            reasons.append(f"Through shared host memory: {1 / host_share:.1f} x as fast as NCCL, {origin}.")
            timing = timing and replace(timing, host_share=host_share)
    sharded = None
    if work:
        origin = _workload_origin(request, profile)
        reasons.append(f"Model, {origin}: {batchplan.describe_timing(timing or work, ranks)}.")
        if too_large := _too_large(work.gradient_bytes, request, cards):
            model = Sharded(work.gradient_bytes / work.value_bytes, ranks, _room_bytes(request, cards))
            reasons += [too_large, model.describe_fit()]
            sharded = model if model.fits and request.params else None  # A measured script has used DDP.

    micro_batch = request.sizing.micro_batch
    if micro_batch is None and profile and profile.arguments == request.arguments and not request.is_driven:
        micro_batch = profile.micro_batch
    sizing = replace(request.sizing, micro_batch=micro_batch)
    if not request.uses_helper:  # rigd.train counts the samples itself
        sizing.require_micro_batch()
    kept = _kept_choice(request, profile, ranks) if profile else None
    foreseen = structs.replace(
        size(request, sizing, ranks, timing, kept, is_sharded=bool(sharded)),
        gpus=tuple(card.bus_id for card in cards),
        busbw_gb_per_s=bandwidth.gb_per_s if bandwidth else None,
        busbw_source=bandwidth.source if bandwidth else None,
    )
    foreseen = structs.replace(foreseen, reasons=(*reasons, *foreseen.reasons))
    return _as_sharded(foreseen, request, sharded, work.micro_s) if sharded and work else foreseen


def size(
    request: Request,
    sizing: Sizing,
    ranks: int,
    timing: Timing | None,
    kept: Choice | None,
    is_sharded: bool = False,
) -> Forecast:
    """Chooses the compression, and then k for what is left. The caller adds the cards and the bandwidth."""
    method, reasons = None, []
    if timing and ranks > 1:
        fixed = batchplan.choose_accum(sizing, ranks, None) if sizing.fixed else None
        accum, asked = fixed.accum if fixed else 1, request.compression
        timing, method = fast.compressed(timing, asked, accum)
        reasons = [fast.explain(timing, asked, method, accum)] if asked and not is_sharded else []
    choice = kept or batchplan.choose_accum(sizing, ranks, timing)
    if is_sharded and not (sizing.fixed or request.fills_accum):
        choice = Choice(1, "unless you give the script's own with --accum; a sharded script keeps its k")
    noise_scale = timing.noise_scale if timing else None
    accumulates = bool(choice and choice.accum > 1)
    awaits_noise = sizing.follows_noise and noise_scale is None and not kept and accumulates
    # For a model that the user has described, the links alone decide.
    unsized = request.fills_accum and (choice is None or (awaits_noise and not request.micro_ms))
    if unsized:
        sizing.require_micro_batch()
        unknown = "the gradient's noise" if choice else "this script"
        choice = Choice(1, f"since no earlier run has measured {unknown}")
    # A script that is known to divide {accum} still gets --accum as it was given, so its k is smaller.
    divided = sizing.accum if timing and timing.accum_is_total and (sizing.accum or 0) % ranks == 0 else None
    if divided:
        choice = Choice(divided // ranks, f"since the script divides {{accum}} = {divided} among its ranks")
    plan = (
        batchplan.make_plan(choice, ranks, sizing.micro_batch, None if is_sharded else timing, request.sizing)
        if choice
        else batchplan.Plan()
    ).with_method(method, bool(timing and timing.uses_host_buffer(method)))
    return Forecast(
        gpus=(),
        accum=plan.accum,
        global_batch=plan.global_batch,
        efficiency=plan.efficiency,
        step_s=plan.step_s,
        busbw_gb_per_s=None,
        busbw_source=None,
        reasons=(*reasons, *plan.reasons),
        accum_argument=divided or plan.accum_argument,
        accum_reason=choice.why if choice else None,
        compress=plan.compress,
        host_buffer=plan.host_buffer,
        noise_scale=noise_scale,
        awaits_noise=awaits_noise,
        unsized=unsized,
    )


def _kept_choice(request: Request, profile: Profile, ranks: int) -> Choice | None:
    """Returns the k of the same job's last run, where that is to hold: this one may resume its checkpoint."""
    same = profile.sizing == request.sizing and _holds(profile, request, ranks)
    if not (profile.accum and same) or request.sizing.fixed or profile.finished:
        return None
    return Choice(profile.accum, f"as in job {profile.job_id}")


def _remembered_noise(request: Request, latest: Profile, profiles: Sequence[Profile]) -> float | None:
    """Prefers a whole run's noise to that of its first steps. A k that changes in the run needs neither."""
    runs = [run for run in _runs_of(request, profiles) if run.finished or run.arguments == latest.arguments]
    runs.sort(key=lambda run: (not run.finished, run.arguments != request.arguments))
    known = (run.timing.noise_scale for run in runs if run.k_is_set_once)
    return next((scale for scale in known if scale is not None), None)


def is_measured(request: Request, ranks: int, profiles: Sequence[Profile]) -> bool:
    """Returns True if this very script has run with these arguments on as many cards."""
    profile = _script_profile(request, profiles)
    return bool(profile and _holds(profile, request, ranks))


def with_earlier_run(offer: Offer, request: Request, profiles: Sequence[Profile]) -> Offer:
    """Adds what this very command last measured on the same rigs."""
    if not (runs := [run for run in _runs_of(request, profiles) if _holds(run, request, offer.cards)]):
        return offer
    latest, kept = runs[0], _kept_choice(request, runs[0], offer.cards)
    return structs.replace(
        offer,
        timing=replace(latest.timing, noise_scale=_remembered_noise(request, latest, runs)),
        network_gb_per_s=latest.network_gb_per_s,
        unfinished_accum=round(kept.accum) if kept else None,
    )


def tuning_time(request: Request, profiles: Sequence[Profile]) -> list[str]:
    if not (request.tune and (profile := _script_profile(request, profiles))):
        return []
    step_s = profile.timing.step_s(profile.accum or 1)
    each_s = max(request.tune.window_s, FEWEST_STEPS * step_s)
    step, each = text.duration(step_s), text.duration(each_s)
    return [f"Job {profile.job_id} took {step} a step, so each cap takes {each} or more."]


def _holds(profile: Profile, request: Request, ranks: int) -> bool:
    return (profile.arguments, profile.script_digest, len(profile.gpus)) == (
        request.arguments,
        request.script_digest,
        ranks,
    )


def _room_bytes(request: Request, cards: Sequence[Card]) -> float:
    return request.share_bytes or min(card.memory_total_bytes or math.inf for card in cards)


def _too_large(gradient_bytes: int, request: Request, cards: Sequence[Card]) -> str | None:
    if (needed_bytes := gradient_bytes * TRAINING_COPIES) <= (room_bytes := _room_bytes(request, cards)):
        return None
    limit = "its share is" if request.share_bytes else "the smallest card has"
    return (
        f"It will not fit under DDP: weights, gradients and Adam's state take {text.gib(needed_bytes)} "
        f"on each card before any activations, and {limit} {text.gib(room_bytes)}."
    )


def _as_sharded(foreseen: Forecast, request: Request, model: Sharded, micro_s: float) -> Forecast:
    """Predicts the step under FSDP2, which overlaps its collectives with the passes."""
    if not foreseen.busbw_gb_per_s:
        return foreseen
    passes, bytes_per_s = math.ceil(foreseen.accum or 1), foreseen.busbw_gb_per_s * 1e9
    keep_bytes = math.inf if request.keep_gathered_bytes is None else request.keep_gathered_bytes
    plain_bytes = model.sent_bytes(passes)
    fast_bytes = model.sent_bytes(passes, keep_bytes, compresses=request.compress != methods.OFF)
    plain_s, fast_s = (max(passes * micro_s, each / bytes_per_s) for each in (plain_bytes, fast_bytes))
    line = (
        f"Predicted for FSDP2 in bf16: {text.duration(plain_s)} a step, in which a card sends "
        f"{text.size(plain_bytes)}; with --fast, {text.duration(fast_s)} and {text.size(fast_bytes)}."
    )
    step_s = fast_s if request.fast else plain_s
    return structs.replace(
        foreseen, step_s=step_s, efficiency=passes * micro_s / step_s, reasons=(*foreseen.reasons, line)
    )


def _runs_of(request: Request, profiles: Sequence[Profile]) -> list[Profile]:
    runs = [
        run
        for run in profiles
        if (run.script, run.hosts) == (request.script, request.hosts) and request.command
    ]
    return [run for run in runs if request.script or run.arguments == request.arguments]


def _script_profile(request: Request, profiles: Sequence[Profile]) -> Profile | None:
    """Returns the script's last run with these arguments, or else its last run."""
    runs = _runs_of(request, profiles)
    return next((run for run in runs if run.arguments == request.arguments), runs[0] if runs else None)


def over_links(work: Timing, ranks: int, gb_per_s: float) -> Timing:
    return replace(work, allreduce_s=steptime.ring_bytes(work.gradient_bytes, ranks) / (gb_per_s * 1e9))


def workload(request: Request, profile: Profile | None) -> Timing | None:
    """Returns the model's side of the timing. What the user gives wins over what was measured."""
    known = profile.timing if profile else None
    gradient_bytes = request.params * GRADIENT_BYTES_PER_PARAM if request.params else None
    micro_s = request.micro_ms / 1000 if request.micro_ms else None
    if known:
        gradient_bytes, micro_s = gradient_bytes or known.gradient_bytes, micro_s or known.micro_s
    if not gradient_bytes or not micro_s:
        return None
    backward_share = known.backward_s / known.micro_s if known else steptime.BACKWARD_SHARE
    is_total = bool(known and known.accum_is_total and request.fills_accum)
    work = Timing(gradient_bytes, micro_s, micro_s * backward_share, allreduce_s=0, accum_is_total=is_total)
    if known and not request.params:
        work = replace(work, value_bytes=known.value_bytes, buckets=known.buckets, codecs_s=known.codecs_s)
    return replace(work, allows_int4=known.allows_int4) if known else work


def _workload_origin(request: Request, profile: Profile | None) -> str:
    if profile is None or (request.params and request.micro_ms):
        return "as given"
    origin = _measured_by(profile)
    if profile.arguments != request.arguments:
        origin += " with other arguments"
    return f"partly as given and partly {origin}" if request.params or request.micro_ms else origin


def _measured_by(profile: Profile) -> str:
    return f"measured by job {profile.job_id} on {time.strftime('%F', time.gmtime(profile.measured_unix_s))}"


def busbw_gb_per_s(cards: Sequence[Card], benches: Sequence[Bench]) -> float | None:
    found = _bandwidth(cards, None, (), benches)
    return found.gb_per_s if found else None


def _bandwidth(
    cards: Sequence[Card], work: Timing | None, profiles: Sequence[Profile], benches: Sequence[Bench]
) -> Bandwidth | None:
    from_links = link_busbw_gb_per_s(cards)
    bus_ids = {card.bus_id for card in cards}
    usable = [profile for profile in profiles if work and _speaks_for(profile, work)]
    for profile in usable:
        if set(profile.gpus) == bus_ids and profile.link_busbw_gb_per_s == from_links:
            return Bandwidth(_measured_gb_per_s(profile), "measured", _measured_by(profile))
    for bench in benches:
        if set(bench.allreduce.gpus) == bus_ids:
            return Bandwidth(bench.allreduce.busbw_gb_per_s, "measured", _benched(bench))
    if from_links is None:
        return None
    for profile in usable:
        if profile.link_busbw_gb_per_s:
            promised = steptime.within_host_memory(profile.link_busbw_gb_per_s, len(profile.gpus))
            scaled = (
                _measured_gb_per_s(profile) * steptime.within_host_memory(from_links, len(cards)) / promised
            )
            return Bandwidth(
                scaled, "measured", f"{_measured_by(profile)} on other links, and scaled to these"
            )
    from_copies = link_busbw_gb_per_s(cards, measured=True) or from_links
    estimate = steptime.within_host_memory(from_copies, len(cards))
    for bench in benches:
        its_links = link_busbw_gb_per_s(bench.cards, measured=True)
        if its_links and not _is_bridged(bench.cards):
            promised = steptime.within_host_memory(its_links, len(bench.cards))
            scaled = bench.allreduce.busbw_gb_per_s * estimate / promised
            return Bandwidth(scaled, "measured", f"{_benched(bench)} on other cards, and scaled to these")
    if estimate < from_copies:
        origin = (
            f"bound by the host's memory, which is taken to carry {steptime.HOST_MEMORY_GB_PER_S} GB/s; "
            "`rigctl bench` measures it"
        )
    elif all(card.wires[-1].measured_gb_per_s for card in cards):
        origin = "estimated from measured copies; `rigctl bench` measures it"
    else:
        origin = "estimated from the link rates, not measured"
    return Bandwidth(estimate, "link_rates", origin)


def _host_buffer(
    cards: Sequence[Card], profiles: Sequence[Profile], benches: Sequence[Bench]
) -> tuple[float, str] | None:
    """Returns the host buffer's time as a share of NCCL's, with its origin. These very cards come first."""
    bus_ids = {card.bus_id for card in cards}
    for profile in profiles:
        if set(profile.gpus) == bus_ids and profile.timing.host_share:
            return profile.timing.host_share, _measured_by(profile)
    for bench in sorted(benches, key=lambda bench: set(bench.allreduce.gpus) != bus_ids):
        run = bench.allreduce
        if run.host_busbw_gb_per_s and (
            set(run.gpus) == bus_ids or not any(map(_is_bridged, (cards, bench.cards)))
        ):
            where = "" if set(run.gpus) == bus_ids else " on other cards"
            return run.busbw_gb_per_s / run.host_busbw_gb_per_s, f"{_benched(bench)}{where}"
    return None


def _is_bridged(cards: Sequence[Card]) -> bool:
    return len(cards) == 2 and cards[1].bus_id in cards[0].nvlink_peers


def _benched(bench: Bench) -> str:
    return (
        f"measured by `rigctl bench` on {time.strftime('%F', time.gmtime(bench.allreduce.measured_unix_s))}"
    )


def _speaks_for(profile: Profile, work: Timing) -> bool:
    ratio = profile.timing.gradient_bytes / work.gradient_bytes
    synced = len(profile.gpus) > 1 and profile.timing.allreduce_s > 0
    return synced and 1 / SIMILAR_SIZE_RATIO <= ratio <= SIMILAR_SIZE_RATIO


def _measured_gb_per_s(profile: Profile) -> float:
    timing = profile.timing
    return (
        steptime.ring_bytes(timing.gradient_bytes * timing.sent_share, len(profile.gpus))
        / timing.allreduce_s
        / 1e9
    )
