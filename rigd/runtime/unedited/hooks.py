"""The calls of torch that several parts of rigd follow. Each is intercepted once, for its first listener.

Listeners are called in the order in which they were added. A function that only script.py or the gradient
guard follows is patched there.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rigd.runtime.unedited.patching import hidden, patch

StepListener = Callable[[Optimizer], object]

_before_join: list[Callable[[tuple[Any, ...], dict[str, Any]], object]] = []
_after_join: list[Callable[[], object]] = []
_before_step: list[StepListener] = []
_after_step: list[StepListener] = []


def before_join(listener: Callable[[tuple[Any, ...], dict[str, Any]], object]) -> None:
    """Calls the listener with the positional and the keyword arguments of each init_process_group."""
    _patch_join()
    _before_join.append(listener)


def after_join(listener: Callable[[], object]) -> None:
    _patch_join()
    _after_join.append(listener)


def before_step(listener: StepListener) -> None:
    _add_step_listener(listener, _before_step, register_optimizer_step_pre_hook)


def after_step(listener: StepListener) -> None:
    _add_step_listener(listener, _after_step, register_optimizer_step_post_hook)


def _patch_join() -> None:
    if not (_before_join or _after_join):
        patch(dist, "init_process_group", _join, dist.distributed_c10d)


def _join(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _notify(_before_join, args, kwargs)
    result = init(*args, **kwargs)
    _notify(_after_join)
    return result


def _add_step_listener(
    listener: StepListener, listeners: list[StepListener], register: Callable[..., object]
) -> None:
    """Uses torch's own step hooks and no patch, so that an optimizer that is compiled stays compiled."""
    if not listeners:
        notify = hidden(_notify, listeners)
        register(lambda optimizer, *_: notify(optimizer))
    listeners.append(listener)


def _notify(listeners: list[Any], *args: Any) -> None:
    for listener in listeners:
        listener(*args)
