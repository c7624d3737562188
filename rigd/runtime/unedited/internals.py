"""The private names of torch that the hooks rest on. A job's torch is its own, and any may be gone."""

import importlib
import operator
from typing import Any

import torch

_IN_MODULES = {
    "torch": (
        "nn.parallel.DistributedDataParallel._pre_forward",
        "nn.parallel.DistributedDataParallel._post_forward",
        "nn.parallel.DistributedDataParallel._run_ddp_forward",
        "optim.Optimizer._patch_step_function",
        "autograd.Variable._execution_engine.queue_callback",
        "distributed.distributed_c10d._get_default_store",
        "distributed.Reducer.prepare_for_forward",
        "distributed.Reducer.prepare_for_backward",
        "Tensor._version",
    ),
    "torch.utils._pytree": ("tree_map",),
}
# These exist only on a DDP model that has been made.
_IN_MODELS = (
    "require_backward_grad_sync",
    "require_forward_param_sync",
    "reducer",
    "parameters_to_ignore",
    "_comm_hooks",
    "_join_config.enable",
)


def lack() -> str | None:
    """Says what this torch is missing, or returns None. It is asked before anything is patched."""
    for module, names in _IN_MODULES.items():
        if missing := _lack(importlib.import_module(module), module, names):
            return missing
    return None


def lack_in(model: Any) -> str | None:
    return _lack(model, "DistributedDataParallel", _IN_MODELS)


def _lack(owner: Any, owner_name: str, names: tuple[str, ...]) -> str | None:
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            return f"torch {torch.__version__} has no {owner_name}.{name}, which rigd relies on"
    return None
