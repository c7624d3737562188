"""Stops a job whose ranks no longer hold the same weights, wherever rigd has changed how they sync.

The ranks compare a sample of each parameter after their 1st, 2nd, 4th, 8th... pass, and then after every
1,024th. Only passes that the script wants synced are counted, so every rank comes here at the same moment.
"""

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rigd.runtime.sync import internals, torchutil
from rigd.runtime.unedited import failures
from rigd.runtime.unedited.state import RankState

SAMPLE = 256  # how many values of each parameter are compared
RAREST = 1024
# Ranks may differ by this share of how far training has moved a parameter. Unlike cards round their sums
# differently, which shows in the clipping of gradients and in optimizers that multiply matrices.
SLACK_ON_LIKE_CARDS, SLACK_ON_UNLIKE_CARDS = 1e-4, 0.05
ROUNDING = 1e-6  # They may also differ by this share of the weights themselves.


class Agreement:
    def __init__(self, rank: RankState, stop_compressing: Callable[[], None]) -> None:
        self._stop_compressing = stop_compressing
        self._rank = rank
        self._passes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._first: weakref.WeakKeyDictionary[Any, dict[torch.Tensor, torch.Tensor]] = (
            weakref.WeakKeyDictionary()
        )

    def check(self, model: Any) -> None:
        rank = self._rank
        self._passes[model] = passes = self._passes.get(model, 0) + 1
        if passes.bit_count() > 1 and passes % RAREST:
            return
        parameters = [parameter for parameter in rank.models[model].parameters if parameter.numel()]
        # Under join() some ranks have left, and nothing may be read while a CUDA graph is being recorded.
        if not rank.uses_ddp or rank.size == 1 or internals.is_under_join(model):
            return
        is_optional = not (failures.binding_flags(rank.brief) or rank.drops_syncs)
        if not parameters or torchutil.is_capturing() or (is_optional and not rank.method):
            return
        highest, spreads, like_cards = _compare(parameters, model.process_group)
        slack = SLACK_ON_LIKE_CARDS if like_cards else SLACK_ON_UNLIKE_CARDS
        first = self._first.setdefault(model, {})
        for parameter, sample, spread in zip(parameters, highest, spreads, strict=True):
            moved = sample - first.setdefault(parameter, sample)
            if spread.norm() > slack * moved.norm() + ROUNDING * sample.norm():
                name = next(name for name, each in model.module.named_parameters() if each is parameter)
                if is_optional:
                    rank.say(f"--fast stops compressing, since {name} is no longer the same on all ranks.")
                    self._stop_compressing()
                    return
                flags = " and ".join(failures.changing_flags(rank.brief))
                rank.stop(
                    f"{name} differs by up to {float(spread.max()):.2g} in pass {passes:,}",
                    f"Run it without {flags}. If its ranks are not meant to differ, the script may have a "
                    "pass that DDP does not sync.",
                    what="its ranks no longer train the same model",
                )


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
