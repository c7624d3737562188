"""What the patches need to know of the Python process that they are in. Nothing here imports torch."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from rigd.base import paths


def at_exit(function: Callable[[], None]) -> None:
    """Runs a function as the process ends, even in a fork by multiprocessing, which skips `atexit`."""
    import multiprocessing.util

    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, function, exitpriority=0)
    else:
        atexit.register(function)


def is_users_code(file: str) -> bool:
    """Returns False for Python's own library, installed packages, generated code and rigd."""
    elsewhere = ("<", os.path.dirname(os.__file__) + os.sep, paths.PACKAGE + os.sep)
    return not (file.startswith(elsewhere) or "/site-packages/" in file or "/dist-packages/" in file)


def with_location(words: str, frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """Adds the innermost file and line of the user's own code. `frames` go from the innermost outwards."""
    for frame, line in traceback.walk_stack(sys._getframe()) if frames is None else frames:
        if is_users_code(frame.f_code.co_filename):
            return f"{words} ({os.path.basename(frame.f_code.co_filename)}:{line})"
    return words
