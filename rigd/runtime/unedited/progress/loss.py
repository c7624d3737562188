"""Reads a script's loss from what it calls `backward` on, without waiting for the card.

The script may have multiplied the loss by a loss scale, and divided it by its accumulation steps. Both show
as the last operations in the loss's autograd graph, whichever library has applied them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

LEAST_STATIC_SCALE = 128  # A smaller Python number is taken for a weight that belongs to the loss.
MOST_OPERATIONS = 4
_POWERS = {"MulBackward0": 1, "MulBackward1": 1, "DivBackward0": -1, "DivBackward1": -1}

Fetched = Tensor | float  # A tensor is in host memory, and is valid once the card has done its earlier work.


class Factor(NamedTuple):
    value: Fetched
    power: int  # 1 for a multiplication, and -1 for a division
    is_float32: bool  # True for a GradScaler's scale. Autograd stores a Python number in 64 bits.


class BackwardLoss(NamedTuple):
    value: Fetched
    factors: list[Factor]


def fetch(tensor: Tensor) -> Fetched:
    """Copies a scalar to the host. From a card, the copy is only queued."""
    return tensor.detach().to("cpu", non_blocking=True) if tensor.is_cuda else tensor.item()


def local_part(tensor: Any) -> Tensor | None:
    """Returns this rank's own values as a plain tensor, or None if they cannot be read."""
    plain = tensor.to_local() if type(tensor).__name__ == "DTensor" else tensor
    is_readable = (plain.is_cuda or plain.is_cpu) and plain.is_floating_point() and plain.numel()
    return plain if is_readable and plain.layout is torch.strided else None


def read(loss: Tensor) -> BackwardLoss | None:
    if (value := local_part(loss)) is None:
        return None
    factors: list[Factor] = []
    node: Any = loss.grad_fn
    for _ in range(MOST_OPERATIONS):
        if not (power := _POWERS.get(type(node).__name__)) or (operand := _constant_operand(node)) is None:
            break
        constant, node = operand
        if not isinstance(constant, Tensor):
            factors.append(Factor(constant, power, False))
        elif type(constant) is Tensor and constant.numel() == 1:
            factors.append(Factor(fetch(constant), power, constant.dtype is torch.float32))
    return BackwardLoss(fetch(value), factors)


def _constant_operand(node: Any) -> tuple[Any, Any] | None:
    """Returns the operand that needs no gradient, and the node of the one that does."""
    first, second, *_ = (*(each for each, _ in node.next_functions), None)
    name = "self" if first is None else "other"
    if (first and second) or (first is None and "Div" in type(node).__name__):
        return None
    # Under activation checkpointing, reading a saved tensor would run the forward pass again.
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None):
        return None
    return getattr(node, f"_saved_{name}"), first or second


def of_step(calls: Sequence[BackwardLoss], usual_calls: int, are_shares: bool) -> float:
    """Returns the loss of one optimizer step.

    Losses that the script has divided are shares of the step's loss, and are added up. Others are averaged.
    `are_shares` is True where a framework divides out of sight, and `usual_calls` are those of a full step.
    """
    total, weight = 0.0, 1.0
    for call in calls:
        value, weight = float(call.value), 1.0
        for factor in call.factors:
            if not 0 < (amount := float(factor.value)) < math.inf:
                continue
            if _is_loss_scale(factor, amount):
                value /= amount
            else:
                weight *= amount**factor.power
        total += value
        are_shares |= weight < 1
    is_short_step = len(calls) < usual_calls and math.isclose(weight * usual_calls, 1)
    if is_short_step:  # The last step of an epoch is divided as if it were a full one.
        return total * usual_calls / len(calls)
    return total if are_shares else total / len(calls)


def _is_loss_scale(factor: Factor, amount: float) -> bool:
    is_dynamic = factor.is_float32 and (amount > 1 or math.frexp(amount)[0] == 0.5)
    return factor.power == 1 and (is_dynamic or amount >= LEAST_STATIC_SCALE)


def fetch_largest_weight(parameters: Sequence[Tensor], device: torch.device) -> Fetched:
    """Fetches the largest magnitude among the parameters on this device, which is NaN if any of them is."""
    parts = (local_part(parameter.detach()) for parameter in parameters)
    own = [part for part in parts if part is not None and part.device == device and part.element_size() > 1]
    norms = [torch.linalg.vector_norm(part, math.inf).float() for part in own]
    return fetch(torch.stack(norms).max()) if norms else 0
