"""The private names of FSDP2 that rigd uses. A "group" is its FSDPParamGroup, and a "slot" its FSDPParam."""

import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rigd.runtime.collectives.tiles import Shape

_PACKAGE = "torch.distributed.fsdp._fully_shard"
# Each module's state calls this method before its forward pass, and each group calls these functions.
ROOT_PRE_FORWARD = "_root_pre_forward"
ALL_GATHER, COPY_OUT, REDUCE = "foreach_all_gather", "foreach_all_gather_copy_out", "foreach_reduce"
_CLASSES = (
    "AllGatherResult",
    "DefaultAllGather",
    "DefaultReduceScatter",
    "FSDPParam.alloc_all_gather_outputs",
    "FSDPParam.free_unsharded_param",
)


def state_class() -> Any:
    return importlib.import_module(f"{_PACKAGE}._fsdp_state").FSDPState


def group_module() -> Any:
    return importlib.import_module(f"{_PACKAGE}._fsdp_param_group")


def find_missing() -> str | None:
    """Says why this torch's FSDP2 cannot be changed, or returns None."""
    if torch.__version__ < "2.9":
        return f"that takes torch 2.9 or newer, and this is {torch.__version__}"
    try:
        getattr(state_class(), ROOT_PRE_FORWARD)
        for name in (ALL_GATHER, COPY_OUT, REDUCE, *_CLASSES):
            operator.attrgetter(name)(group_module())
    except (ImportError, AttributeError) as error:
        return f"torch {torch.__version__} lacks a part of FSDP2 that rigd relies on ({error})"
    return None


def context_of(state: Any) -> Any:
    """Returns what all the states under one root module share, once its first forward pass has begun."""
    return state._state_ctx


def is_in_forward(context: Any) -> bool:
    return context.iter_forward_root is not None


def groups_of(context: Any) -> list[Any]:
    groups: list[Any] = []
    for state in context.all_states:
        own = getattr(state, "_fsdp_param_groups", None)  # since torch 2.12
        groups += filter(None, [state._fsdp_param_group] if own is None else own)
    return groups


def find_obstacle(group: Any, ranks: int) -> str | None:
    """Says why a group's collectives have to be left as they are, or returns None."""
    mesh, after_forward = group.mesh_info.mesh, group.post_forward_mesh_info
    slots = group.fsdp_params
    if mesh.ndim > 1 or mesh.size() != ranks or any(slot.is_dtensor for slot in slots):
        return "the model is not sharded over one dimension of all ranks, as under HSDP or tensor parallelism"
    if not hasattr(group.mesh_info, "shard_process_group"):
        return "the model is replicated, and not sharded"
    if any(slot.offload_to_cpu for slot in slots):
        return "the script offloads its parameters to the CPU"
    if after_forward is not None and after_forward != group.mesh_info:
        return "the script reshards to a smaller group after the forward pass"
    if any(hasattr(slot._sharded_local_tensor, "fsdp_pre_all_gather") for slot in slots):
        return "its parameters have an all-gather of their own, as torchao's do"
    if group._all_reduce_hook or not all(
        map(is_default, (group._all_gather_comm, group._reduce_scatter_comm))
    ):
        return "the script has set its own collectives or hooks in FSDP"
    return None


def process_group(group: Any) -> Any:
    return group.mesh_info.shard_process_group


def is_default(value: Any) -> bool:
    """Returns True for FSDP's own all-gather or reduce-scatter."""
    return type(value).__name__ in ("DefaultAllGather", "DefaultReduceScatter")


class _Collective:
    def __init__(self, default: Any, send: Callable[..., None]) -> None:
        self.allocate, self._default, self._send = default.allocate, default, send

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> None:
        def plainly(out: Tensor, tensor: Tensor) -> None:
            self._default(output_tensor=out, input_tensor=tensor, **{**options, "async_op": False})

        self._send(output_tensor, input_tensor, plainly, options.get("op"))


def with_collective(args: tuple[Any, ...], send: Callable[..., None]) -> tuple[Any, ...]:
    """Replaces FSDP's own collective among the arguments of ALL_GATHER or REDUCE.

    `send` gets the output, the input, a function that runs FSDP's own collective, and the reduction's op.
    """
    return tuple(_Collective(each, send) if is_default(each) else each for each in args)


def nothing_gathered() -> Any:
    """Returns a result for ALL_GATHER that FSDP has nothing to wait for in."""
    result = group_module().AllGatherResult
    return result(**dict.fromkeys(result._fields))


def hold_gathered(slots: Sequence[Any]) -> None:
    """Allocates the gathered parameters now, and stops FSDP from freeing them."""
    for slot in slots:
        slot.alloc_all_gather_outputs()
        slot.free_unsharded_param = lambda: None


def release_gathered(group: Any, slots: Sequence[Any]) -> None:
    """Frees them, or leaves that to FSDP if it is using them or is about to."""
    for slot in slots:
        del slot.free_unsharded_param
        if group.is_sharded and group._all_gather_result is None:
            slot.free_unsharded_param()


def count_gathered_writes(slot: Any) -> int:
    """Counts the script's writes to a gathered parameter, which FSDP would drop as it frees that."""
    return sum(each._version for each in slot.all_gather_outputs if not each.is_inference())


def wait_for_reductions(group: Any) -> None:
    handle = group.device_handle
    handle.current_stream().wait_stream(group.comm_ctx.reduce_scatter_stream)


def reshard(group: Any) -> None:
    group._to_sharded()


def shard_of(slot: Any) -> Tensor:
    """Returns this rank's values, flat and padded."""
    shard: Tensor = slot._sharded_param_data
    return shard


def shard_shape(slot: Any) -> Shape:
    return tuple(slot.padded_sharded_param_size)


def gathered_type(slot: Any) -> torch.dtype:
    dtype: torch.dtype = slot.param_dtype or shard_of(slot).dtype
    return dtype


def module_of(slot: Any) -> Any:
    return slot._module_info.module


def has_gradient_hooks(slot: Any) -> bool:
    """Returns True if the script acts on each reduced gradient, as an optimizer in the backward pass does."""
    return bool(getattr(slot.sharded_param, "_post_accumulate_grad_hooks", None))
