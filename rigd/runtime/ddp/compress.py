"""Applies --compress to a DDP model, and says how many bytes it then sends."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from rigd.costmodel import methods, steptime
from rigd.runtime import jobfiles
from rigd.runtime.ddp import collectives, hooks, internals, job


def register(brief: jobfiles.Brief, model: Any) -> None:
    """Gives the model the hook of the brief's method, unless there is none or the model has it already."""
    if not brief["compress"]:
        return
    hook, present = getattr(hooks, brief["compress"]), internals.comm_hooks(model)
    if hook in present:
        return
    if present:
        cause = "--compress cannot apply, since the script has a communication hook of its own"
        job.refuse(brief, cause, "Leave out --compress.")
    # A script may pickle its DDP model, hooks and all, and a process group cannot be pickled.
    model.register_comm_hook(None if model.process_group is dist.group.WORLD else model.process_group, hook)


def sent_bytes(parameters: Sequence[torch.Tensor], method: methods.Method | None) -> int:
    """Returns the size in which these parameters' gradients are sent."""
    if not method:
        return collectives.size_bytes(parameters)
    values = sum(parameter.numel() for parameter in parameters)
    return round(values * steptime.GRADIENT_BYTES_PER_PARAM * methods.sent_share(method))
