"""Times a DDP model on the batch in hand, before its first step, and leaves no trace in it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map

from rigd.costmodel.steptime import Timing
from rigd.runtime.ddp import collectives, randomness
from rigd.runtime.unedited.state import RankState

WARM_UP_PASSES = 2  # The first compiles and tunes kernels, and the second records any CUDA graphs.


def measure(rank: RankState, model: Any, args: Any, kwargs: Any) -> Timing:
    """Returns the same timing on all ranks, which call it together."""
    ranks, parameters = rank.world(), rank.parameters()

    def fresh(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        moved = value.detach().to(ranks.device if model.device_ids else value.device, copy=True)
        return moved.requires_grad_().clone() if value.requires_grad else moved

    # The batch may be the output of a CUDA graph, which a replay overwrites.
    batch = tree_map(fresh, (args, kwargs))

    # Lightning points `forward` at its training step, for one call only.
    redirected = {name: value for name, value in vars(model.module).items() if name == "forward"}

    def run_model() -> tuple[Any, Any]:
        own_args, own_kwargs = tree_map(fresh, batch)
        vars(model.module).update(redirected)
        output = model._run_ddp_forward(*own_args, **own_kwargs)
        outputs = [each for each in collectives.tensors_in(output) if each.requires_grad]
        backward_start = ranks.mark()
        with torch.autocast(ranks.device.type, enabled=False):
            torch.autograd.backward(outputs, [torch.full_like(each, 1e-3) for each in outputs])
        torch.clear_autocast_cache()
        for parameter in parameters:  # Under CUDA graphs, no gradient may be kept over a replay.
            parameter.grad = None
        return backward_start, ranks.mark()

    def timed(count: int) -> tuple[float, float]:
        ranks.barrier()
        start = ranks.mark()
        backwards = [run_model() for _ in range(count)]
        spans_s = [ranks.seconds(start, backwards[-1][1]), sum(ranks.seconds(*span) for span in backwards)]
        slowest_s, its_backward_s = max(zip(*ranks.gather(spans_s), strict=True))
        return max(slowest_s / count, 1e-6), its_backward_s / count

    with _undisturbed(rank, model.module), randomness.preserved(ranks.device):
        timed(WARM_UP_PASSES)
        micro_s, backward_s = timed(collectives.passes_to_time(timed(1)[0]))
    return ranks.timing(rank.synced_parameters(), micro_s, backward_s, bool(rank.brief["compress"]))


@contextmanager
def _undisturbed(rank: RankState, model: torch.nn.Module) -> Iterator[None]:
    """Gradients, buffers such as BatchNorm's, and what the modules keep in plain attributes."""
    gradients = {parameter: parameter.grad for parameter in rank.parameters()}
    buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
    states = [
        (
            module,
            dict(vars(module)),
            [(each, copy.copy(each)) for each in vars(module).values() if type(each) in (list, dict)],
        )
        for module in model.modules()
    ]
    for parameter in gradients:
        parameter.grad = None
    rank.own_passes = True
    try:
        yield
    except Exception:
        rank.say("The model failed while rigd was timing it. If it does not fail otherwise, give --accum K.")
        raise
    finally:
        rank.own_passes = False
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
    with torch.no_grad():
        for buffer, before in buffers:
            if buffer.shape == before.shape and not torch.equal(buffer, before):
                buffer.copy_(before)
    for module, attributes, containers in states:
        vars(module).clear()
        vars(module).update(attributes)
        for container, content in containers:
            container.clear()
            container.extend(content) if isinstance(container, list) else container.update(content)
