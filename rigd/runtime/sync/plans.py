"""Announces the plan that a rank has settled on."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rigd.costmodel import batchplan
from rigd.costmodel.batchplan import Plan
from rigd.costmodel.steptime import Timing
from rigd.runtime import jobfiles
from rigd.runtime.sync.torchutil import World


def announce(
    say: Callable[..., None],
    brief: jobfiles.Brief | None,
    world: World,
    plan: Plan,
    timing: Timing | None,
    notes: Sequence[str] = (),
) -> Plan:
    """Says the rig, the timing, the plan and the notes, and returns the plan with those as its reasons."""
    lines = list(brief["rig"]) if brief else []
    if timing:
        lines.append(f"Measured with {world.describe()}: {batchplan.describe_timing(timing, world.size)}.")
    lines += [*plan.reasons, *notes]
    say(*lines)
    return replace(plan, reasons=tuple(lines))
