"""Sets k in an Accelerator, and follows the loop that the script has written around it.

The setting drives only a loop that uses `accumulate()`. In any other it would merely divide the losses. So if
the first pass comes without that call, the setting is taken back, and the loop counts as a plain one.
"""

import sys
from collections.abc import Callable
from typing import Any

from rigd.costmodel.batchplan import Choice
from rigd.runtime.unedited import process
from rigd.runtime.unedited.accumulate.dividing import Divider, is_ordinary
from rigd.runtime.unedited.events import Backward, Listener
from rigd.runtime.unedited.frameworks.setting import FrameworkSetting, Setting
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training

_NOTE = (
    "Its scheduler moves only at optimizer steps: unless the script sizes it from "
    "accelerator.gradient_accumulation_steps, it will not run its whole course."
)


class AccelerateLoop(Listener):
    def __init__(self, rank: Rank, training: Training, setting: FrameworkSetting) -> None:
        self._rank = rank
        self._training = training
        self._setting = setting
        self._accelerator: Any = None
        self._changed: Setting | None = None  # while the Accelerator has a k other than the script's
        self._withdrawn: Setting | None = None  # the setting that a plain loop has given back
        self._script_read_k: str | None = None  # says where it has read rigd's k
        self._uses_accumulate = self._is_handed_over = False
        self._divider = Divider()
        self._accelerate_divides = False  # True while Accelerate divides the running backward call by k

    @property
    def passes_wanted(self) -> Choice | None:
        """Returns the passes that a step of a plain loop should have, with those that it makes by hand."""
        setting = self._withdrawn
        return Choice(setting.accum, setting.why) if setting and setting.accum else None

    def attach(self, module: Any) -> None:
        kind = module.Accelerator
        patch(kind, "__init__", self._new_accelerator)
        if not self._rank.brief["accumulate"]:
            return
        patch(kind, "accumulate", self._accumulate)
        patch(kind, "backward", self._backward)
        setting = kind.gradient_accumulation_steps

        def read(accelerator: Any) -> Any:
            reader = sys._getframe(1).f_globals.get("__name__", "")
            if self._changed and not (self._script_read_k or reader.startswith(("accelerate.", "rigd."))):
                self._script_read_k = process.with_location(
                    f"the script has read Accelerate's k of {self._changed.accum}"
                )
            return setting.fget(accelerator)

        kind.gradient_accumulation_steps = property(read, setting.fset)

    def hand_over(self) -> None:
        """Makes way for a Trainer. All Accelerators share one setting, which is then the Trainer's affair."""
        self._is_handed_over = True
        self._restore()

    def settle(self) -> None:
        """Takes the setting back if a pass begins and the loop has not entered accumulate()."""
        is_open = self._accelerator and self._rank.brief["accumulate"] and not self._withdrawn
        if is_open and not (self._uses_accumulate or self._is_handed_over or self._is_sharded):
            self._withdrawn = self._setting.current
            self._restore()
            self._setting.withdraw()

    @property
    def _is_sharded(self) -> bool:
        return self._accelerator.distributed_type.name not in ("NO", "MULTI_CPU", "MULTI_GPU")

    def _restore(self) -> None:
        if self._changed:
            self._accelerator.gradient_accumulation_steps = self._changed.own_accum
        self._changed = None

    def _new_accelerator(
        self, init: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any
    ) -> None:
        init(accelerator, *args, **kwargs)
        if not (self._is_handed_over or self._withdrawn):
            self._rank.attempt(self._set_accum, accelerator)

    def _set_accum(self, accelerator: Any) -> None:
        self._accelerator, self._changed = accelerator, None
        own_accum, ranks = accelerator.gradient_accumulation_steps, accelerator.num_processes
        accum = self._setting.choose("Accelerate", own_accum, ranks, self._is_sharded, _NOTE)
        if accum not in (None, own_accum):
            accelerator.gradient_accumulation_steps, self._changed = accum, self._setting.current

    def _accumulate(self, accumulate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._uses_accumulate = True
        return accumulate(*args, **kwargs)

    def _backward(self, backward: Callable[..., None], accelerator: Any, loss: Any, **kwargs: Any) -> None:
        """Keeps Accelerate from dividing each stage of a backward pass by k, which would be too often."""
        self._rank.attempt(self.settle)
        if not (changed := self._changed):
            return backward(accelerator, loss, **kwargs)
        self._accelerate_divides = is_ordinary([loss], kwargs, set(self._training.parameters()))
        if not self._accelerate_divides:
            accelerator.gradient_accumulation_steps = changed.own_accum
        try:
            return backward(accelerator, loss, **kwargs)
        finally:
            self._accelerate_divides, accelerator.gradient_accumulation_steps = False, changed.accum

    def prepare_backward(self, backward: Backward) -> None:
        """Divides a call that Accelerate has not divided by rigd's k."""
        if (changed := self._changed) and changed.accum and not self._accelerate_divides:
            self._divider.divide(
                backward, set(self._training.parameters()), changed.accum / changed.own_accum
            )

    def after_backward(self, backward: Backward) -> None:
        self._divider.finish()
        setting = self._withdrawn
        is_first_step = setting and self._script_read_k and not self._training.steps
        if setting and is_first_step and not self._changed and self._training.passes == setting.accum:
            # The script counts its passes by the k that it has read, and leaves the dividing to Accelerate.
            self._changed, self._script_read_k = setting, None
            self._accelerator.gradient_accumulation_steps = setting.accum
            for parameter in self._training.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(setting.own_accum / self._training.passes)

    def end_step(self) -> None:
        """A plain loop steps its schedule k times as often as a script that has read k would expect."""
        if not (self._withdrawn and self._script_read_k):
            return
        why, self._script_read_k = f"{self._script_read_k}, which its loop ignores", None
        way_forward = "The loop needs `with accelerator.accumulate(model):`. Or use --accum off."
        groups = (group for optimizer in self._training.optimizers for group in optimizer.param_groups)
        if self._rank.sizing.fixed and any("initial_lr" in group for group in groups):
            self._rank.stop(f"{why}, and may have sized its learning-rate schedule by it", way_forward)
        self._rank.say(f"Warning: {why}. Whatever it has sized by that number will end early. {way_forward}")
