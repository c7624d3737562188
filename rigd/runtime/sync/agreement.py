"""Checks that the ranks still hold the same weights, wherever rigd has changed how they sync.

The ranks compare a sample of each parameter after their 1st, 2nd, 4th, 8th... pass, and then after every
1,024th.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

SAMPLE = 256  # how many values of each parameter are compared
RAREST = 1024
# Ranks may differ by this share of how far training has moved a parameter. Unlike cards round their sums
# differently, which shows in the clipping of gradients and in optimizers that multiply matrices.
SLACK_ON_LIKE_CARDS, SLACK_ON_UNLIKE_CARDS = 1e-4, 0.05
ROUNDING = 1e-6  # They may also differ by this share of the weights themselves.


class Agreement:
    """Follows one model."""

    def __init__(self, parameters: Sequence[torch.Tensor], group: Any) -> None:
        self.passes = 0
        self._parameters = [parameter for parameter in parameters if parameter.numel()]
        self._group = group
        self._first_samples: Sequence[torch.Tensor] = ()

    def count_pass(self) -> bool:
        """Returns True if the ranks are due to compare."""
        self.passes += 1
        return bool(self._parameters) and (self.passes.bit_count() == 1 or not self.passes % RAREST)

    def find_difference(self) -> tuple[torch.Tensor, float] | None:
        """Returns a parameter that differs, with the largest difference. All ranks call it together."""
        samples, spreads, like_cards = _compare(self._parameters, self._group)
        slack = SLACK_ON_LIKE_CARDS if like_cards else SLACK_ON_UNLIKE_CARDS
        self._first_samples = self._first_samples or samples
        for parameter, first, sample, spread in zip(
            self._parameters, self._first_samples, samples, spreads, strict=True
        ):
            if spread.norm() > slack * (sample - first).norm() + ROUNDING * sample.norm():
                return parameter, float(spread.max())
        return None


def _compare(parameters: list[torch.Tensor], group: Any) -> tuple[Any, Any, bool]:
    """Returns each sample's highest values over the ranks, their spread, and whether the cards are alike."""
    device = parameters[0].device
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    samples = [_sample(parameter) for parameter in parameters]
    own = torch.cat([*samples, torch.tensor([float(zlib.crc32(kind.encode()) % 2**24)], device=device)])
    own = own.nan_to_num(0, 0, 0)
    extremes = torch.stack([own, -own])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    highest, negated_lowest = extremes.cpu()
    spread, sizes = highest + negated_lowest, [len(sample) for sample in samples]
    return highest[:-1].split(sizes), spread[:-1].split(sizes), not spread[-1]


def _sample(parameter: torch.Tensor) -> torch.Tensor:
    values = parameter.detach().flatten()
    stride = -(-len(values) // SAMPLE) | 1  # An odd stride does not stay in one column.
    return values[::stride].real.float()
