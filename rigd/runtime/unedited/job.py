"""A process's view of the job that it is part of: its brief, its voice, and the way to end it.

Nothing here imports torch, so it still works where torch is what went wrong.
"""

import atexit
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from rigd.base import paths, text
from rigd.errors import EXIT_NOT_RUN
from rigd.runtime import jobfiles

HALT_PATIENCE_S = 10


def read_brief() -> jobfiles.Brief | None:
    given = os.environ.get(jobfiles.BRIEF_VARIABLE)
    return json.loads(given) if given else None


def changing_flags(brief: jobfiles.Brief) -> list[str]:
    """Returns the options in force that change how the script's gradients are summed or synced."""
    given = {"--accum": brief["accumulate"], "--fix-sync": brief["fix_sync"], "--compress": brief["compress"]}
    return [flag for flag, value in given.items() if value]


def say(brief: jobfiles.Brief, *lines: str) -> None:
    """Prints on standard error, since the script may have given its standard output a meaning."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with suppress(OSError):
        os.write(2, "".join(text.printable(brief["prefix"] + line) + "\n" for line in lines).encode())


def say_once(brief: jobfiles.Brief, topic: str, *lines: str) -> None:
    """Prints unless another process of the job has spoken on this topic."""
    try:
        os.close(os.open(os.path.join(brief["folder"], f"said-{topic}"), os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return
    except OSError:
        pass
    say(brief, *lines)


def halt(brief: jobfiles.Brief, why: jobfiles.Halt) -> NoReturn:
    """Has the supervisor kill the whole job.

    An exception could be caught, a `finally` could save what was not meant, and after a mere exit a shell
    script would go on to its next command.
    """
    say(brief)
    with suppress(OSError):
        control = os.open(os.path.join(brief["folder"], jobfiles.CONTROL), os.O_WRONLY | os.O_NONBLOCK)
        os.write(control, jobfiles.HALTS[why])
        time.sleep(HALT_PATIENCE_S)
    os._exit(0 if why == "measured" else EXIT_NOT_RUN)


def refuse(brief: jobfiles.Brief, cause: str, way_forward: str) -> NoReturn:
    """Ends the job with 125, and with this as its reason."""
    say_once(brief, "refusal", f"Stopped: {cause}.", way_forward)
    with suppress(OSError):
        jobfiles.write_json(os.path.join(brief["folder"], jobfiles.REFUSAL), f"{cause}. {way_forward}")
    halt(brief, "refused")


def give_up(brief: jobfiles.Brief, why: str) -> None:
    """Lets the script run on unobserved, or refuses the job if it needs the hooks to train as was asked."""
    if flags := " and ".join(changing_flags(brief)):
        refuse(brief, f"{flags} cannot apply, since {why}", f"Leave out {flags}, or use another torch.")
    if brief["measuring"]:
        refuse(brief, f"{{accum}} cannot be sized, since {why}", "Give --accum K.")
    say_once(brief, "unobserved", f"The script runs on, but is not observed, since {why}.")


def at_exit(function: Callable[[], None]) -> None:
    """Runs a function as the process ends, even in a fork by multiprocessing, which skips `atexit`."""
    import multiprocessing.util

    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, function, exitpriority=0)
    else:
        atexit.register(function)


def describe(error: Exception) -> str:
    return f"rigd's hooks failed ({type(error).__name__}: {' '.join(str(error).split())[:200]})"


def is_users_code(file: str) -> bool:
    """Returns False for Python's own library, installed packages, generated code and rigd."""
    elsewhere = ("<", os.path.dirname(os.__file__) + os.sep, paths.PACKAGE + os.sep)
    return not (file.startswith(elsewhere) or "/site-packages/" in file or "/dist-packages/" in file)
