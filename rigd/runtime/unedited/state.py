"""What the patches in one rank know in common, and how they print, stop the job and contain their faults."""

import os
import signal
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any, Final, NoReturn, TypeVar

import torch
import torch.distributed as dist

from rigd.costmodel.batchplan import Plan, Sizing
from rigd.costmodel.fast import Syncing
from rigd.runtime import job, jobfiles
from rigd.runtime.sync import torchutil
from rigd.runtime.sync.rates import Rates
from rigd.runtime.sync.torchutil import World
from rigd.runtime.unedited import failures

T = TypeVar("T")

RIGD_TRAIN: Final = "helper"  # The JSON has this word for the parallelism of a script with a Loop.
WAY_FORWARD = "Run it with --accum off, or accumulate in the script and pass it {accum}."
# One step is too few to count passes by. A loop that steps when `i % n == 0` has only one pass in its first,
# and a resumed run may begin with a short step.
COUNTED_STEPS = 2
GIVING_UP_PATIENCE_S = 10


@dataclass
class ModelState:
    """Where one DDP model stands. Its pass is one or more forward calls and the backward call after them."""

    number: int  # It is the same on every rank.
    parameters: list[torch.Tensor]  # DDP averages their gradients, and settles which they are at its start.
    passes: int = 0  # so far in the current step
    syncs: int = 0
    asked_syncs: int = 0  # those that it would have made without --fix-sync
    in_pass: bool = False
    wanted_sync: bool = True  # The script ran its latest pass outside no_sync.
    will_sync: bool = False  # DDP was told to sync that pass.


class RankState:
    def __init__(self, brief: jobfiles.Brief) -> None:
        self.brief = brief
        given: dict[str, Any] = brief["sizing"]
        self.sizing = Sizing(**given)
        self.number = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
        self.size = int(os.environ.get("WORLD_SIZE") or 1)
        # These keep their order, which has to be the same on every rank.
        self.models: weakref.WeakKeyDictionary[Any, ModelState] = weakref.WeakKeyDictionary()
        self.optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, None] = weakref.WeakKeyDictionary()
        self.parallelism: jobfiles.Parallelism | None = None
        self.framework: str | None = None
        self.plan: Plan | None = None
        self.merged_steps = 1  # how many of the script's steps are made one
        self.syncing: Syncing | None = None  # the times of the sync methods, where they were taken
        self.compression: Plan | None = None
        self.noise_scale: float | None = None
        self.rates = Rates()
        self.may_grow = False  # merged_steps follows the gradient's noise.
        self.grows_next = False  # The ranks have agreed on another k, which begins with the next batch.
        self.stays_at_one = False
        self.reads_gradients_unguarded = False
        self.drops_syncs = False
        self.exchanges = False  # rigd runs collectives of its own, for which the other ranks would wait.
        self.counted_passes = 1  # the passes in a usual step of the script's own
        self.steps = 0
        self.backwards = 0  # backward calls so far in the current step
        self.bare_passes = 0  # Those that began at a loss count as the passes where there is no DDP.
        self.in_backward = False
        self.own_passes = False  # rigd is running a pass of its own, which the patches leave alone.
        self.scripts_code: set[CodeType] = set()  # An error that comes through these is the script's own.
        self.given_up = False

    @property
    def uses_rigd_train(self) -> bool:
        return self.parallelism == RIGD_TRAIN

    @property
    def uses_ddp(self) -> bool:
        """Returns True if DDP syncs the model, whether the script or rigd.train has wrapped it."""
        return self.parallelism in ("ddp", RIGD_TRAIN)

    @property
    def passes(self) -> int:
        """Counts the micro-batches in the step so far. Two models that see the same one count it once."""
        if not self.models:
            return self.bare_passes
        return max(min(self.backwards, 1), *(state.passes for state in self.models.values()))

    @property
    def syncs(self) -> int:
        return max((state.syncs for state in self.models.values()), default=0)

    @property
    def asked_syncs(self) -> int:
        return max((state.asked_syncs for state in self.models.values()), default=0)

    @property
    def method(self) -> str | None:
        return self.compression.method if self.compression else None

    def note_joined(self) -> None:
        self.number, self.size = dist.get_rank(), dist.get_world_size()

    def parameters(self) -> list[torch.Tensor]:
        """Returns the parameters of its optimizers, and then any others that DDP syncs."""
        return list(dict.fromkeys((*self.stepped_parameters(), *self.synced_parameters())))

    def stepped_parameters(self) -> list[torch.Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    def synced_parameters(self) -> list[torch.Tensor]:
        return [parameter for state in self.models.values() for parameter in state.parameters]

    def world(self) -> World:
        parameters = self.synced_parameters() or self.parameters()
        return World(parameters[0].device if parameters else torch.device("cpu"))

    def say(self, *lines: str) -> None:
        if self.number == 0:
            job.say(self.brief, *lines)

    def keep_batch(self, why: str) -> None:
        if self.plan is None:
            self.plan = Plan(reasons=(f"Accumulation is left as it is: {why}.",))
            self.say(*self.plan.reasons)

    def stop(
        self, why: str, way_forward: str = WAY_FORWARD, what: str = "--accum would not be exact"
    ) -> NoReturn:
        job.refuse(self.brief, f"{what}, since {why}", way_forward)

    def cannot_merge(self, why: str) -> None:
        """Stops a script whose steps cannot be merged, unless k is still 1 and can simply stay there."""
        if not self.may_grow or self.merged_steps > 1 or self.grows_next:
            self.stop(why)
        self.stay_at_one(why)

    def stay_at_one(self, why: str) -> None:
        if not self.stays_at_one:
            self.stays_at_one = True
            self.say(f"--accum auto stays at k = 1, since {why}.")

    def expect_update(self, otherwise: str | None) -> None:
        """Leaves word of why the job must not count as a success, or with None takes it back.

        The file speaks even for a process that ends without Python's exit handlers.
        """
        path = os.path.join(self.brief["folder"], jobfiles.NEVER_UPDATED)
        if self.number == 0:
            with suppress(OSError):
                if otherwise:
                    jobfiles.write_json(path, otherwise, durable=False)
                else:
                    os.unlink(path)

    def give_up(self, why: str) -> None:
        self.given_up = True
        is_needed = self.drops_syncs or (self.exchanges and not self._all_give_up())
        failures.give_up(self.brief, why, is_needed)

    def _all_give_up(self) -> bool:
        with suppress(Exception):
            return torchutil.meet("rigd-given-up", self.size, GIVING_UP_PATIENCE_S)
        return False

    def attempt(self, work: Callable[..., T], *args: Any) -> T | None:
        """Runs a part of a patch. If that fails, the patches stand down, and the script sees no error."""
        if self.given_up:
            return None
        try:
            return work(*args)
        except Exception as error:
            if self._is_the_scripts(error):
                raise
            self.give_up(failures.describe(error))
            return None

    def _is_the_scripts(self, error: Exception) -> bool:
        """Returns True for an error from the script's model in a trial, or from its signal handlers."""
        handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
        codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        return any(code in handlers or code in self.scripts_code for code in codes)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
