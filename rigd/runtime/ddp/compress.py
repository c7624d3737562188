"""Sends gradients in 16 bits."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from rigd.runtime.unedited.state import RankState

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def register(rank: RankState, model: Any) -> None:
    """Gives the model the hook, unless it has it already."""
    if any(hook is rigd_compress for hook, _ in model._comm_hooks):
        return
    if model._comm_hooks:
        rank.stop(
            "the script has a communication hook of its own",
            "Leave out --compress.",
            what="--compress cannot apply",
        )
    # A script may pickle its DDP model, hooks and all, and a process group cannot be pickled.
    group = None if model.process_group is dist.group.WORLD else model.process_group
    model.register_comm_hook((group, DTYPES[rank.brief["compress"] or ""]), rigd_compress)


def rigd_compress(state: tuple[Any, torch.dtype], bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    group, dtype = state
    # It is divided first, so the sum stays in range.
    whole = bucket.buffer().div_(dist.get_world_size(group))
    short = whole if whole.is_sparse or whole.element_size() <= 2 else whole.to(dtype)
    work: Any = dist.all_reduce(short, group=group, async_op=True)
    widened: torch.futures.Future[torch.Tensor] = work.get_future().then(
        lambda done: whole.copy_(done.value()[0])
    )
    return widened
