"""This rank's place in its job, and how rigd prints there, stops the job and contains its own faults."""

import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from rigd.costmodel.batchplan import Sizing
from rigd.runtime import job, jobfiles
from rigd.runtime.unedited import failures

T = TypeVar("T")

WAY_FORWARD = "Run it with --accum off, or accumulate in the script and pass it {accum}."


class Rank:
    def __init__(self, brief: jobfiles.Brief, give_up: Callable[[str], None]) -> None:
        """`give_up` is called with the reason if rigd's own code fails."""
        self.brief = brief
        given: dict[str, Any] = brief["sizing"]
        self.sizing = Sizing(**given)
        self.number = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
        self.size = int(os.environ.get("WORLD_SIZE") or 1)
        self.has_given_up = False
        self.in_own_pass = False  # True while rigd runs a pass of its own, which sends no events
        self._give_up = give_up
        self._scripts_code: set[CodeType] = set()

    def note_joined(self) -> None:
        self.number, self.size = dist.get_rank(), dist.get_world_size()

    @contextmanager
    def own_passes(self, calls_script: CodeType | None = None) -> Iterator[None]:
        """An error that comes through `calls_script` is the script's own, and reaches it."""
        self._scripts_code.update(filter(None, [calls_script]))
        self.in_own_pass = True
        try:
            yield
        finally:
            self.in_own_pass = False

    def say(self, *lines: str) -> None:
        if self.number == 0:
            job.say(self.brief, *lines)

    def stop(
        self, why: str, way_forward: str = WAY_FORWARD, what: str = "--accum would not be exact"
    ) -> NoReturn:
        job.refuse(self.brief, f"{what}, since {why}", way_forward)

    def expect_update(self, otherwise: str | None) -> None:
        """Records why the job must not count as a success, or with None withdraws that.

        A file is used, since the process may end without running Python's exit handlers.
        """
        path = os.path.join(self.brief["folder"], jobfiles.NEVER_UPDATED)
        if self.number == 0:
            with suppress(OSError):
                if otherwise:
                    jobfiles.write_json(path, otherwise, durable=False)
                else:
                    os.unlink(path)

    def give_up(self, why: str) -> None:
        self.has_given_up = True
        self._give_up(why)

    def attempt(self, work: Callable[..., T], *args: Any) -> T | None:
        """Runs a part of a patch. If that fails, rigd gives up, and the script sees no error."""
        if self.has_given_up:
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
        return any(code in handlers or code in self._scripts_code for code in codes)
