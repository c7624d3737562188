"""Counts a script's optimizer steps into a file, for `rigctl power tune`."""

import os
import time
import weakref
from contextlib import suppress
from typing import Any

from rigd.runtime import jobfiles
from rigd.runtime.unedited import hooks

LINE_EVERY_S = 0.05


class _Counter:
    def __init__(self, path: str) -> None:
        self._path = path
        self._file: int | None = None
        self._optimizer: weakref.ref[Any] | None = None
        self._steps = 0
        self._written_at = 0.0

    def __call__(self, optimizer: Any) -> None:
        if self._optimizer is None:
            # The ranks move in step, so the first to get here speaks for all.
            with suppress(OSError):
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        # A script with several optimizers makes one step when the first of them does.
        if self._optimizer is None or self._optimizer() is None:
            self._optimizer = weakref.ref(optimizer)
        if self._file is None or self._optimizer() is not optimizer:
            return
        self._steps += 1
        if (now := time.monotonic()) - self._written_at >= LINE_EVERY_S:
            self._written_at = now
            with suppress(OSError):  # A full disk must not end the training.
                os.write(self._file, f"{self._steps} {now:.6f}\n".encode())


def attach(_brief: jobfiles.Brief) -> None:
    if path := os.environ.get(jobfiles.STEPS_VARIABLE):
        hooks.after_step(_Counter(path))
