"""What the daemon, a job's supervisor and its ranks tell each other, and where.

A supervisor outlives an upgrade, so a later daemon has to read what an earlier one's writes.
"""

import json
import os
from typing import Literal, TypedDict

from rigd.base.source import Source

# Files in a job's folder.
# The daemon writes the launch under a ticket's name. The supervisor takes it by renaming it to LAUNCH, and
# a daemon withdraws it by deleting it. Only one of the two can succeed, so no job starts twice.
LAUNCH = "launch.json"
CONTROL = "control"  # A FIFO that has a reader while the supervisor lives. The bytes below end the job.
OUTCOME = "outcome.json"  # The supervisor writes it last. A job that ended without one is lost.
# It is blank at the launch, so that the outcome has room on a full disk. The supervisor writes TAKEN into it,
# and later the outcome. The daemon keeps a second link to it, which tells both if the folder is deleted.
OUTCOME_DRAFT = "outcome.draft"
TAKEN = b"taken"
REPORT = "report.json"  # rigd.train writes it in rank 0.
REFUSAL = "refusal.json"  # It says why a rank stopped the job rather than train something else.
NEVER_UPDATED = "never-updated.json"  # It is there while --accum has kept the script from every update.
# A job that is being tuned writes lines of its optimizer steps so far and the monotonic time.
STEPS = "steps"
JOB_LOG = "job.log"
LOSS_CURVE = "loss.json"  # The first rank on this machine writes pairs of a step and its loss.
UNCAUGHT = "uncaught.jsonl"  # A Python process that ends with an exception appends an Uncaught.
PROCESSES = "processes.json"  # A failed job's recent pids, each with its rank or null.
# The daemon writes here how far an attached rigctl has read the job's log, and until when on the monotonic
# clock the log is to wait for it.
READER = "reader"
SUPERVISOR_LOG = "supervisor.log"
SOURCE = "source.json"  # It says which code the job started with.
TERMINAL = "terminal"  # The supervisor of an interactive job waits for rigctl on this socket.

# The daemon writes these two into CONTROL. A supervisor takes any byte that it does not know for CANCEL.
CANCEL, CTRL_C = b"c", b"i"
# A rank writes these, to have the whole job killed at once.
Halt = Literal["refused", "measured", "own_ranks"]
HALTS: dict[Halt, bytes] = {"refused": b"r", "measured": b"m", "own_ranks": b"o"}

# Nobody sends this real-time signal. That a Python catches it shows that the patch for Ctrl-C is in it.
PATCHED_SIGNAL = 61
STACK_SIGNAL = 60  # It has a rank write its stack into its heartbeat file.

OUTCOME_BYTES = 4096
LONGEST_LINE_BYTES = 2**20
NEWS_MARK = "rigd-news: "  # It starts each line that a sidecar means for its supervisor.

FOLDER_VARIABLE = "RIGD_JOB_FOLDER"  # It marks a job's processes, in case they lose their supervisor.
BRIEF_VARIABLE = "RIGD_BRIEF"
STEPS_VARIABLE = "RIGD_STEPS_FILE"
LOOPBACK_VARIABLE = "RIGD_LOOPBACK_PORT"
ALLOCATOR_VARIABLE = "RIGD_ALLOCATOR_BYTES"
STARTED_AS_VARIABLE = "RIGD_STARTED_AS"  # It names the rank that rigd started, until that joins the others.
VISIBLE_VARIABLE = "RIGD_VISIBLE_DEVICES"  # It holds CUDA_VISIBLE_DEVICES as rigd last set it.


def ticket_file(ticket: str) -> str:
    return f"ticket-{ticket}.json"


def rank_log(rank: int) -> str:
    return f"rank{rank}.log"


def observation(rank: int) -> str:
    return f"observed{rank}.json"


def heartbeat(rank: int) -> str:
    return f"heartbeat{rank}"


def is_heartbeat(name: str) -> bool:
    return name.startswith("heartbeat")


def log_part(name: str, offset: int) -> str:
    """Returns the file name of one part of a log. Each part is named by its offset in the whole log."""
    return f"{name}.{offset}" if offset else name


class RankLaunch(TypedDict):
    wrapper: list[str]  # The words that go before the command.
    env: dict[str, str]  # The variables that this rank gets on top of the job's.
    cpus: list[int]  # The CPUs nearest to the rank's card; empty if they are unknown.


class Mps(TypedDict):
    folder: str  # The folder of the MPS control daemon's pipes, if that runs.
    memory_limit: str | None  # None keeps the job away from MPS.


class Meeting(TypedDict):
    """Where the parts of a job on several machines find each other."""

    run_id: str
    names: list[str]
    position: int
    address: str  # The address of the first machine.
    listen: str  # The address that the first machine binds; empty for all of them.
    port: int
    patience_s: float  # How long to wait for the other parts.
    offer: object  # What this part tells the others about itself.


