"""Judges, at a script's first pass, how it has spread its model over the cards."""

import sys
from typing import Final

import torch
import torch.distributed as dist

from rigd.base import text
from rigd.costmodel.traffic import Library
from rigd.runtime.jobfiles import Parallelism
from rigd.runtime.sync import internals, ownership
from rigd.runtime.unedited.events import Listener
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training

RIGD_TRAIN: Final = "helper"  # The JSON has this word for a script with a Loop.
USES_DDP = ("ddp", RIGD_TRAIN)
WORDS: dict[Parallelism, str] = {
    "ddp": "the script uses DDP",
    RIGD_TRAIN: "the script uses rigd.train",
    "single": "the script runs on one card",
    "fsdp": "the script shards its model with FSDP",
    "model_parallel": "the script splits its model over cards",
    "offload": "the script keeps parameters on the CPU",
    "manual": "the script communicates without DDP",
    "copies": "the script does not use DDP",
}


def classify(rank: Rank, training: Training) -> Parallelism:
    if ownership.is_loop_claimed():
        return RIGD_TRAIN
    parameters = training.parameters()
    devices = {parameter.device for parameter in parameters if parameter.numel()}
    if (
        "cpu" in {device.type for device in devices}
        and torch.cuda.is_initialized()
        and _mostly_on_cpu(parameters)
    ):
        return "offload"
    distributed = any(type(parameter).__name__ == "DTensor" for parameter in parameters)
    if any(map(internals.is_flat, parameters)) or (distributed and _has_sharded_module()):
        return "fsdp"
    in_subgroup = any(model.process_group.size() != rank.size for model in training.models)
    pipelined = "torch.distributed.pipelining" in sys.modules and rank.size > 1 and not training.models
    if distributed or in_subgroup or pipelined or sum(device.type != "cpu" for device in devices) > 1:
        return "model_parallel"
    if training.models:
        return "ddp"
    return "single" if rank.size == 1 else "manual" if dist.is_initialized() else "copies"


class WasteWarning(Listener):
    """Warns, once a script has made two steps, if it does not make use of its cards."""

    def __init__(self, rank: Rank, training: Training, layout: Parallelism) -> None:
        self._rank = rank
        self._training = training
        self._layout = layout

    def begin_step(self) -> None:
        rank, cards = self._rank, self._rank.brief["cards"]
        if self._training.steps != 2:
            return
        if self._layout == "copies":
            rank.say(
                f"Warning: the script does not use DDP, so this is {rank.size} separate copies of it, "
                "and no faster than one. Use --gpus 1, or wrap the model in DDP or rigd.train."
            )
        elif self._layout == "ddp" and rank.size != cards:
            rank.say(
                f"Warning: the command has started {text.counted(rank.size, 'rank')} on "
                f"{text.counted(cards, 'card')}. Make its count and --gpus agree; {{world_size}} in its "
                "arguments becomes the number of cards."
            )


def _mostly_on_cpu(parameters: list[torch.Tensor]) -> bool:
    return 10 * sum(p.numel() for p in parameters if p.device.type == "cpu") > sum(
        p.numel() for p in parameters
    )


def _has_sharded_module() -> bool:
    """Returns True if fully_shard was used, which gives each module that it shards a new subclass."""
    base = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return bool(base and base.__subclasses__())


def find_library(parameters: list[torch.Tensor], layout: Parallelism | None) -> Library | None:
    """Names what makes the script's collectives, if that is known."""
    if layout == "fsdp":
        return "fsdp1" if any(map(internals.is_flat, parameters)) else "fsdp2"
    # Its import shows nothing, since transformers imports DeepSpeed wherever it is installed.
    return "deepspeed" if getattr(sys.modules.get("deepspeed.comm.comm"), "cdb", None) is not None else None
