"""Holds the gradients that --accum keeps out of a script's sight, and divides each backward call by k."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor


class Sums:
    def __init__(self) -> None:
        self.earlier: dict[Tensor, Tensor] = {}  # from the steps before this one
        self.lifted: dict[Tensor, Tensor] = {}  # from this step
        self.mixed: set[Tensor] = set()  # parameters whose earlier sum is a part of this step's gradient
        self._own: dict[Tensor, Tensor] = {}  # the tensors that have been put back as .grad

    def lift(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            # A gradient from torch may lie in a CUDA graph's memory or in DDP's bucket, and the next pass
            # overwrites those.
            self.lifted[parameter] = gradient if self._own.get(parameter) is gradient else gradient.clone()
            parameter.grad = None
        self._own.pop(parameter, None)

    def put_back(self, parameter: Tensor, earlier_too: bool) -> None:
        gradients = [self.lifted.pop(parameter, None)]
        if earlier_too and parameter in self.earlier:
            gradients.append(self.earlier.pop(parameter))
            self.mixed.add(parameter)
        for gradient in gradients:
            if gradient is not None and parameter.grad is None:
                parameter.grad = self._own[parameter] = gradient
            elif gradient is not None:
                parameter.grad.add_(gradient)  # type: ignore[union-attr]

    def take_back(self, parameter: Tensor) -> None:
        """Hides the earlier sum again, where this step has not added to it."""
        self.lift(parameter)
        self.end_step(parameter)

    def end_step(self, parameter: Tensor) -> None:
        self.mixed.discard(parameter)
        self._own.pop(parameter, None)
        if (gradient := self.lifted.pop(parameter, None)) is not None:
            earlier = self.earlier.get(parameter)
            self.earlier[parameter] = gradient if earlier is None else earlier.add_(gradient)

    def release(self) -> None:
        """Lets go of the tensors that stay on their parameters, so that zero_grad frees them."""
        self._own.clear()

    def keep_only(self, parameters: Container[Tensor]) -> None:
        for held in (self.earlier, self.lifted):
            for parameter in [each for each in held if each not in parameters]:
                del held[parameter]
                self.mixed.discard(parameter)


def divided(
    tensors: Any, options: dict[str, Any], parameters: Iterable[Tensor], k: int
) -> tuple[Any, list[Any]]:
    """Returns the roots for a backward call that adds 1/k of its gradients, and hooks to remove after it.

    An ordinary loss is divided, as it would be by hand. But a call may leave gradients on other tensors, from
    which a later call goes on, as in GradCache or a chunked loss. Those have to keep their size, or they
    would be divided twice, so such a call is divided where it arrives at each parameter.
    """
    known, roots = set(parameters), [tensors] if isinstance(tensors, Tensor) else list(tensors)
    ordinary = all(isinstance(root, Tensor) and root.grad_fn for root in roots) and all(
        value is None or value is False for value in options.values()
    )
    if ordinary and not _reaches_other_leaves(roots, known):
        with torch.enable_grad():
            return [root / k for root in roots], []
    return tensors, [
        parameter.register_hook(lambda gradient: None if gradient is None else gradient / k)
        for parameter in known
        if parameter.requires_grad
    ]


def _reaches_other_leaves(roots: list[Tensor], parameters: set[Tensor]) -> bool:
    nodes: list[Any] = [root.grad_fn for root in roots]
    seen = {None, *nodes}
    for node in nodes:
        inputs = node.next_functions
        if not inputs and hasattr(node, "variable") and node.variable not in parameters:
            return True
        for before, _ in inputs:
            if before not in seen:
                seen.add(before)
                nodes.append(before)
    return False
