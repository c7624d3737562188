"""What the patches need to know of the Python process that they are in. Nothing here imports torch."""

import atexit
import os
from collections.abc import Callable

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
