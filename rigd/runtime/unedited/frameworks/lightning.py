"""Sets k in Lightning's Trainer."""

import importlib
from collections.abc import Callable
from typing import Any

from rigd.runtime.unedited.frameworks.accelerate import AccelerateLoop
from rigd.runtime.unedited.frameworks.setting import FrameworkSetting, describe_max_steps
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.progress.trainers import Trainers, read_lightning
from rigd.runtime.unedited.rank import Rank


class LightningAdapter:
    def __init__(
        self, rank: Rank, setting: FrameworkSetting, accelerate: AccelerateLoop, trainers: Trainers
    ) -> None:
        self._rank = rank
        self._setting = setting
        self._accelerate = accelerate
        self._trainers = trainers

    def attach(self, module: Any) -> None:
        patch(module.Trainer, "__init__", self._new_trainer)
        if self._rank.brief["accumulate"]:
            patch(module.Trainer, "fit", self._fit)
            # Its `setup` is called wherever the callback comes from, and before the optimizers are made.
            callbacks = importlib.import_module(module.__name__.replace("trainer.trainer", "callbacks"))
            patch(callbacks.GradientAccumulationScheduler, "setup", self._set_up_scheduler)

    def _new_trainer(self, init: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        init(trainer, *args, **kwargs)
        self._rank.attempt(self._trainers.add, trainer, read_lightning)
        self._rank.attempt(self._set_accum, trainer)

    def _set_accum(self, trainer: Any) -> None:
        self._accelerate.hand_over()
        kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        is_sharded = "DeepSpeedStrategy" in kinds or not kinds & {"DDPStrategy", "SingleDeviceStrategy"}
        # The environment does not tell yet, where Lightning is about to start the other ranks itself.
        ranks = trainer.num_devices * trainer.num_nodes
        own_accum, note = trainer.accumulate_grad_batches, describe_max_steps(trainer.max_steps)
        if accum := self._setting.choose("Lightning", own_accum, ranks, is_sharded, note):
            trainer.accumulate_grad_batches = accum

    def _fit(self, fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(args[0] if args else kwargs.get("model"), "automatic_optimization", True):
            why = "Lightning does not accumulate for a module that steps its optimizers itself"
            self._rank.attempt(self._decline, trainer, why, "Accumulate in the module, or use --accum off.")
        return fit(trainer, *args, **kwargs)

    def _set_up_scheduler(
        self, set_up: Callable[..., None], callback: Any, trainer: Any, *args: Any, **kwargs: Any
    ) -> None:
        why = "the script's GradientAccumulationScheduler sets the accumulation for each epoch"
        self._rank.attempt(self._decline, trainer, why, "Remove that callback, or use --accum off.")
        set_up(callback, trainer, *args, **kwargs)

    def _decline(self, trainer: Any, why: str, way_forward: str) -> None:
        self._setting.decline(why, way_forward)
        if setting := self._setting.current:
            trainer.accumulate_grad_batches = setting.own_accum
