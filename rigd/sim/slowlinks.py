"""Slows each collective of a real CPU job by the bytes that it would send over the job's slowest link."""

import atexit
import functools
import inspect
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from rigd.runtime.sync import internals, plain
from rigd.runtime.sync.torchutil import size_bytes, tensors_in
from rigd.runtime.unedited.patching import patch

# Each entry has the share of a collective's largest argument that crosses the busiest link, for n ranks.
_SHARES: dict[tuple[str, ...], Callable[[int], float]] = {
    ("all_reduce",): lambda n: 2 * (n - 1) / n,
    ("all_gather", "all_gather_into_tensor", "all_gather_single", "gather"): lambda n: (n - 1) / n,
    ("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single", "scatter"): lambda n: (n - 1) / n,
    ("all_to_all", "all_to_all_single"): lambda n: (n - 1) / n,
    ("broadcast", "reduce", "send", "isend"): lambda n: min(n - 1, 1),
}


class Link:
    """It carries one message after another."""

    def __init__(self, bytes_per_s: float) -> None:
        self._bytes_per_s = bytes_per_s
        self._free_at = 0.0
        self._lock = threading.Lock()

    def book(self, sent_bytes: float) -> float:
        """Returns the moment at which so many more bytes will have arrived."""
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic()) + sent_bytes / self._bytes_per_s
            return self._free_at

    def carry(self, sent_bytes: float) -> None:
        _sleep_until(self.book(sent_bytes))


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


class _DelayedWork:
    def __init__(self, work: Any, arrives_at: float) -> None:
        self._work, self._arrives_at = work, arrives_at

    def undelayed(self) -> Any:
        return self._work

    def get_future(self) -> Any:
        """A timer ends the wait. A callback that slept would hold up a caller whose work is done already."""
        arrived: torch.futures.Future[None] = torch.futures.Future()
        threading.Timer(self._arrives_at - time.monotonic(), arrived.set_result, [None]).start()
        done = self._work.get_future()
        return torch.futures.collect_all([done, arrived]).then(lambda _: done.value())

    def is_completed(self) -> bool:
        return bool(self._work.is_completed()) and time.monotonic() >= self._arrives_at

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        self._work.wait(*args, **kwargs)
        _sleep_until(self._arrives_at)
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def attach(bytes_per_s: float) -> None:
    link, calling = Link(bytes_per_s), threading.local()

    def slowed(original: Callable[..., Any], share: Callable[[int], float]) -> Callable[..., Any]:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if getattr(calling, "is_inside", False):  # One of these functions may call another.
                return original(*args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            largest = max(size_bytes(tensors_in(each, 1)) for each in given.values())
            arrives_at = link.book(largest * share(max(1, dist.get_world_size(given.get("group")))))
            calling.is_inside = True
            try:
                work = original(*args, **kwargs)
            finally:
                calling.is_inside = False
            return _sleep_until(arrives_at) if work is None else _DelayedWork(work, arrives_at)

        return call

    for names, share in _SHARES.items():
        for name in (name for name in names if hasattr(dist, name)):
            replacement = slowed(getattr(dist, name), share)
            setattr(dist, name, replacement)
            if name == "isend":  # batch_isend_irecv knows this one by its identity.
                dist.distributed_c10d.isend = replacement
    # gloo's threads free these callbacks after the script has moved on, and abort if Python is ending.
    atexit.register(time.sleep, 0.25)
    # DDP hands this work to C++, which takes only torch's own.
    patch(
        Join, "notify_join_context", lambda notify, joinable: (work := notify(joinable)) and work.undelayed()
    )
    if hasattr(DistributedDataParallel, "_pre_forward"):
        _route_ddp_through_python()


def _route_ddp_through_python() -> None:
    """DDP's own all-reduce is in C++. So each model gets a hook, whose place any later one can take.

    A model that starts under join() keeps DDP's own, undelayed: a rank without any batch would get no hook.
    """
    hooks: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # A state and a hook each.
    register_in_reducer = dist._register_comm_hook  # type: ignore[attr-defined]

    def hook_first(pre_forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and model not in hooks and not internals.is_under_join(model):
            hooks[model] = []
            with suppress(RuntimeError, AttributeError):  # It has a hook already, or no buckets.
                current: list[Any] = [weakref.proxy(model), _mean_hook]
                register_in_reducer(model.reducer, None, lambda _, bucket: current[1](current[0], bucket))
                hooks[model] = current
        return pre_forward(model, *args, **kwargs)

    def register(original: Callable[..., None], reducer: Any, state: Any, hook: Any) -> None:
        current = next((each for model, each in hooks.items() if model.reducer is reducer), None)
        if current and current[1] is _mean_hook:
            current[:] = state, hook
        else:
            original(reducer, state, hook)

    patch(DistributedDataParallel, "_pre_forward", hook_first)
    patch(dist, "_register_comm_hook", register)


def _mean_hook(model: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    return plain.average(model, bucket.buffer())
