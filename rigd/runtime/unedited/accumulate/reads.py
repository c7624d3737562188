"""Answers a script's own reads of .grad under --accum auto, which must never make the script fail.

A fixed k leaves .grad None in the steps that it skips. `auto` lets k grow only while the script checks for
None, and even then gives it a tensor, since many scripts fail if every gradient is None.
"""

import dis
import functools
from types import CodeType, FrameType

import torch
from torch import Tensor

from rigd.runtime import job, jobfiles
from rigd.runtime.unedited import process
from rigd.runtime.unedited.accumulate.accumulator import Accumulator


class GradientReads:
    def __init__(self, brief: jobfiles.Brief, accumulator: Accumulator) -> None:
        self._brief = brief
        self._accumulator = accumulator
        self._checked: set[int] = set()  # the ids of parameters whose .grad the script has compared with None
        self._has_explained = False

    def stand_in(self, parameter: Tensor, reader: FrameType) -> Tensor | None:
        """Returns what the script gets in place of a withheld gradient. Changing it has no effect."""
        accumulator = self._accumulator
        if accumulator.is_idle:
            return None
        if _compares_with_none(reader.f_code, reader.f_lasti):
            self._checked.add(id(parameter))
        lifted = accumulator.lifted_gradient(parameter)
        if id(parameter) in self._checked:
            return self._zeros_like(lifted[0]) if lifted else None
        if not lifted:
            accumulator.objection.add("the script uses .grad without allowing for None")
            return None
        accumulator.objection.add_local_read()
        return lifted[0] * lifted[1]

    def _zeros_like(self, gradient: Tensor) -> Tensor:
        """Zeros are the same on every rank, so a script that decides by them keeps its ranks together."""
        if not self._has_explained:
            self._has_explained = True
            reads = process.with_location("The script reads .grad")
            job.say_once(
                self._brief, "zeros", f"{reads}. It sees zeros in the steps that --accum auto skips."
            )
        return torch.zeros_like(gradient)


@functools.cache
def _compares_with_none(code: CodeType, offset: int) -> bool:
    """Returns True if what the instruction at this offset has read is compared with None next."""
    then = next((each for each in dis.get_instructions(code) if each.offset > offset), None)
    return then is not None and ("NONE" in then.opname or (then.opname, then.argval) == ("LOAD_CONST", None))
