"""Intercepts the collectives of a script that does not use DDP, beneath torch.distributed's functions.

The functions themselves stay as they are, since torch.compile and batch_isend_irecv know them by identity.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rigd.runtime.sync import internals, torchutil
from rigd.runtime.sync.traffic import Kind, TrafficMeter
from rigd.runtime.unedited.patching import hidden, patch


class Collective(NamedTuple):
    kind: Kind
    sent_bytes: int
    value_bytes: int


Call = Callable[[], Any]
Copies = Callable[[int], float]  # how many times a rank's own tensors cross its link, on a ring of n ranks

_ALL_REDUCE: tuple[Kind, Copies] = "reduced", lambda n: 2 * (n - 1) / n
_ALL_GATHER: tuple[Kind, Copies] = "gathered", lambda n: n - 1
_REDUCE_SCATTER: tuple[Kind, Copies] = "reduced", lambda n: (n - 1) / n
_ALL_TO_ALL: tuple[Kind, Copies] = "other", lambda n: (n - 1) / n
_ONCE: tuple[Kind, Copies] = "other", lambda n: min(n - 1, 1)

# Each method of a process group, with the place of a rank's own tensors among its arguments. The names
# differ between versions of torch.
_METHODS: dict[str, tuple[int, Kind, Copies]] = {
    name: entry
    for names, entry in {
        "allreduce allreduce_coalesced": (0, *_ALL_REDUCE),
        "allgather allgather_coalesced _allgather_base all_gather_single": (1, *_ALL_GATHER),
        "allgather_into_tensor_coalesced all_gather_single_coalesced": (1, *_ALL_GATHER),
        "reduce_scatter _reduce_scatter_base reduce_scatter_single": (1, *_REDUCE_SCATTER),
        "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced": (1, *_REDUCE_SCATTER),
        "alltoall alltoall_base all_to_all_single": (1, *_ALL_TO_ALL),
        "reduce": (0, _ALL_REDUCE[0], _ONCE[1]),
        "broadcast send scatter": (0, *_ONCE),
        "gather": (1, *_ONCE),
    }.items()
    for name in names.split()
}
# DTensor and compiled code call these operators, whose C++ does not come through the methods above.
_OPERATORS = {
    "all_reduce": _ALL_REDUCE,
    "all_reduce_": _ALL_REDUCE,
    "all_gather_into_tensor": _ALL_GATHER,
    "reduce_scatter_tensor": _REDUCE_SCATTER,
    "all_to_all_single": _ALL_TO_ALL,
    "broadcast": _ONCE,
}


def intercept(
    around_start: Callable[[Call, Collective], Any], around_wait: Callable[[Call, Any], Any]
) -> None:
    """Both functions have to make the call. `around_wait` also gets what the collective's start returned."""

    def start(call: Call, own: Any, ranks: int, kind: Kind, copies: Copies) -> Any:
        tensors = torchutil.tensors_in(own, 2)
        if not tensors or torch.compiler.is_compiling():
            return call()
        sent_bytes = round(torchutil.size_bytes(tensors) * copies(ranks))
        return around_start(call, Collective(kind, sent_bytes, tensors[0].element_size()))

    def method(entry: tuple[int, Kind, Copies], original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, group, *args, **kwargs)
        return start(call, args[entry[0]], group.size(), *entry[1:]) if len(args) > entry[0] else call()

    def operator(entry: tuple[Kind, Copies], original: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, *args, **kwargs)
        return call() if kwargs else start(call, args[0], internals.group_size(args[-1]), *entry)

    def wait(original: Any, *args: Any, **kwargs: Any) -> Any:
        return around_wait(functools.partial(original, *args, **kwargs), args[0] if args else None)

    for name, entry in _METHODS.items():
        if hasattr(dist.ProcessGroup, name):
            patch(dist.ProcessGroup, name, functools.partial(method, entry))
    patch(dist.Work, "wait", wait)
    for name, kind in _OPERATORS.items():
        internals.wrap_operator(name, functools.partial(hidden, functools.partial(operator, kind)))
    internals.wrap_operator("wait_tensor", functools.partial(hidden, wait))


def count_into(meter: TrafficMeter) -> None:
    def timed(call: Call, _: object) -> Any:
        if meter.is_inside:
            return call()
        with meter.timing():
            return call()

    def counted(call: Call, collective: Collective) -> Any:
        if not meter.is_inside:
            meter.count(*collective)
        return timed(call, None)

    intercept(counted, timed)