class Tracking(TypedDict):
    job_id: int
    run_name: str
    socket: str
    tensorboard: str | None
    mlflow: bool


class _LaunchOptions(TypedDict, total=False):
    users_env: dict[str, str]  # `env` without what rigd has added.
    interactive: bool
    keeps_output: bool  # False for a shell whose screen is not to be stored.
    may_start_containers: bool
    card_uuids: list[str]
    other_cards: list[str]  # The device nodes of the rig's other cards.
    unconfined_env: dict[str, str]  # It overrides `env` if the job turns out to have access to those.
    source: Source | None  # The job's code as it was at its submission.
    source_file: str | None


class Launch(_LaunchOptions):
    command: list[str]
    cwd: str
    umask: int
    env: dict[str, str]
    ranks: list[RankLaunch]
    prefix: str  # It starts each line that rigd prints into the job's output.
    banner: list[str]  # The first lines of the job's log.
    cancel_grace_s: float
    time_limit_s: float | None
    memory_bytes: int | None
    log_limit_bytes: int
    mps: Mps | None
    first_rank: int
    python: str | None  # The Python that runs the sidecars.
    meeting: Meeting | None
    tracking: Tracking | None


class Uncaught(TypedDict):
    rank: int | None
    started_monotonic_s: float
    failed_monotonic_s: float
    error: str


Stop = Literal["cancelled", "timed_out", "interrupted"]
Shortage = Literal["host", "limit"]  # which memory has run out: the host's, or what a cgroup may use


class _OutcomeDetails(TypedDict, total=False):
    halt: Halt
    failed_rank: int | None
    lacked_rank: bool  # True if the command failed over a missing RANK or WORLD_SIZE.
    out_of_memory: Shortage  # Set if the job's cgroup counts a process that the kernel has killed.
    ctrl_c: bool
    ended_monotonic_s: float
    unlogged_bytes: int
    peer_stopped: bool  # True in a verdict if the job's part on another machine was stopped in good order.


class Outcome(_OutcomeDetails):
    exit_code: int
    stop: Stop | None  # None if the job ended by itself.
    reason: str
    error: str | None  # An exception from the job's output, which only its user may see.
    ended_unix_s: float


def outcome(exit_code: int, reason: str, stop: Stop | None = None, error: str | None = None) -> Outcome:
    return Outcome(exit_code=exit_code, stop=stop, reason=reason, error=error, ended_unix_s=0)


Parallelism = Literal["ddp", "helper", "single", "fsdp", "model_parallel", "offload", "manual", "copies"]


class _BriefOptions(TypedDict, total=False):
    outlasts_scripts: bool  # True in a shell or a service, which no single script's trouble may end.
    keep_gathered_bytes: int | None  # The most that each card keeps of a sharded model. None has no bound.


class Brief(_BriefOptions):
    """What rigd's code inside a rank is told about its job, as JSON in BRIEF_VARIABLE."""

    sizing: dict[str, float | None]  # The fields of `Sizing` that the user gave.
    filled_accum: int | None  # The value that went into {accum}. k must then not be applied a second time.
    kept: tuple[int, int | None] | None  # The micro-batches and the samples in a step of an earlier attempt.
    kept_grows: bool  # True if that attempt's k followed the noise from that step on.
    kept_gain: float | None  # What a framework's learning rate followed in that attempt.
    prefix: str
    rig: list[str]  # The cards and their slowest link, in words.
    folder: str
    ranks: int  # How many ranks rigd started.
    cards: int  # How many cards the job has on all its rigs.
    card_numbers: list[str]  # The cards as CUDA numbers them inside the job; empty under another scheduler.
    driver_version: str | None
    observe: bool
    stall_s: float
    accumulate: bool  # True if rigd accumulates gradients for an unedited script.
    settled: tuple[int, str] | None  # k and the reason for it, if an earlier run has decided them.
    foreseen: tuple[float, float] | None  # The efficiency and step time that are predicted for that k.
    how_to_size: str  # The next step for a user whose framework or {accum} could not be sized.
    measure: bool  # True under `rigctl plan --measure`: the ranks halt the job after a few steps.
    fix_sync: bool
    compress: str | None
    fast: bool  # True to turn on whichever of those two is safe for the script.
    noise_scale: float | None  # The gradient's noise in an earlier run, in micro-batches.
    trace_folder: str | None
    mark_ranges: bool


def write_json(path: str | os.PathLike[str], value: object, durable: bool = True) -> None:
    """Replaces a file in one step, so that readers see the old content or the new.

    With `durable`, that holds even after a power cut.
    """
    draft = f"{os.fspath(path)}.{os.getpid()}.tmp"
    with open(draft, "w") as file:
        json.dump(value, file)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(draft, path)
