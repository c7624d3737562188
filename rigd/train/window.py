"""One optimizer step's worth of micro-batches, with one gradient sync at the end."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from rigd.runtime.sync.noise import NoiseMeter
from rigd.runtime.sync.torchutil import World
from rigd.train.batches import Feed
from rigd.train.objective import NOTHING, Objective, Pass, count_samples


@dataclass(frozen=True)
class Window:
    """A step's totals over all ranks, which are the same on each."""

    micro_batches: int
    items: float
    samples: int | None
    loss: float
    more: bool  # The epoch has batches left.
    stop: bool  # Some rank has been asked to stop.
    step_s: float
    micro_s: float | None
    unevenness: float  # the mean square of the ranks' weights in the average; 1 if they had equal items


def accumulate(
    objective: Objective,
    feed: Feed,
    world: World,
    share: int,
    expected_items: float,
    stop_asked: Callable[[], bool],
    meter: NoiseMeter | None,
) -> Window:
    """Leaves on the parameters the gradient of the mean loss over all the window's items.

    The true count of items is known only afterwards. So each loss is weighted against the expected
    count, which keeps fp16 gradients in range, and the sum is corrected at the end.
    """
    objective.model.zero_grad()
    passes: list[Pass] = []
    samples = []
    start = last_start = None
    last = False
    while not last:
        batch = feed.take() if share and feed.has_next else NOTHING
        last = len(passes) + 1 >= share or not feed.has_next
        last_start = world.mark()
        start = start or last_start
        if last and meter:
            meter.before_sync(objective.parameters)
        # DDP divides by the number of ranks.
        passes.append(objective.run(batch, sync=last, items_per_step=expected_items / world.size))
        if batch is not NOTHING:
            samples.append(count_samples(batch))
    end = world.mark()
    if meter:
        meter.after_sync()

    losses = torch.stack([done.loss.float() for done in passes]).tolist()
    own_items = [float(done.items) for done in passes]
    counts, items, sample_counts, loss_sums, more, stops, steps_s, micros_s = world.gather(
        [
            len(samples),
            sum(own_items),
            -1 if None in samples else sum(filter(None, samples)),
            sum(loss * count for loss, count in zip(losses, own_items, strict=True) if count),
            feed.has_next,
            stop_asked(),
            world.seconds(start, end),
            world.seconds(start, last_start) / (len(passes) - 1) if len(passes) > 1 else 0,
        ]
    )
    if sum(items):
        objective.scale_gradients(expected_items / sum(items))
    return Window(
        micro_batches=round(sum(counts)),
        items=sum(items),
        samples=None if -1 in sample_counts else round(sum(sample_counts)),
        loss=sum(loss_sums) / sum(items) if sum(items) else float("nan"),
        more=any(more),
        stop=any(stops),
        step_s=min(steps_s),  # The others may also have waited for a rank that wrote a checkpoint.
        micro_s=max(micros_s) or None,
        unevenness=world.size * sum(each**2 for each in items) / sum(items) ** 2 if sum(items) else 1,
    )
