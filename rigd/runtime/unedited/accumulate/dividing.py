"""Makes a backward call add 1/k of its gradients to the parameters.

An ordinary loss is divided, as it would be by hand. But a call may leave gradients on other tensors, from
which a later call goes on, as in GradCache or a chunked loss. Those have to keep their size, or they would be
divided twice, so such a call is divided where it arrives at each parameter.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from rigd.runtime.unedited.events import Backward


class Divider:
    def __init__(self) -> None:
        self._hooks: list[Any] = []

    def divide(self, backward: Backward, parameters: Collection[Tensor], k: float) -> None:
        roots = [backward.tensors] if isinstance(backward.tensors, Tensor) else list(backward.tensors)
        if is_ordinary(roots, backward.options, parameters):
            with torch.enable_grad():
                backward.tensors = [root / k for root in roots]
            return
        self._hooks = [
            parameter.register_hook(lambda gradient: None if gradient is None else gradient / k)
            for parameter in parameters
            if parameter.requires_grad
        ]

    def finish(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def is_ordinary(roots: list[Any], options: dict[str, Any], parameters: Collection[Tensor]) -> bool:
    """Returns True for a call that starts at losses and leaves gradients on these parameters alone."""
    if any(value is not None and value is not False for value in options.values()):
        return False
    nodes: list[Any] = [getattr(root, "grad_fn", None) for root in roots]
    if None in nodes:
        return False
    seen = {None, *nodes}
    for node in nodes:
        inputs = node.next_functions
        if not inputs and hasattr(node, "variable") and node.variable not in parameters:
            return False
        for before, _ in inputs:
            if before not in seen:
                seen.add(before)
                nodes.append(before)
    return True
