"""Measures the error that compression adds, by also averaging a sample of the gradients exactly."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rigd.runtime.ddp.collectives import World
from rigd.runtime.ddp.lane import Lane

# This bounds the error's power over the gradients'. Four bits add 0.01 at 2 ranks and 0.06 at 32, and far
# more where the ranks' gradients cancel.
MOST_ERROR = 0.1
SAMPLE = 2048  # So many values of each bucket are compared.
FIRST_SYNCS, THEN_EVERY = 4, 16
AVERAGED = 4
READ_AFTER_SYNCS = 2  # By then the card has the figure ready, so that the host does not wait for it.


class ErrorWatch:
    """It runs in a lane. Every rank gets the same figures at the same sync."""

    def __init__(self) -> None:
        self._syncs = 0
        self._powers: list[Tensor] = []  # Each holds a bucket's error and its signal.
        self._on_their_way: deque[tuple[int, Tensor, Any]] = deque()
        self._errors: deque[float] = deque(maxlen=AVERAGED)

    def sample(self, lane: Lane, gradients: Tensor) -> Tensor | None:
        """Returns the exact mean of the sample, in a sync that is watched."""
        if self._syncs >= FIRST_SYNCS and self._syncs % THEN_EVERY:
            return None
        exact = self._pick(gradients).div(lane.size)
        dist.all_reduce(exact, group=lane.group)
        return exact

    def compare(self, exact: Tensor, gradients: Tensor) -> None:
        self._powers.append(torch.stack([self._pick(gradients) - exact, exact]).double().square().sum(1))

    def end_sync(self, lane: Lane) -> float:
        """Returns the recent error. One gross reading is enough to raise it over the limit."""
        self._syncs += 1
        if self._powers:
            powers, self._powers = torch.stack(self._powers).sum(0), []
            dist.all_reduce(powers, group=lane.group)  # Unlike cards would round the sums differently.
            on_host = powers.to("cpu", non_blocking=True)
            self._on_their_way.append((self._syncs, on_host, World(lane.device).mark()))
        if self._on_their_way and self._on_their_way[0][0] + READ_AFTER_SYNCS <= self._syncs:
            _, on_host, copied = self._on_their_way.popleft()
            World(lane.device).wait_for(copied)
            error, signal = on_host.tolist()
            if 0 < error < float("inf") and signal < float("inf"):  # Otherwise the step has overflowed.
                self._errors.append(error / max(signal, error / 1000))
        return sum(self._errors) / AVERAGED

    def _pick(self, gradients: Tensor) -> Tensor:
        stride = len(gradients) // SAMPLE | 1  # An odd stride does not stay in one column.
        return gradients[self._syncs % stride :: stride].float()
