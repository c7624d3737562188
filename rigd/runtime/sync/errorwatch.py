"""Measures the error that compression adds, by also averaging a sample of the gradients exactly."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rigd.runtime.sync.torchutil import Mark, World

# This bounds the error's power over the gradients'. Four bits add 0.01 at 2 ranks and 0.02 at more, and far
# more where the ranks' gradients cancel.
MOST_ERROR = 0.1
SAMPLE = 2048  # values compared in each bucket
FIRST_SYNCS, THEN_EVERY = 4, 16
AVERAGED = 4
READ_AFTER_SYNCS = 2  # By then the card has the figure ready, so that the host does not wait for it.


@dataclass(frozen=True)
class _Sample:
    exact: Tensor
    compressed: Tensor
    pending: tuple[Any, ...]  # the work that fills them


class ErrorWatch:
    """Every rank gets the same figures at the same sync."""

    def __init__(self, objects_to_int4: Callable[[], bool]) -> None:
        self.any_rank_objects = False  # to int4; the answers travel with the errors
        self._objects_to_int4 = objects_to_int4
        self._syncs = 0
        self._samples: list[_Sample] = []
        self._on_their_way: deque[tuple[int, Tensor, Mark]] = deque()
        self._errors: deque[float] = deque(maxlen=AVERAGED)

    def begin_sync(self, group: Any, device: torch.device) -> float:
        """Returns the recent error. One gross reading is enough to raise it over the limit."""
        self._syncs += 1
        world = World(device)
        if self._samples:
            self._on_their_way.append((self._syncs, self._sum_up(group), world.mark()))
        if self._on_their_way and self._on_their_way[0][0] + READ_AFTER_SYNCS <= self._syncs:
            _, on_host, copied = self._on_their_way.popleft()
            world.wait_for(copied)
            error, signal, objections = on_host.tolist()
            self.any_rank_objects = objections > 0
            if 0 < error < float("inf") and signal < float("inf"):  # Otherwise the step has overflowed.
                self._errors.append(error / max(signal, error / 1000))
        return sum(self._errors) / AVERAGED

    def watch(
        self,
        gradients: Tensor,
        group: Any,
        send: Callable[[], Future[Tensor]],
        shard: Tensor | None = None,
        averages: bool = True,
    ) -> Future[Tensor]:
        """Calls `send`, and samples the gradients before and after it.

        `send` reduces them in place, or else scatters them so that this rank's part ends up in `shard`.
        """
        if self._syncs > FIRST_SYNCS and self._syncs % THEN_EVERY:
            return send()
        result, rows = (gradients, 1) if shard is None else (shard, group.size())
        stride = len(gradients) // SAMPLE | 1  # An odd stride does not stay in one column.
        columns = slice(self._syncs % stride, None, stride)
        picked = result[columns]
        everyones = gradients.view(rows, -1)[:, columns].float().div(group.size() if averages else 1)
        exact = everyones[group.rank() % rows]
        compressed = torch.empty_like(exact)
        summed = dist.all_reduce(everyones, group=group, async_op=True)

        def pick_again(sent: Future[Tensor]) -> Tensor:
            value = sent.value()
            compressed.copy_(picked)
            return value

        done = send().then(pick_again)
        self._samples.append(_Sample(exact, compressed, (summed, done)))
        return done

    def _sum_up(self, group: Any) -> Tensor:
        """Starts to copy the powers of the error and of the signal to the host, with the objections."""
        samples, self._samples = self._samples, []
        for sample in samples:
            for work in sample.pending:
                work.wait()
        exact = torch.cat([sample.exact for sample in samples])
        compressed = torch.cat([sample.compressed for sample in samples])
        powers = torch.stack([compressed - exact, exact]).double().square().sum(1)
        figures = torch.cat([powers, powers.new_full((1,), self._objects_to_int4())])
        dist.all_reduce(figures, group=group)  # Different models of card would round the sums differently.
        return figures.to("cpu", non_blocking=True)
