"""Follows a loop that a script has written around Accelerate, once rigd has set Accelerate's k.

That setting drives only a loop that uses `accumulate()`. In any other it would merely divide the losses, so
there it is taken back, and the script's steps are merged as a plain script's are.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rigd.costmodel.batchplan import Choice
from rigd.runtime.unedited import process
from rigd.runtime.unedited.dividing import Divider, is_ordinary
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.state import RankState


@dataclass
class _Change:
    accelerator: Any
    own_accum: int
    choice: Choice
    accumulates: bool = False  # The loop has entered accumulate().
    known_to_script: bool = False


class AccelerateLoop:
    def __init__(self, rank: RankState) -> None:
        self.passes_wanted: Choice | None = None  # It is set where steps have to be merged.
        self._rank = rank
        self._change: _Change | None = None
        self._divider = Divider()
        self._accelerate_divides = False  # It divides the running backward call by k itself.

    def attach(self, accelerator_class: Any) -> None:
        patch(accelerator_class, "accumulate", self._accumulate)
        patch(accelerator_class, "backward", self._backward)
        setting = accelerator_class.gradient_accumulation_steps

        def read(accelerator: Any) -> Any:
            if not sys._getframe(1).f_globals.get("__name__", "").startswith(("accelerate.", "rigd.")):
                self._before_script_reads_k()
            return setting.fget(accelerator)

        accelerator_class.gradient_accumulation_steps = property(read, setting.fset)

    def set_accum(self, accelerator: Any, choice: Choice) -> None:
        self._change = _Change(accelerator, accelerator.gradient_accumulation_steps, choice)
        accelerator.gradient_accumulation_steps = choice.accum

    def settle(self) -> None:
        """Takes the setting back if a pass begins and the loop has not entered accumulate()."""
        if not (change := self._change) or change.accumulates:
            return
        if change.known_to_script and change.choice.accum != change.own_accum:
            self._rank.stop(
                f"the script has read Accelerate's k of {change.choice.accum}, which its loop ignores",
                "The loop needs `with accelerator.accumulate(model):`. Or use --accum off.",
            )
        self.withdraw()
        self.passes_wanted = change.choice

    def withdraw(self) -> None:
        if change := self._change:
            change.accelerator.gradient_accumulation_steps = change.own_accum
        self._change = self.passes_wanted = None

    def _accumulate(self, accumulate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._change:
            self._change.accumulates = True
        return accumulate(*args, **kwargs)

    def _before_script_reads_k(self) -> None:
        """Settles k before the script reads it, since it may size its schedule by what it reads."""
        if (change := self._change) and not (change.accumulates or change.known_to_script):
            change.known_to_script = _script_calls_accumulate()
            if not change.known_to_script:
                self.settle()

    def _backward(self, backward: Callable[..., None], accelerator: Any, loss: Any, **kwargs: Any) -> None:
        """Keeps Accelerate from dividing each stage of a backward pass by k, which would be too often."""
        self._rank.attempt(self.settle)
        if not (change := self._change) or change.choice.accum == change.own_accum:
            return backward(accelerator, loss, **kwargs)
        self._accelerate_divides = is_ordinary([loss], kwargs, set(self._rank.parameters()))
        if not self._accelerate_divides:
            accelerator.gradient_accumulation_steps = change.own_accum
        try:
            return backward(accelerator, loss, **kwargs)
        finally:
            self._accelerate_divides, accelerator.gradient_accumulation_steps = False, change.choice.accum

    def before_backward(self, tensors: Any, options: dict[str, Any]) -> Any:
        """Divides a call that Accelerate has not divided by rigd's k."""
        if (
            self._accelerate_divides
            or not (change := self._change)
            or change.choice.accum == change.own_accum
        ):
            return tensors
        factor = change.choice.accum / change.own_accum
        return self._divider.before_backward(tensors, options, set(self._rank.parameters()), factor)

    def after_backward(self) -> None:
        self._divider.after_backward()


def _script_calls_accumulate() -> bool:
    """Looks for that call in the files that are running, and in the user's that have been imported."""
    files = {inspect.getattr_static(module, "__file__", None) for module in list(sys.modules.values())}
    files = {file for file in files if isinstance(file, str) and process.is_users_code(file)}
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("rigd."):
            files.add(frame.f_code.co_filename)
    for file in files:
        with suppress(OSError), open(file, "rb") as source:
            if b".accumulate(" in source.read():
                return True
    return False
