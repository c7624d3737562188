"""The private and undocumented names of torch that rigd uses in a rank.

A job's torch is its own, and any of them may be gone, so none is looked up before it is needed. Only the
compiler's names are elsewhere, in unedited/patching.py, which has to be the one file that the compiler skips.
"""

import importlib
import json
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# DDP calls these methods before and after its module's forward pass.
PRE_FORWARD, POST_FORWARD = "_pre_forward", "_post_forward"
# Every optimizer calls this method as it is made or unpickled.
OPTIMIZER_SETUP = "_patch_step_function"

_IN_MODULES = {
    "torch": (
        f"nn.parallel.DistributedDataParallel.{PRE_FORWARD}",
        f"nn.parallel.DistributedDataParallel.{POST_FORWARD}",
        "nn.parallel.DistributedDataParallel._run_ddp_forward",
        f"optim.Optimizer.{OPTIMIZER_SETUP}",
        "autograd.Variable._execution_engine.queue_callback",
        "distributed.distributed_c10d._get_default_store",
        "distributed.Reducer.prepare_for_forward",
        "distributed.Reducer.prepare_for_backward",
        "Tensor._version",
        "_C._current_graph_task_id",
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
    "_get_ddp_logging_data",
    "_join_config.enable",
    "_join_config.is_first_joinable",
)


def find_missing() -> str | None:
    """Says what this torch is missing, or returns None. It is asked before anything is patched."""
    for module, names in _IN_MODULES.items():
        if missing := _find_missing(importlib.import_module(module), module, names):
            return missing
    return None


def find_missing_in(model: Any) -> str | None:
    return _find_missing(model, "DistributedDataParallel", _IN_MODELS)


def _find_missing(owner: Any, owner_name: str, names: tuple[str, ...]) -> str | None:
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            return f"torch {torch.__version__} has no {owner_name}.{name}, which rigd relies on"
    return None


def has_own_hook(model: Any) -> bool:
    """Returns True if the script has given the model a communication hook, in Python or in C++."""
    builtin = "BuiltinCommHookType" in str(model._get_ddp_logging_data().get("comm_hook"))
    return bool(model._comm_hooks) or builtin


def has_buckets(model: Any) -> bool:
    return not (
        getattr(model, "_use_python_reducer", False) or getattr(model, "_delay_all_reduce_all_params", False)
    )


def register_unlisted_hook(model: Any, state: Any, hook: Callable[..., Any]) -> None:
    """Registers a hook that a copy or a pickle of the model does not hold."""
    model.register_comm_hook(state, hook)
    model._comm_hooks.pop()


def list_hook(model: Any, state: Any, hook: Callable[..., Any]) -> None:
    model._comm_hooks.append((hook, state))


def ignored_names(model: Any) -> Any:
    """Returns the names of the parameters that DDP was told not to sync."""
    return model.parameters_to_ignore


def is_under_join(model: Any) -> bool:
    return bool(model._join_config.enable)


def averages_over_active_ranks(model: Any) -> bool:
    """Returns True if DDP divides by the ranks that have not yet joined, and not by all ranks."""
    joins = is_under_join(model) and model._join_config.is_first_joinable
    return bool(joins and not model._divide_by_initial_world_size)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def delays_all_reduce(model: Any) -> bool:
    return bool(getattr(model, "_delay_all_reduce_params", None))


def syncs_gradients(model: Any) -> bool:
    """Returns False inside no_sync."""
    return bool(model.require_backward_grad_sync)


def set_gradient_sync(model: Any, on: bool) -> None:
    model.require_backward_grad_sync = on


def set_buffer_sync(model: Any, on: bool) -> None:
    """Says whether DDP's next forward pass begins by broadcasting the buffers."""
    model.require_forward_param_sync = on


def forward_without_sync(model: Any, args: Any, kwargs: Any) -> Any:
    """Runs a DDP model's module as DDP does, but does not prepare a sync."""
    return model._run_ddp_forward(*args, **kwargs)


def prepare_sync(model: Any, outputs: list[Tensor]) -> None:
    """Has DDP sync in the next backward call, as if a forward pass had returned these outputs."""
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward(outputs)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Queues a callback from within a backward pass. They run in the order in which they were queued."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Reads .grad past the property that rigd may have put on parameters."""
    descriptor: Any = Tensor.grad
    gradient: Tensor | None = descriptor.__get__(parameter)
    return gradient


def version(tensor: Tensor) -> int:
    """Returns a number that grows whenever the tensor is changed in place."""
    return tensor._version


def is_flat(parameter: Tensor) -> bool:
    """Returns True for a parameter that the first FSDP has flattened."""
    return bool(getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False))


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    from torch.utils import _pytree

    return _pytree.tree_map(function, tree)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def count_collectives() -> dict[str, int]:
    """Returns how many this rank has started in each of its process groups, as far as torch says."""
    counts: dict[str, int] = {}
    with suppress(AttributeError):
        for group in list(dist.distributed_c10d._world.pg_map):
            with suppress(RuntimeError):
                counts[group.group_name] = int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return counts


def find_unfinished_collectives() -> dict[str, tuple[int, str]]:
    """Returns the number and name of each group's oldest unfinished collective, from the flight recorder.

    This queries CUDA events, which would break a CUDA graph that another thread is capturing.
    """
    found: dict[str, tuple[int, str]] = {}
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):  # The second has gloo's.
        with suppress(AttributeError, RuntimeError, ValueError, LookupError, TypeError):
            for entry in json.loads(getattr(torch._C._distributed_c10d, name)(True, True))["entries"]:
                if not entry["retired"] and entry["state"] != "completed":
                    number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
                    kind = entry["profiling_name"].rpartition(":")[2]
                    found.setdefault(entry["process_group"][0], (int(number), kind))
    return found


def is_in_inner_step() -> bool:
    """Returns True in the step of an optimizer that another one runs within its own step."""
    steps = 0
    frame: FrameType | None = sys._getframe()
    while frame:  # This runs in each step, and traceback.walk_stack would work out every line number.
        steps += (
            frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        )
        frame = frame.f_back
    return steps > 1


def group_size(group: Any) -> int:
    """Takes a process group, or its name as the functional collectives do."""
    c10d: Any = dist.distributed_c10d
    return int((c10d._resolve_process_group(group) if isinstance(group, str) else group).size())


def wrap_operator(name: str, wrap: Callable[[Any], Any]) -> None:
    """Wraps a functional collective's implementation. The operator keeps its identity, for the compiler."""
    if packet := getattr(torch.ops._c10d_functional, name, None):
        for each in (packet, packet.default):
            each._op = wrap(each._op)


def when_cuda_starts(callback: Callable[[], None]) -> None:
    torch.cuda._lazy_call(callback)
