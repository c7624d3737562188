"""What the daemon, a job's supervisor and its ranks tell each other, and where.

A supervisor outlives an upgrade, so a later daemon has to read what an earlier one's writes.
"""

import json
import os
from typing import Literal, TypedDict

# Files in a job's folder.
# The daemon writes the launch under a ticket's name. The supervisor takes it by renaming it to LAUNCH, and
# a daemon withdraws it by deleting it. Only one of the two can succeed, so no job starts twice.
LAUNCH = "launch.json"
CONTROL = "control"  # a FIFO that has a reader while the supervisor lives; the bytes below end the job
OUTCOME = "outcome.json"  # the supervisor's last act; a job that ended without one is lost
OUTCOME_DRAFT = "outcome.draft"  # written at the launch, so that the outcome has room on a full disk
REPORT = "report.json"  # from rigd.train in rank 0
REFUSAL = "refusal.json"  # why a rank stopped the job rather than train something else
NEVER_UPDATED = "never-updated.json"  # It is there while --accum has kept the script from every update.
JOURNAL = "journal"  # what a measuring run has done to the user's files
SAVED = "saved"  # a folder with copies of what it has overwritten or removed
STEPS = "steps"  # from a job that is being tuned: lines of its optimizer steps so far and the monotonic time
JOB_LOG = "job.log"
SUPERVISOR_LOG = "supervisor.log"

# The daemon writes these two into CONTROL. A supervisor takes any byte that it does not know for CANCEL.
CANCEL, CTRL_C = b"c", b"i"
# A rank writes these, to have the whole job killed at once.
Halt = Literal["refused", "measured", "own_ranks"]
HALTS: dict[Halt, bytes] = {"refused": b"r", "measured": b"m", "own_ranks": b"o"}

# Nobody sends this real-time signal. That a Python catches it shows that the hook for Ctrl-C is in it.
HOOKED_SIGNAL = 61

OUTCOME_BYTES = 4096
LONGEST_LINE_BYTES = 2**20
NEWS_MARK = "rigd-news: "  # starts what a sidecar says to its supervisor

FOLDER_VARIABLE = "RIGD_JOB_FOLDER"  # marks a job's processes, should they lose their supervisor
BRIEF_VARIABLE = "RIGD_BRIEF"
STEPS_VARIABLE = "RIGD_STEPS_FILE"
LOOPBACK_VARIABLE = "RIGD_LOOPBACK_PORT"
ALLOCATOR_VARIABLE = "RIGD_ALLOCATOR_BYTES"
JOURNAL_VARIABLE = "RIGD_JOURNAL"  # the job's folder, where the job may turn out to be a measuring run
STARTED_AS_VARIABLE = "RIGD_STARTED_AS"  # the rank that rigd started, until it has joined the others
VISIBLE_VARIABLE = "RIGD_VISIBLE_DEVICES"  # CUDA_VISIBLE_DEVICES, as rigd last set it


def ticket_file(ticket: str) -> str:
    return f"ticket-{ticket}.json"


def rank_log(rank: int) -> str:
    return f"rank{rank}.log"


def observation(rank: int) -> str:
    return f"observed{rank}.json"


def log_part(name: str, offset: int) -> str:
    """A log is kept in parts, each named by where it starts in the whole."""
    return f"{name}.{offset}" if offset else name


class RankLaunch(TypedDict):
    wrapper: list[str]  # goes before the command
    env: dict[str, str]  # on top of the job's
    cpus: list[int]  # empty where the card's neighbourhood is unknown


class Mps(TypedDict):
    folder: str  # of the control daemon's pipes, if it runs
    memory_limit: str | None  # None keeps the job away from it


class Meeting(TypedDict):
    """Where the parts of a job on several machines find each other."""

    run_id: str
    names: list[str]
    position: int
    address: str  # of the first machine
    listen: str  # the address that it binds; empty for all
    port: int
    patience_s: float
    offer: object  # for the other parts


class Tracking(TypedDict):
    job_id: int
    run_name: str
    socket: str
    tensorboard: str | None
    mlflow: bool


class Launch(TypedDict):
    command: list[str]
    cwd: str
    umask: int
    env: dict[str, str]
    ranks: list[RankLaunch]
    prefix: str  # starts each line that rigd prints into the job's output
    banner: list[str]  # the first lines of the job's log
    cancel_grace_s: float
    time_limit_s: float | None
    memory_bytes: int | None
    log_limit_bytes: int
    mps: Mps | None
    first_rank: int
    python: str | None  # for the sidecars
    meeting: Meeting | None
    tracking: Tracking | None


Stop = Literal["cancelled", "timed_out", "interrupted"]


class _OutcomeDetails(TypedDict, total=False):
    halt: Halt
    ctrl_c: bool


class Outcome(_OutcomeDetails):
    exit_code: int
    stop: Stop | None  # None where the job ended by itself
    reason: str
    error: str | None  # from the job's output, and so for its user alone
    ended_unix_s: float


def outcome(exit_code: int, reason: str, stop: Stop | None = None, error: str | None = None) -> Outcome:
    return Outcome(exit_code=exit_code, stop=stop, reason=reason, error=error, ended_unix_s=0)


Parallelism = Literal["ddp", "helper", "single", "fsdp", "model_parallel", "offload", "manual", "copies"]


class Brief(TypedDict):
    """For rigd.train and the hooks, as JSON in BRIEF_VARIABLE."""

    sizing: dict[str, float | None]  # the fields of costmodel.Sizing that the user gave
    filled_accum: int | None  # what went into {accum}; k must then not be applied a second time
    kept: tuple[int, int | None] | None  # a step of an earlier attempt, in micro-batches and in samples
    prefix: str
    rig: list[str]  # the cards and their slowest link, in words
    folder: str
    ranks: int  # that rigd started
    cards: int  # on all its rigs
    card_numbers: list[str]  # as CUDA counts them inside the job; empty under another scheduler
    driver_version: str | None
    observe: bool
    stall_s: float
    accumulate: bool  # in an unedited script
    settled: tuple[int, str] | None  # its k and why, where an earlier run has decided that
    foreseen: tuple[float, float] | None  # the efficiency and step time that go with it
    measuring: bool  # the job ends in its first step
    fix_sync: bool
    compress: str | None
    trace_folder: str | None
    mark_ranges: bool


def write_json(path: str | os.PathLike[str], value: object, durable: bool = True) -> None:
    """Readers see the old content or the new, and if it is durable even after a power cut."""
    draft = f"{os.fspath(path)}.{os.getpid()}.tmp"
    with open(draft, "w") as file:
        json.dump(value, file)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(draft, path)
