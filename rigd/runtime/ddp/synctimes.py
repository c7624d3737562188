"""Times the sync methods themselves, on the job's own cards. All ranks call it, and get the same figures."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rigd.costmodel import methods
from rigd.costmodel.fast import Syncing
from rigd.costmodel.methods import Method
from rigd.runtime.ddp import compress, hooks
from rigd.runtime.ddp.collectives import World
from rigd.runtime.ddp.lane import Lane
from rigd.runtime.ddp.tiles import Shape

TIMED_VALUES = 2**23  # This is about one of DDP's buckets, and all the memory that the timing takes.
FEWEST_VALUES = 2**16
WARM_UP_SHAPE = (64, 64)
TIME_FOR_S, MOST_ROUNDS = 0.05, 5
LONGEST_ROUND_S = 0.1  # On a link so slow that a round would take longer, fewer values are timed.


def time_plain(lane: Lane, parameters: Sequence[Tensor]) -> Syncing:
    """Times the plain all-reduce. A small round first shows how many values the link has time for.

    A short round is mostly latency, which makes the link look slower than it is, so a longer one follows it.
    """
    plain_s, values = _time(lane, parameters, None, FEWEST_VALUES, most_rounds=1), 0
    while (affordable := _affordable_values(parameters, plain_s)) >= 2 * values:
        plain_s, values = _time(lane, parameters, None, affordable), affordable
    return replace(compress.describe(parameters), plain_s=plain_s)


def time_codecs(
    lane: Lane, parameters: Sequence[Tensor], syncing: Syncing, among: Sequence[Method | None]
) -> Syncing:
    """Returns the result of `time_plain` with the time that each method adds to its part of the link's."""
    codecs_s = {}
    for method in filter(None, among):
        link_s = (syncing.plain_s or 0) * methods.sent_share(method, syncing.value_bytes)
        whole_s = _time(lane, parameters, method, _affordable_values(parameters, link_s))
        codecs_s[method] = max(0, whole_s - link_s)
    # The codecs do the same work, so a disturbed timing of one must not decide between them.
    coded = list(filter(methods.has_codec, codecs_s))
    codecs_s |= dict.fromkeys(coded, min((codecs_s[method] for method in coded), default=0))
    return replace(syncing, codecs_s=codecs_s)


def _affordable_values(parameters: Sequence[Tensor], whole_s: float) -> int:
    all_values = sum(map(Tensor.numel, parameters))
    values = all_values * min(1, LONGEST_ROUND_S / max(whole_s, 1e-9))
    return round(max(min(values, TIMED_VALUES), FEWEST_VALUES))


def _time(
    lane: Lane,
    parameters: Sequence[Tensor],
    method: Method | None,
    most_values: int,
    most_rounds: int = MOST_ROUNDS,
) -> float:
    """Returns the time for all the parameters, judged by so many of their values."""
    world, dtype = World(lane.device), max(parameters, key=Tensor.numel).real.dtype

    def run(shapes: tuple[Shape, ...]) -> float:
        bucket = torch.ones(sum(map(math.prod, shapes)), dtype=dtype, device=lane.device)
        world.barrier()
        start = world.mark()
        lane.run(lambda: hooks.find(method)(lane, bucket, shapes), bucket).wait()
        return max(world.gather([world.seconds(start, world.mark())])[0])

    run((WARM_UP_SHAPE,))  # This connects the ranks and loads the kernels.
    shapes = _sample(parameters, most_values)
    # On a card, the first round waits for the allocator.
    rounds_s = [run(shapes) for _ in range(1 + world.on_cuda)]
    while sum(rounds_s) < TIME_FOR_S and len(rounds_s) < most_rounds:
        rounds_s.append(run(shapes))
    quickest_s = min(rounds_s)  # Whatever disturbs a round makes it longer.
    return quickest_s * sum(map(Tensor.numel, parameters)) / sum(map(math.prod, shapes))


def _sample(parameters: Sequence[Tensor], most_values: int) -> tuple[Shape, ...]:
    """Returns the shapes of the model's last parameters, with the rows that do not fit cut off."""
    shapes, room = [], most_values
    for parameter in reversed(parameters):
        rows, *rest = parameter.shape or (1,)
        if parameter.numel() and (rows := min(rows, room // math.prod(rest))):
            shapes.append((rows, *rest))
            room -= rows * math.prod(rest)
    return tuple(shapes) or ((most_values,),)
