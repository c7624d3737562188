"""The times of a script's steps, as one rank has them and as all ranks agree on them."""

from dataclasses import dataclass

from rigd.costmodel.fast import Syncing
from rigd.costmodel.steptime import Timing
from rigd.runtime.sync.torchutil import World


@dataclass(frozen=True)
class StepTimes:
    step_s: float
    backward_s: float
    waited_s: float
    passes: int
    syncs: int
    asked_syncs: int
    merged_steps: int


def typical(times: list[StepTimes]) -> StepTimes | None:
    """Returns means over the usual steps, leaving out those with other passes, an evaluation or a save."""
    if not times:
        return None
    middle = sorted(times, key=lambda each: each.step_s)[(len(times) - 1) // 2]
    usual = [each for each in times if each.passes == middle.passes and each.step_s <= 2 * middle.step_s]
    step_s, backward_s, waited_s = (
        sum(getattr(each, key) for each in usual) / len(usual) for key in ("step_s", "backward_s", "waited_s")
    )
    return StepTimes(
        step_s, backward_s, waited_s, middle.passes, middle.syncs, middle.asked_syncs, middle.merged_steps
    )


@dataclass(frozen=True)
class Pace:
    """An optimizer step of the whole job. It is the same on every rank."""

    syncing: Syncing
    method: str | None
    working_s: float  # on the slowest rank
    backward_s: float  # of one pass
    lost_s: float
    syncs: int
    merged: int

    def timing(self, units: int) -> Timing:
        """Returns the timing of one of so many equal parts of the step."""
        return self.syncing.observed(
            self.working_s / self.syncs,
            self.backward_s,
            self.lost_s / self.syncs,
            self.method,
            units / self.syncs,
        )


def agree(world: World, own: StepTimes | None, syncing: Syncing, method: str | None) -> Pace | None:
    """Returns None unless every rank has times. All ranks call this together."""
    own = own if own and own.passes else StepTimes(0, 0, 0, 1, 0, 0, 0)
    working_s, backward_s, waited_s, syncs, merged = world.gather(
        [own.step_s - own.waited_s, own.backward_s / own.passes, own.waited_s, own.syncs, own.merged_steps]
    )
    if min(syncs) < 1 or min(working_s) <= 0:
        return None
    slowest = working_s.index(max(working_s))
    return Pace(
        syncing,
        method,
        working_s[slowest],
        backward_s[slowest],
        min(waited_s),
        round(syncs[slowest]),
        round(merged[slowest]),
    )
