"""What happens when a script turns out to be one whose steps cannot be merged exactly.

With a fixed k the job stops. `--accum auto` goes back to k = 1 for the rest of the run.
"""

from collections.abc import Callable

from rigd.runtime import job
from rigd.runtime.sync.accumulation import AccumulationController
from rigd.runtime.sync.torchutil import World
from rigd.runtime.unedited import process
from rigd.runtime.unedited.rank import Rank


class Objection:
    def __init__(self, rank: Rank, controller: AccumulationController, turn_off: Callable[[], None]) -> None:
        self.is_raised = False  # on this rank
        self.is_agreed = False  # All ranks know of it, and go back to k = 1 when the next step begins.
        self._rank = rank
        self._controller = controller
        self._turn_off = turn_off

    def add(self, why: str, consequence: str = "") -> None:
        """Objects on this rank, which may be the only one. The others learn of it in the next `poll`."""
        if self.is_raised:
            return
        why = process.with_location(why)
        if self._rank.sizing.fixed:
            self._rank.stop(why)
        self.is_raised = True
        change = "stays at" if self._controller.accum == 1 else "goes back to"
        line = f"--accum auto {change} k = 1, since {why}. {consequence}"
        job.say_once(self._rank.brief, "objection", line.rstrip())

    def add_on_all_ranks(self, why: str) -> None:
        """Objects to something that every rank does at this point, and that cannot wait for a sync."""
        self.add(why)
        self._turn_off()

    def add_local_read(self) -> None:
        self.add(
            f"rank {self._rank.number} read .grad before the ranks had averaged it",
            "It saw that rank's local gradient, so a value that it logged there is not the average.",
        )

    def poll(self, world: World) -> None:
        """All ranks call this together."""
        if not self._rank.sizing.fixed:
            self.is_agreed |= any(world.gather([self.is_raised])[0])
