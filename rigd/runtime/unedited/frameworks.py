"""Gives k to Accelerate, Trainer and Lightning through their own settings, and counts the result."""

import json
import multiprocessing
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from rigd.base import text
from rigd.costmodel import noise
from rigd.costmodel.batchplan import Choice
from rigd.runtime.sync import torchutil
from rigd.runtime.unedited import hooks, sizing
from rigd.runtime.unedited.accelerate_loop import AccelerateLoop
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.state import COUNTED_STEPS, RankState

# Lightning's ddp_spawn hands its ranks a Trainer that was made in their parent.
_SETTING_VARIABLE = "RIGD_FRAMEWORK_SETTING"
_ACCELERATE_NOTE = (
    "Its scheduler moves only at optimizer steps: unless the script sizes it from "
    "accelerator.gradient_accumulation_steps, it will not run its whole course."
)


@dataclass(frozen=True)
class _Setting:
    framework: str
    own_accum: int  # what the script had set
    accum: int | None = None  # None where rigd leaves the script's own
    why: str = ""
    note: str = ""


class Frameworks:
    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._setting: _Setting | None = None
        self.accelerate = AccelerateLoop(rank)
        self._inside_trainer = False
        self._passes = 0

    @property
    def accumulates(self) -> bool:
        """Returns True if a framework does the accumulating, and not rigd."""
        return self._setting is not None and self.accelerate.passes_wanted is None

    def attach_accelerate(self, module: Any) -> None:
        patch(module.Accelerator, "__init__", self._after_init(self._set_in_accelerator))
        if self._rank.brief["accumulate"]:
            self.accelerate.attach(module.Accelerator)

    def attach_transformers(self, module: Any) -> None:
        patch(module.Trainer, "__init__", self._new_trainer)

    def attach_lightning(self, module: Any) -> None:
        patch(module.Trainer, "__init__", self._after_init(self._set_in_lightning))
        if self._rank.brief["accumulate"]:
            patch(module.Trainer, "fit", self._fit)

    def _after_init(self, adjust: Callable[[Any], None]) -> Callable[..., None]:
        def around(init: Callable[..., None], made: Any, *args: Any, **kwargs: Any) -> None:
            init(made, *args, **kwargs)
            self._rank.attempt(adjust, made)

        return around

    def _set_in_accelerator(self, accelerator: Any) -> None:
        # Every Accelerator shares one setting, so a second one must not disturb the Trainer in charge.
        if self._inside_trainer or self._rank.framework not in (None, "Accelerate"):
            return
        plain = accelerator.distributed_type.name in ("NO", "MULTI_CPU", "MULTI_GPU")
        own, ranks = accelerator.gradient_accumulation_steps, accelerator.num_processes
        if choice := self._choose("Accelerate", own, ranks, plain, _ACCELERATE_NOTE):
            self.accelerate.set_accum(accelerator, choice)

    def _new_trainer(self, init: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        if settings := kwargs.get("args") or (args[1] if len(args) > 1 else None):
            self._rank.attempt(self._set_in_trainer, settings)
        self._inside_trainer = True
        try:
            init(trainer, *args, **kwargs)
        finally:
            self._inside_trainer = False
        if not settings:
            self._rank.attempt(lambda: self._set_in_trainer(trainer.args))

    def _set_in_trainer(self, settings: Any) -> None:
        plain = not (getattr(settings, "fsdp", None) or getattr(settings, "deepspeed", None))
        own, note = settings.gradient_accumulation_steps, _fixed_steps(settings.max_steps)
        if choice := self._choose("Trainer", own, settings.world_size, plain, note):
            settings.gradient_accumulation_steps = choice.accum

    def _set_in_lightning(self, trainer: Any) -> None:
        kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        plain = bool(kinds & {"DDPStrategy", "SingleDeviceStrategy"}) and "DeepSpeedStrategy" not in kinds
        # The environment does not tell yet, where Lightning is about to start the other ranks itself.
        ranks = trainer.num_devices * trainer.num_nodes
        own, note = trainer.accumulate_grad_batches, _fixed_steps(trainer.max_steps)
        if choice := self._choose("Lightning", own, ranks, plain, note):
            trainer.accumulate_grad_batches = choice.accum

    def _fit(self, fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        model, setting = args[0] if args else kwargs.get("model"), self._setting
        accumulates = setting and (setting.accum or 1) > 1
        if accumulates and not getattr(model, "automatic_optimization", True):
            self._rank.stop("Lightning does not accumulate for a module that steps its optimizers itself")
        return fit(trainer, *args, **kwargs)

    def _choose(self, framework: str, own: int, ranks: int, plain: bool, note: str) -> Choice | None:
        """Returns the k to set, or None to leave the script's own."""
        rank, setting = self._rank, _Setting(framework, own)
        if framework != "Accelerate":
            self.accelerate.withdraw()
        if rank.brief["accumulate"] and not plain:
            rank.keep_batch(f"the script has {framework} shard its model")
        elif rank.brief["accumulate"]:
            if choice := sizing.choose(rank, ranks, 1, None):
                if not rank.sizing.fixed and choice.accum < own:
                    choice = Choice(own, "the script's own, which is enough")
                setting = _Setting(framework, own, round(choice.accum), choice.why, note)
            else:  # The framework plans its steps before the model has run.
                why = f"{framework} needs it before it starts, and no earlier run has measured this command"
                setting = _Setting(framework, own, why=why)
        if rank.brief["accumulate"]:
            os.environ[_SETTING_VARIABLE] = json.dumps(asdict(setting))
        self._adopt(setting)
        return Choice(setting.accum, setting.why) if setting.accum else None

    def _adopt(self, setting: _Setting) -> None:
        self._setting, self._rank.framework = setting, setting.framework

    def begin(self) -> None:
        """Settles, at the first pass, whether a framework does the accumulating."""
        if self._setting is None and multiprocessing.parent_process() and _SETTING_VARIABLE in os.environ:
            self._adopt(_Setting(**json.loads(os.environ[_SETTING_VARIABLE])))
        if self._setting and self._setting.accum is None and self._setting.why:
            self._rank.keep_batch(self._setting.why)
            self._rank.say(self._rank.brief["how_to_size"])
        self.accelerate.settle()
        self._follow_with_rate()
        if setting := self._in_force():
            cause = (
                f"the model was never updated, since the script made fewer than k = {setting.accum} passes"
            )
            if setting.accum != setting.own_accum:
                self._rank.expect_update(f"{cause}. Give a smaller --accum.")

    def _follow_with_rate(self) -> None:
        rank, setting, scale = self._rank, self._setting, self._rank.brief["noise_scale"]
        if kept_gain := rank.brief["kept_gain"]:
            rank.rates.gain = kept_gain
        elif setting and setting.accum and scale and rank.sizing.follows_noise:
            rank.rates.gain = noise.gain(scale, setting.own_accum * rank.size, setting.accum * rank.size)
        if rank.rates.gain != 1:
            hooks.around_step(rank.rates.before_step, rank.rates.after_step)

    def _in_force(self) -> _Setting | None:
        return self._setting if self._setting and self._setting.accum and self.accumulates else None

    def after_backward(self) -> None:
        self.accelerate.after_backward()
        setting = self._in_force()
        if setting and setting.own_accum == 1 != setting.accum and self._rank.backwards == 1:
            torchutil.keep_gradients(self._rank.parameters())

    def end_step(self) -> None:
        """Announces the batch by what DDP really did in the first steps."""
        rank, setting = self._rank, self._in_force()
        if not setting or not setting.accum or rank.steps >= COUNTED_STEPS:
            return
        rank.expect_update(None)
        if rank.passes > self._passes:
            self._passes = passes = rank.passes
            made = text.counted(passes, "pass", "passes")
            counted = (
                f"{setting.framework} was set to k = {setting.accum}. "
                f"Counted in a step: {made}, and {rank.syncs} of them synced."
            )
            choice = (
                Choice(setting.accum, setting.why)
                if passes >= setting.accum
                else Choice(passes, "as counted")
            )
            notes = [setting.note] if setting.note and setting.accum != setting.own_accum else []
            sizing.announce(rank, choice, 1, None, setting.own_accum, counted, *notes)
        if rank.steps == COUNTED_STEPS - 1 and self._passes < setting.accum and rank.sizing.global_batch:
            why = (
                f"{setting.framework} was set to k = {setting.accum}, and made only {self._passes} in a step"
            )
            rank.stop(why, "An epoch needs at least k batches for each card.", "the batch cannot be met")


def _fixed_steps(max_steps: int) -> str:
    return f"Its max_steps of {max_steps:,} stays, so it reads more data instead." if max_steps > 0 else ""
