"""A process's view of the job that it is part of: it reads the brief, prints, and ends the job.

Nothing here imports torch, so it still works where torch is what went wrong.
"""

import json
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

from rigd.base import text
from rigd.errors import EXIT_NOT_RUN
from rigd.runtime import jobfiles

HALT_PATIENCE_S = 10


def read_brief() -> jobfiles.Brief | None:
    """Returns what the daemon asks of the job, or None under torchrun or plain python."""
    given = os.environ.get(jobfiles.BRIEF_VARIABLE)
    return json.loads(given) if given else None


def format_lines(brief: jobfiles.Brief | None, lines: Iterable[str]) -> str:
    """Returns the lines as they go into the job's output, each marked as rigd's."""
    prefix = brief["prefix"] if brief else "rigd: "
    return "".join(text.printable(prefix + line) + "\n" for line in lines)


def say(brief: jobfiles.Brief, *lines: str) -> None:
    """Prints on standard error, since the script may have given its standard output a meaning."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with suppress(OSError):
        os.write(2, format_lines(brief, lines).encode())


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
    say(brief)  # With no lines, this only flushes the script's output.
    if not brief.get("outlasts_scripts") or why != "refused":
        with suppress(OSError):
            control = os.open(os.path.join(brief["folder"], jobfiles.CONTROL), os.O_WRONLY | os.O_NONBLOCK)
            os.write(control, jobfiles.HALTS[why])
            time.sleep(HALT_PATIENCE_S)
    os._exit(0 if why == "measured" else EXIT_NOT_RUN)


def refuse(brief: jobfiles.Brief, cause: str, way_forward: str) -> NoReturn:
    """Ends the job with 125, and with this as its reason."""
    if not brief.get("outlasts_scripts"):
        say_once(brief, "refusal", f"Stopped: {cause}.", way_forward)
        with suppress(OSError):
            jobfiles.write_json(os.path.join(brief["folder"], jobfiles.REFUSAL), f"{cause}. {way_forward}")
    else:
        say(brief, f"Stopped: {cause}.", way_forward)
    halt(brief, "refused")
