"""Sets k in the arguments of transformers' Trainer, and of the trainers that are built on it."""

import os
from collections.abc import Callable
from typing import Any

from rigd.runtime.unedited.frameworks.accelerate import AccelerateLoop
from rigd.runtime.unedited.frameworks.setting import FrameworkSetting, describe_max_steps
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.progress.trainers import Trainers, read_transformers
from rigd.runtime.unedited.rank import Rank

# `accelerate launch --config_file` shards a Trainer through these, and its arguments do not show it.
_SHARDING_VARIABLES = tuple(
    f"ACCELERATE_USE_{name}" for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")
)
_SHARDING_ARGUMENTS = ("fsdp", "deepspeed", "parallelism_config")
# TRL's GRPO and RLOO work these out from the accumulation when their arguments are made.
_DERIVED_ARGUMENTS = ("steps_per_generation", "generation_batch_size")


class TrainerAdapter:
    def __init__(
        self, rank: Rank, setting: FrameworkSetting, accelerate: AccelerateLoop, trainers: Trainers
    ) -> None:
        self._rank = rank
        self._setting = setting
        self._accelerate = accelerate
        self._trainers = trainers

    def attach(self, module: Any) -> None:
        patch(module.Trainer, "__init__", self._new_trainer)

    def _new_trainer(self, init: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._rank.attempt(self._accelerate.hand_over)
        if arguments := kwargs.get("args") or (args[1] if len(args) > 1 else None):
            self._rank.attempt(self._set_accum, arguments)
        init(trainer, *args, **kwargs)
        self._rank.attempt(self._trainers.add, trainer, read_transformers)
        if not arguments:
            self._rank.attempt(lambda: self._set_accum(trainer.args))

    def _set_accum(self, arguments: Any) -> None:
        is_sharded = any(getattr(arguments, name, None) for name in _SHARDING_ARGUMENTS) or any(
            os.environ.get(name, "").lower() in ("1", "true") for name in _SHARDING_VARIABLES
        )
        # Accelerate's num_steps overrides the Trainer's own argument, which must then stay at 1.
        options = getattr(arguments.accelerator_config, "gradient_accumulation_kwargs", None) or {}
        own_accum = options.get("num_steps", arguments.gradient_accumulation_steps)
        note = describe_max_steps(arguments.max_steps)
        self._setting.choose("Trainer", own_accum, arguments.world_size, is_sharded, note)
        derived = [name for name in _DERIVED_ARGUMENTS if getattr(arguments, name, None) is not None]
        if derived and not is_sharded:
            self._setting.decline(
                f"{type(arguments).__name__} has sized {derived[0]} for the script's own accumulation",
                "Pass {accum} to the script as its gradient_accumulation_steps, or use --accum off.",
            )
        setting = self._setting.current
        if setting and setting.accum and "num_steps" in options:
            options["num_steps"] = setting.accum
        elif setting and setting.accum:
            arguments.gradient_accumulation_steps = setting.accum
