"""Slows each collective of a real CPU job by the bytes that it would send over the job's slowest link."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from rigd.runtime.sync import internals, plain
from rigd.runtime.unedited.observe import collectives
from rigd.runtime.unedited.observe.collectives import Call, Collective
from rigd.runtime.unedited.patching import patch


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


def attach(bytes_per_s: float) -> None:
    link, arrivals = Link(bytes_per_s), WeakIdKeyDictionary()  # by each collective's work, or its result

    def start(call: Call, collective: Collective) -> Any:
        arrives_at = link.book(collective.sent_bytes)
        if (handle := call()) is None:
            _sleep_until(arrives_at)
        else:
            arrivals[handle] = arrives_at
        return handle

    def wait(call: Call, handle: Any) -> Any:
        result = call()
        _sleep_until(arrivals.get(handle, 0))
        return result

    def get_future(original: Callable[..., Any], work: Any) -> Any:
        """A timer ends the wait. A callback that slept would hold up a caller whose work is done already."""
        arrived: torch.futures.Future[None] = torch.futures.Future()
        threading.Timer(arrivals.get(work, 0) - time.monotonic(), arrived.set_result, [None]).start()
        done = original(work)
        return torch.futures.collect_all([done, arrived]).then(lambda _: done.value())

    collectives.intercept(start, wait)
    patch(dist.Work, "get_future", get_future)
    patch(
        dist.Work,
        "is_completed",
        lambda is_done, work: is_done(work) and time.monotonic() >= arrivals.get(work, 0),
    )
    # gloo's threads free these callbacks after the script has moved on, and abort if Python is ending.
    atexit.register(time.sleep, 0.25)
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
