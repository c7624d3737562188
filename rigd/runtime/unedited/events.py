"""The events of a training loop, as script.py sends them. listeners.py says who gets them, in what order.

A pass is one or more forward calls of a DDP model and the backward call after them. A step is the passes up
to the script's next call of an optimizer. A cycle is the steps until every optimizer has had its turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

Use = Literal["read", "clip", "step"]


@dataclass
class Forward:
    model: Any
    args: Any
    kwargs: Any


@dataclass
class Backward:
    """One call of torch.autograd.backward."""

    tensors: Any  # what the call starts from; `prepare_backward` may replace them
    options: dict[str, Any]
    syncs: bool  # True if DDP is set to all-reduce some model's gradients
    ends_synced_pass: bool  # True if this is the first backward call of such a pass
    loss: Tensor | None = None  # the script's own loss, if the call starts from one
    ended: list[Any] = field(default_factory=list)  # the models whose pass it has ended
    # The gradient guard fills in these two after the call, if a listener holds gradients back.
    reached: set[Tensor] = field(default_factory=set)  # the parameters that got a gradient
    synced: set[Any] = field(default_factory=set)  # the models that DDP has all-reduced


class Listener:
    """The events are in the order in which they occur. Only those marked "collective" may run collectives."""

    def begin_step(self) -> None:
        """The first pass after an optimizer step begins. One rank may come here alone, in an evaluation."""

    def before_forward(self, forward: Forward) -> None:
        """A DDP model is called with gradients enabled."""

    def skips_sync(self, forward: Forward) -> bool:
        """Returns True if the pass must not sync, since its step is merged into a later one."""
        return False

    def defers_sync(self, forward: Forward) -> bool:
        """Returns True if the pass's sync can wait for the last pass of the step."""
        return False

    def after_forward(self, model: Any, syncs: bool) -> None:
        """`syncs` is True if this call has set DDP to all-reduce."""

    def prepare_backward(self, backward: Backward) -> None:
        """The last chance to change the gradients, or the tensors that the call starts from."""

    def before_backward(self, backward: Backward) -> None:
        """Collective if `backward.ends_synced_pass`."""

    def after_backward(self, backward: Backward) -> None:
        """The call has returned or raised."""

    def after_pass(self, backward: Backward) -> None:
        """The call has returned. Collective for a model in `backward.ended` that was outside no_sync."""

    def before_gradient_use(self, parameters: list[Tensor], use: Use) -> None:
        """Sent only while a listener holds gradients back, like the next two."""

    def before_zero_grad(self, parameters: list[Tensor]) -> None:
        pass

    def after_optimizer(self, optimizer: Optimizer, is_skipped: bool) -> None:
        """Collective. The script has called this optimizer."""

    def end_step(self) -> None:
        """The first optimizer after a pass has run, or has been skipped."""

    def end_cycle(self, is_new: bool) -> None:
        """Collective. `is_new` is True if an optimizer has stepped for the first time in this cycle."""

    def turn_off(self) -> None:
        """Stops changing how the script trains. All ranks get this together."""


EVENTS = [name for name in vars(Listener) if not name.startswith("_")]


class Events:
    """Sends each event to the listeners that handle it, in the order of their list."""

    def __init__(self) -> None:
        self._handlers: dict[str, list[Callable[..., Any]]] = {name: [] for name in EVENTS}

    def subscribe(self, listeners: Sequence[Listener]) -> None:
        for name, handlers in self._handlers.items():
            unhandled = getattr(Listener, name)
            handlers += [
                getattr(each, name) for each in listeners if getattr(type(each), name) is not unhandled
            ]

    def send(self, event: Callable[..., Any], *args: Any) -> bool:
        """`event` is a method of Listener. Returns True if any listener has answered True."""
        answers = [handler(*args) for handler in self._handlers[event.__name__]]
        return any(answers)
