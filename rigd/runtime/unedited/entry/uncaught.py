"""Leaves a record of the exception that ends a Python process of the job.

A launcher above the ranks mixes or hides their output, and then fails with an error of its own. The records
tell the supervisor which rank failed first, and why.
"""

import atexit
import os
import sys
import time

# The names under which torchrun and its relatives, Open MPI, MPICH, Horovod and srun give a rank its number.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK", "SLURM_PROCID")
MOST_BYTES = 2**20


def attach() -> None:
    atexit.register(_record, time.monotonic())


def _record(started_at: float) -> None:
    if isinstance(error := getattr(sys, "last_value", None), Exception):
        try:  # noqa: SIM105 (most processes never come here, and start sooner without the imports)
            _append(error, started_at)
        except Exception:
            pass


def _find_rank() -> int | None:
    """A helper that a rank has started inherits its number, and may fail without harm."""
    from rigd.base import procfs

    if not (name := next((each for each in RANK_VARIABLES if os.environ.get(each, "").isdecimal()), None)):
        return None
    variable, parent = f"{name}={os.environ[name]}".encode(), procfs.read(os.getppid())
    while parent and variable in procfs.contents(parent.pid, "environ").split(b"\0"):
        if os.path.basename(procfs.executable(parent.pid)).startswith("python"):
            return None
        parent = procfs.read(parent.parent_pid)
    return int(os.environ[name])


def _append(error: Exception, started_at: float) -> None:
    import json
    import traceback

    from rigd.runtime import errortext, jobfiles

    printed = "".join(traceback.format_exception(error))
    record = jobfiles.Uncaught(
        rank=_find_rank(),
        started_monotonic_s=started_at,
        failed_monotonic_s=time.monotonic(),
        error=errortext.exceptions(f"{errortext.TRACEBACK}\n{printed}")[-1].error,
    )
    # The supervisor makes the file, unless the job's output is not to be stored.
    file = os.open(
        os.path.join(os.environ[jobfiles.FOLDER_VARIABLE], jobfiles.UNCAUGHT), os.O_WRONLY | os.O_APPEND
    )
    if os.fstat(file).st_size > MOST_BYTES:
        os.ftruncate(file, 0)
    os.write(file, f"{json.dumps(record)}\n".encode())
