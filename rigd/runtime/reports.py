"""What the ranks tell the daemon. It is not in jobfiles.py, since the supervisor imports no dataclasses."""

from dataclasses import dataclass, field
from typing import Literal

from rigd.costmodel.batchplan import Measured, Plan
from rigd.costmodel.fast import Syncing
from rigd.costmodel.iterations import Gain
from rigd.costmodel.steptime import Timing
from rigd.costmodel.traffic import Library, Traffic
from rigd.runtime.jobfiles import Parallelism


@dataclass(frozen=True)
class Report:
    """What rigd.train tells the daemon."""

    ranks: int
    timing: Timing
    micro_batch: int | None
    plan: Plan
    measured: Measured | None = None
    gain: Gain | None = None


# "epoch" is the end of rigd.train's first epoch, where the script has not said how many follow.
TotalSource = Literal["Trainer", "Lightning", "rigd.train", "epoch", "tqdm"]


@dataclass(frozen=True)
class RankProgress:
    step: int
    total: int | None
    total_source: TotalSource | None
    loss: float | None  # None if it is unknown or not finite
    step_s: float | None  # with the run's evaluations and checkpoints
    nan_step: int | None  # the first step of a run of NaN losses that has not ended
    earlier_steps: int = 0  # the part of `step` that only this rank's progress bar has shown

    def __post_init__(self) -> None:
        if not all(
            0 <= (value or 0) < 2**53 for value in (self.step, self.total, self.step_s, self.nan_step)
        ):
            raise ValueError("impossible progress")


@dataclass(frozen=True)
class Position:
    """How far a rank has come in what all ranks do together. Process groups go by their names."""

    steps_begun: int = 0
    backward_calls: int = 0
    collectives: dict[str, int] = field(default_factory=dict)  # how many it has started in each group
    # The number and the name of the oldest unfinished collective in each group. Read only in a stall.
    unfinished: dict[str, tuple[int, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Observation:
    """What the patches in one rank tell the daemon. The times are means over its recent iterations."""

    ranks: int
    steps: int
    framework: str | None
    merged_steps: int
    plan: Plan | None
    idle_since_unix_s: float
    due_unix_s: float | None  # The rank counts as stalled if it has done nothing by then.
    stack: str | None  # Set while it is idle. Released versions set it only in a stall.
    layout: Parallelism | None = None
    gradient_bytes: int = 0
    step_s: float | None = None
    backward_s: float = 0
    waited_s: float = 0  # spent waiting for all-reduces and for slower ranks
    passes: int = 0
    syncs: int = 0
    syncing: Syncing | None = None
    compression: Plan | None = None  # the method, the reasons for it, and the step that it gave
    gain: Gain | None = None
    awaits_gain: bool = False  # True while the iterations that will show the gain are being timed
    noise_scale: float | None = None
    traffic: Traffic | None = None  # for a script without DDP
    library: Library | None = None
    is_overdue: bool | None = None  # True in a stall; None from released versions
    progress: RankProgress | None = None
    position: Position = Position()

    def __post_init__(self) -> None:
        counts = (
            self.ranks,
            self.steps,
            self.merged_steps,
            self.gradient_bytes,
            self.passes,
            self.syncs,
        )
        times_s = (
            self.step_s or 0,
            self.backward_s,
            self.waited_s,
            self.idle_since_unix_s,
            self.due_unix_s or 0,
        )
        if not (self.ranks and all(0 <= value < 2**53 for value in (*counts, *times_s))):
            raise ValueError("an impossible observation")  # The user can write this file.
