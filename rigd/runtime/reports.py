"""What the ranks tell the daemon. It is not in jobfiles.py, since the supervisor imports no dataclasses."""

from dataclasses import dataclass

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
    stack: str | None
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
