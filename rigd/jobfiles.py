"""What the daemon, a job's supervisor and its ranks tell each other, and where."""

import json
import os
from typing import TypedDict

# Files in a job's folder.
LAUNCH = "launch.json"  # from the daemon to the supervisor
CONTROL = "control"  # a FIFO: it has a reader while the supervisor lives, and any byte cancels the job
OUTCOME = "outcome.json"  # the supervisor's last act; a job that ended without one is lost
REPORT = "report.json"  # from rigd.train in rank 0
STEPS = "steps"  # from a job that is being tuned: lines of its optimizer steps so far and the monotonic time
JOB_LOG = "job.log"
SUPERVISOR_LOG = "supervisor.log"

BRIEF_VARIABLE = "RIGD_BRIEF"
STEPS_VARIABLE = "RIGD_STEPS_FILE"


def rank_log(rank: int) -> str:
    return f"rank{rank}.log"


class Rank(TypedDict):
    env: dict[str, str]  # on top of the job's
    cpus: list[int]  # empty where the card's neighbourhood is unknown


class Launch(TypedDict):
    command: list[str]
    cwd: str
    umask: int
    env: dict[str, str]
    ranks: list[Rank]
    banner: list[str]  # the first lines of the job's log
    cancel_grace_s: float


class Outcome(TypedDict):
    exit_code: int
    cancelled: bool
    reason: str
    ended_unix_s: float


class Brief(TypedDict):
    """For rigd.train, as JSON in BRIEF_VARIABLE."""

    sizing: dict[str, float | None]  # the fields of costmodel.Sizing that the user gave
    accum_in_arguments: bool  # k went into {accum}, so it must not be applied a second time
    prefix: str  # starts each line that rigd prints into the job's output
    rig: list[str]  # the cards and their slowest link, in words
    report_file: str


def write_json(path: str | os.PathLike[str], value: object) -> None:
    """Readers see the old content or the new, even after a power cut."""
    draft = f"{os.fspath(path)}.{os.getpid()}.tmp"
    with open(draft, "w") as file:
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
