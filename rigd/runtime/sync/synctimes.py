"""Times the sync methods themselves, on the job's own cards. All ranks call it, and get the same figures."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rigd.costmodel import methods, steptime
from rigd.costmodel.fast import Syncing
from rigd.costmodel.methods import Method
from rigd.runtime import collectives
from rigd.runtime.collectives.tiles import Shape
from rigd.runtime.sync import torchutil
from rigd.runtime.sync.torchutil import World

TIMED_VALUES = 2**23  # This is about one of DDP's buckets, and all the memory that the timing takes.
MOST_BUCKETS = 4  # A large model's bucket is sent several times in a round, so that they overlap as in a job.
FEWEST_VALUES = 2**16
WARM_UP_SHAPE = (64, 64)
TIME_FOR_S, MOST_ROUNDS = 0.05, 5
LONGEST_ROUND_S = 0.1  # On a link so slow that a round would take longer, fewer values are timed.


def describe(parameters: Sequence[Tensor]) -> Syncing:
    """Returns what is known of a sync of these parameters without timing one."""
    size_bytes, values = torchutil.size_bytes(parameters), sum(each.numel() for each in parameters)
    buckets = steptime.bucket_shares([torchutil.size_bytes([each]) for each in parameters])
    return Syncing(size_bytes, size_bytes / values, buckets) if values else Syncing(0)


def time_method(group: Any, parameters: Sequence[Tensor], method: Method | None) -> float:
    """Times a sync on a link of unknown speed. A small round first shows how many values it has time for.

    A short round is mostly latency, which makes the link look slower than it is, so a longer one follows it.
    """
    whole_s, values = _time(group, parameters, method, FEWEST_VALUES, most_rounds=1), 0
    while (affordable := _affordable_values(parameters, whole_s)) >= 2 * values:
        whole_s, values = _time(group, parameters, method, affordable), affordable
    return whole_s


def time_plain(group: Any, parameters: Sequence[Tensor]) -> Syncing:
    return replace(describe(parameters), plain_s=time_method(group, parameters, None))


def time_host_buffer(group: Any, parameters: Sequence[Tensor], syncing: Syncing) -> Syncing:
    """Returns the result of `time_plain` with the time of the host buffer, which must be open."""
    assert syncing.plain_s
    # The two directions of the link overlap only over several chunks, so a slow link gets a longer round.
    most_values = min(MOST_BUCKETS * _affordable_values(parameters, syncing.plain_s), TIMED_VALUES)
    host_s = _time(group, parameters, methods.EXACT, most_values)
    return replace(syncing, host_share=host_s / syncing.plain_s)


def _affordable_values(parameters: Sequence[Tensor], whole_s: float) -> int:
    all_values = sum(map(Tensor.numel, parameters))
    values = all_values * min(1, LONGEST_ROUND_S / max(whole_s, 1e-9))
    return round(max(min(values, TIMED_VALUES), FEWEST_VALUES))


def _time(
    group: Any,
    parameters: Sequence[Tensor],
    method: Method | None,
    most_values: int,
    most_rounds: int = MOST_ROUNDS,
) -> float:
    """Returns the time for all the parameters, judged by a sample of up to `most_values` of their values."""
    largest, all_values = max(parameters, key=Tensor.numel), sum(map(Tensor.numel, parameters))
    world = World(largest.device)

    def send(bucket: Tensor, shapes: tuple[Shape, ...]) -> Any:
        if method:
            return collectives.all_reduce(bucket, group, method=method, shapes=shapes)
        return dist.all_reduce(bucket.div_(world.size), group=group, async_op=True)

    def run(shapes: tuple[Shape, ...], buckets: int) -> float:
        # Overlapping all-reduces of one tensor spoil its values, which does not change their time.
        bucket = largest.real.new_ones(sum(map(math.prod, shapes)))
        world.barrier()
        start = world.mark()
        for pending in [send(bucket, shapes) for _ in range(buckets)]:
            pending.wait()
        return max(world.gather([world.seconds(start, world.mark())])[0]) / buckets

    run((WARM_UP_SHAPE,), 1)  # This connects the ranks and loads the kernels.
    shapes = _sample(parameters, most_values)
    buckets = min(MOST_BUCKETS, math.ceil(all_values / TIMED_VALUES)) if most_values == TIMED_VALUES else 1
    # The first round makes a codec's tables, and on a card it waits for the allocator.
    rounds_s = [run(shapes, buckets) for _ in range(1 + (world.on_cuda or methods.is_quantized(method)))]
    while sum(rounds_s) * buckets < TIME_FOR_S and len(rounds_s) < most_rounds:
        rounds_s.append(run(shapes, buckets))
    quickest_s = min(rounds_s)  # Whatever disturbs a round makes it longer.
    return quickest_s * all_values / sum(map(math.prod, shapes))


def _sample(parameters: Sequence[Tensor], most_values: int) -> tuple[Shape, ...]:
    """Returns the shapes of the model's last parameters, with the rows that do not fit cut off."""
    shapes, room = [], most_values
    for parameter in reversed(parameters):
        rows, *rest = parameter.shape or (1,)
        if parameter.numel() and (rows := min(rows, room // math.prod(rest))):
            shapes.append((rows, *rest))
            room -= rows * math.prod(rest)
    return tuple(shapes) or ((most_values,),)
