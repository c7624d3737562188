"""Runs a trial on a script's DDP model, with the batch that the script is about to give it."""

from typing import Any

import torch

from rigd.costmodel.steptime import Timing
from rigd.runtime.sync import internals, synctimes, torchutil, trial
from rigd.runtime.sync.torchutil import Mark
from rigd.runtime.unedited.events import Forward
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training


def time_model(rank: Rank, training: Training, forward: Forward) -> Timing:
    """Returns the timing without compression. It is the same on all ranks, which call it together."""
    model, world, parameters = forward.model, training.world(), training.parameters()

    def fresh(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        moved = value.detach().to(world.device if model.device_ids else value.device, copy=True)
        return moved.requires_grad_().clone() if value.requires_grad else moved

    # The batch may be the output of a CUDA graph, which a replay overwrites.
    batch = internals.tree_map(fresh, (forward.args, forward.kwargs))

    # Lightning points `forward` at its training step, for one call only.
    redirected = {name: value for name, value in vars(model.module).items() if name == "forward"}

    def run_pass() -> Mark:
        own_args, own_kwargs = internals.tree_map(fresh, batch)
        vars(model.module).update(redirected)
        output = internals.forward_without_sync(model, own_args, own_kwargs)
        outputs = [each for each in torchutil.tensors_in(output) if each.requires_grad]
        backward_start = world.mark()
        with torch.autocast(world.device.type, enabled=False):
            torch.autograd.backward(outputs, [torch.full_like(each, 1e-3) for each in outputs])
        torch.clear_autocast_cache()
        for parameter in parameters:  # Under CUDA graphs, no gradient may be kept over a replay.
            parameter.grad = None
        return backward_start

    try:
        with rank.own_passes(calls_script=run_pass.__code__):
            passes = trial.time_passes(world, model.module, parameters, warm_up=run_pass, run_pass=run_pass)
    except Exception:
        rank.say("The model failed while rigd was timing it. If it does not fail otherwise, give --accum K.")
        raise
    return trial.time_sync(world, passes, synctimes.describe(training.synced_parameters()))
