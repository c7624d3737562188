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


def time_methods(lane: Lane, parameters: Sequence[Tensor], among: Sequence[Method | None]) -> Syncing:
    syncing = compress.describe(parameters)
    values, dtype = syncing.gradient_bytes / syncing.value_bytes, max(parameters, key=Tensor.numel).real.dtype
    shares = {method: methods.sent_share(method, syncing.value_bytes) for method in (*among, None)}
    times_s: dict[Method | None, float] = {}
    most_sent = math.inf  # This counts values that are sent whole.
    for method in sorted(shares, key=shares.__getitem__):
        shapes = _sample(parameters, round(max(min(TIMED_VALUES, most_sent / shares[method]), FEWEST_VALUES)))
        times_s[method] = _time(lane, method, shapes, dtype) * values / sum(map(math.prod, shapes))
        most_sent = LONGEST_ROUND_S / times_s[method] * values * shares[method]
    plain_s = times_s[None]
    codecs_s = {
        method: max(0, each_s - plain_s * shares[method]) for method, each_s in times_s.items() if method
    }
    # The codecs do the same work, so a disturbed timing of one must not decide between them.
    coded = list(filter(methods.has_codec, codecs_s))
    codecs_s |= dict.fromkeys(coded, min((codecs_s[method] for method in coded), default=0))
    return replace(syncing, plain_s=plain_s, codecs_s=codecs_s)


def _time(lane: Lane, method: Method | None, shapes: tuple[Shape, ...], dtype: torch.dtype) -> float:
    world = World(lane.device)

    def run(shapes: tuple[Shape, ...]) -> float:
        bucket = torch.ones(sum(map(math.prod, shapes)), dtype=dtype, device=lane.device)
        world.barrier()
        start = world.mark()
        lane.run(lambda: hooks.find(method)(lane, bucket, shapes), bucket).wait()
        return max(world.gather([world.seconds(start, world.mark())])[0])

    run((WARM_UP_SHAPE,))  # This connects the ranks and loads the kernels.
    # On a card, the first round waits for the allocator.
    rounds_s = [run(shapes) for _ in range(1 + world.on_cuda)]
    while sum(rounds_s) < TIME_FOR_S and len(rounds_s) < MOST_ROUNDS:
        rounds_s.append(run(shapes))
    return min(rounds_s)  # Whatever disturbs a round makes it longer.


def _sample(parameters: Sequence[Tensor], most_values: int) -> tuple[Shape, ...]:
    """Returns the shapes of the model's last parameters, with the rows that do not fit cut off."""
    shapes, room = [], most_values
    for parameter in reversed(parameters):
        rows, *rest = parameter.shape or (1,)
        if parameter.numel() and (rows := min(rows, room // math.prod(rest))):
            shapes.append((rows, *rest))
            room -= rows * math.prod(rest)
    return tuple(shapes) or ((most_values,),)
