"""Jobs: what a user asks for, and what became of it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from rigd.base import placeholders, text
from rigd.costmodel import methods
from rigd.costmodel.batchplan import Measured, Plan, Sizing
from rigd.costmodel.methods import Compress
from rigd.costmodel.steptime import Timing
from rigd.model.multirig import Batch, Seat, Word
from rigd.model.tuning import Setpoint, TuneSettings, Tuning
from rigd.model.values import PowerLimit
from rigd.runtime.jobfiles import Parallelism
from rigd.runtime.reports import TotalSource

JobState = Literal["queued", "held", "running", "succeeded", "failed", "cancelled", "timed_out", "lost"]
Kind = Literal["batch", "service", "shell"]
Launcher = Literal["ddp", "none"]
OnStall = Literal["keep", "fail"]

ClockMhz = Annotated[int, Meta(ge=300, le=4000)]
Priority = Annotated[int, Meta(ge=-1000, le=1000)]
TimeLimit = Annotated[float, Meta(gt=0, le=1e9)]
JobId = Annotated[int, Meta(ge=1, lt=10**18)]
Token = Annotated[str, Meta(pattern="^[0-9A-Za-z_-]{1,64}$")]
Bytes = Annotated[int, Meta(ge=1, le=2**50)]
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{1,64}\Z")]


class Caller(Struct, frozen=True):
    uid: int
    gid: int
    name: str
    groups: tuple[int, ...] = ()


class Trackers(Struct, frozen=True, forbid_unknown_fields=True):
    socket: str  # The path of the daemon's socket, as the job can reach it.
    tensorboard: str | None = None  # The folder for TensorBoard's runs.
    mlflow: bool = False


class Source(Struct, frozen=True):
    """A job's code at one moment, as rigd/base/source.py takes it."""

    script_sha256: Digest | None = None
    commit: Digest | None = None
    is_dirty: bool | None = None
    changes_sha256: Digest | None = None


class Request(Struct, frozen=True, forbid_unknown_fields=True):
    """A job to run or to plan. Its strings may hold bytes that are not UTF-8, as surrogate escapes."""

    gpus: str = "1"
    launcher: Launcher = "ddp"
    command: tuple[str, ...] = ()
    script: str | None = None  # The script's absolute path, under which its measurements are kept.
    uses_helper: bool = False  # True if the script was seen to import rigd.train.
    cwd: str = "/"
    env: dict[str, str] = {}
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    sizing: Sizing = Sizing()
    # Shows whether the script has changed since it was measured.
    script_digest: Annotated[str, Meta(max_length=64)] | None = None
    accumulate: bool = False  # True to accumulate gradients for a script that does not do so itself.
    observe: bool = True
    measure: bool = False  # True to stop the script after a few steps, which then size its later runs.
    fix_sync: bool = False
    compress: Compress | None = None
    fast: bool = False  # True to turn on whichever of those two is safe for the script.
    # The spare memory in which --fast may keep blocks of a sharded model. None leaves that to rigd.
    keep_gathered_bytes: Annotated[int, Meta(ge=0, le=2**50)] | None = None
    profile: bool = False
    wrap: tuple[str, ...] = ()
    params: Annotated[int, Meta(ge=1, le=10**15)] | None = None
    micro_ms: Annotated[float, Meta(ge=0.001, le=1e9)] | None = None
    power: str | float | None = None  # A power limit, or "auto" for the tuned one.
    clock_mhz: ClockMhz | None = None
    tune: TuneSettings | None = None  # If set, rigd steps the cap while the job runs, and then stops it.
    name: Annotated[str, Meta(max_length=200)] | None = None
    full_name: Annotated[str, Meta(max_length=200)] | None = None  # As in `Job`.
    priority: Priority = 0
    after: Annotated[tuple[JobId, ...], Meta(max_length=1000)] = ()
    hold: bool = False  # True to submit the job in the state "held".
    time_limit_s: TimeLimit | None = None
    retries: Annotated[int, Meta(ge=0, le=100)] = 0
    min_vram_bytes: Bytes | None = None
    share_bytes: Bytes | None = None  # The memory that --share reserves on each card.
    memory_bytes: Bytes | None = None  # The host memory that --mem reserves.
    card_ids: Literal["uuid", "index"] = "uuid"  # How CUDA_VISIBLE_DEVICES names the cards.
    sweep: dict[str, tuple[str, ...]] = {}  # Values by name. Each combination of them becomes a job.
    python: str | None = None  # The job's own Python, for its trackers, its rendezvous and the check of NCCL.
    trackers: Trackers | None = None
    # If set, this is one part of a job that spans these rigs.
    hosts: Annotated[tuple[Word, ...], Meta(max_length=256)] = ()
    attached: bool = False  # True if rigctl follows the output, so that the log must not drop what is unread.
    token: Token | None = None  # A request that repeats an earlier token makes no new job.
    kind: Kind = "batch"
    preemptible: bool = False  # True for a service that steps aside for jobs that need its cards.
    interactive: bool = False  # True if the job waits for a terminal, which rank 0 then has.
    logs_screen: bool = False  # True to store what a shell shows.
    may_start_containers: bool = False  # True to end the containers that it starts when it ends.
    source: Source | None = None
    source_file: str | None = None  # The script that `source` has the hash of.
    now: bool = False  # True to start even while a schedule starts no jobs.
    start_at_unix_s: Annotated[float, Meta(ge=0, le=2**35)] | None = None  # The job starts no sooner.
    on_stall: OnStall = "keep"

    def __post_init__(self) -> None:
        if any("\0" in word for word in (*self.command, *self.wrap, self.cwd, *self.env, *self.env.values())):
            raise ValueError("a command, folder or variable holds a NUL character")

    @property
    def arguments(self) -> tuple[str, ...]:
        """Returns the command without its interpreter, which `plan` need not know."""
        return self.command[1:]

    @property
    def is_driven(self) -> bool:
        """Returns True if rigd accumulates for an unedited script, and the script does not apply k."""
        return self.accumulate and not (self.fills_accum or self.uses_helper)

    @property
    def compression(self) -> Compress | None:
        return methods.resolve(self.compress, self.fast)

    @property
    def size_bytes(self) -> int:
        """Estimates the memory that the request takes."""
        words = (*self.command, *self.wrap, self.cwd, self.script or "", *self.env, *self.env.values())
        return sum(map(len, words)) + 64 * len(words)

    @property
    def subject(self) -> tuple[str, ...]:
        """Returns the key under which a tuned cap is kept: the script, or else the folder and command."""
        return (self.script,) if self.script else (self.cwd, *self.command)

    @property
    def fills_accum(self) -> bool:
        return "accum" in placeholders.names(self.command)


class Want(Struct, frozen=True):
    """What a job needs to start.

    It asks for `count` cards, or for those in `uuids`, or with neither for all usable ones, unless it
    needs none.
    """

    count: int | None = None
    uuids: tuple[str, ...] = ()
    min_vram_bytes: int | None = None
    share_bytes: int | None = None
    memory_bytes: int | None = None
    time_limit_s: float | None = None
    takes_free: bool = False  # True to take all cards that are free, once there are `count`.
    kind: Kind = "batch"
    preemptible: bool = False
    member_uid: int | None = None  # It is set for a user who is no admin, and so has the limits of [access].
    earlier_gpus: tuple[str, ...] = ()  # The bus addresses of the cards that a service last ran on.
    no_cards: bool = False

    @property
    def all(self) -> bool:
        return not (self.count or self.uuids or self.no_cards)


class Order(Struct, frozen=True):
    """All that it takes to start a job. It is private, since the environment may hold secrets."""

    caller: Caller
    request: Request
    want: Want
    tuned: Setpoint | None = None  # What `--power auto` stood for at submission.
    kept: Batch | None = None  # The batch of an earlier attempt, which this one keeps.
    notes: tuple[str, ...] = ()  # Lines that tell the user what a retry has changed.
    # The id of the newest job when its user queued this one again, behind which it waits. With None, its own
    # id is its place in the queue.
    behind: int | None = None
    seat: Seat | None = None  # Set for a part of a job on several rigs, once all have offered cards.
    was_cut_short: bool = False  # True if the machine went down during a service's last attempt.
    is_crash_reported: bool = False  # True once a service's present series of short runs has had its alert.

    @property
    def spans_machines(self) -> bool:
        return bool(self.seat and len(self.seat.offers) > 1)

    @property
    def limit(self) -> tuple[PowerLimit | Setpoint | None, str]:
        """Returns the job's own cap, and the option that it comes from."""
        if self.tuned:
            return self.tuned, "--power auto"
        return PowerLimit(self.request.power) if self.request.power else None, "--power"


class Observed(Struct, frozen=True):
    """What rigd saw of an unedited script.

    A step is an optimizer step, and the times are those of a usual one.
    """

    layout: Parallelism
    framework: str | None
    ranks: int
    steps: int
    step_s: float
    passes: int
    syncs: int
    gradient_bytes: int
    lost_s: float | None  # The time that a step loses to all-reduce, or without DDP spends in collectives.
    slowest_rank: int | None
    slowest_ratio: float | None  # The slowest rank's time over the fastest rank's.
    sent_bytes: int | None = None  # What a rank sends in a step, counted for a script without DDP.


class Stall(Struct, frozen=True):
    since_unix_s: float
    stacks: dict[str, str | None]  # Each rank's Python stack, by rank.
    summary: str | None = (
        None  # Who waits for whom, and where. It names the script's functions, so it is private.
    )
    culprits: tuple[int, ...] = ()  # The ranks that the others wait for.
    is_total: bool = False  # True if no rank is doing anything.
    is_uneven: bool = False  # True if some ranks have left the training loop before the others.

    @property
    def blame(self) -> str:
        """Returns what any user may know of the cause, as the end of a sentence."""
        return f", waiting for {text.numbered('rank', self.culprits)}" if self.culprits else ""


class Progress(Struct, frozen=True):
    """How far a job has come. A step is one of the script's own optimizer steps."""

    step: int | None = None
    total: int | None = None
    total_source: TotalSource | None = None
    loss: float | None = None  # That of the latest step, as a mean over the ranks. None while it is NaN.
    eta_s: float | None = None  # The time left, while the job is making steps.
    nan_step: int | None = None  # Set while the run has gone NaN, to the step at which it did.


class Attempt(Struct, frozen=True):
    """A job's earlier run."""

    attempt: int
    exit_code: int | None
    reason: str | None
    gpus: tuple[str, ...]
    started_unix_s: float | None
    ended_unix_s: float | None
    error: str | None = None  # As in `Job`.


class Job(Struct, frozen=True, kw_only=True):
    id: int
    state: JobState = "queued"
    kind: Kind = "batch"
    name: str
    full_name: str | None = None  # The name with a sweep's values, which only its user sees.
    user: str
    uid: int
    command: tuple[str, ...] | None
    cwd: str | None
    gpus: tuple[str, ...] = ()  # The cards' bus addresses.
    gpu_indices: tuple[int, ...] = ()  # The cards' indices when the job started.
    ranks: int | None = None
    first_rank: int = 0
    hosts: tuple[str, ...] = ()
    exit_code: int | None = None
    reason: str | None = None
    error: str | None = None  # An exception from the job's output, so only its user sees it.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # What has gone wrong without ending the job.
    cancelling: bool = False
    fault: str | None = None  # Why rigd is stopping the job: the failure of a card, or a stall.
    stopped_for_stall: bool = False
    preemptible: bool = False
    stepping_aside_for: int | None = None  # The job for which rigd is stopping this service.
    restarts: int = 0  # So often a service has been started again since it last ran for long.
    interactive: bool = False
    terminal_folder: str | None = None  # Its supervisor waits for the terminal in this folder.
    idle_s: float | None = None  # It is set once the cards of a shell or a service have long been idle.
    source_submitted: Source | None = None
    source_started: Source | None = None
    package: str | None = None  # The name of the copy of rigd that it runs on.
    attempt: int = 1
    earlier: tuple[Attempt, ...] = ()  # Of a service there are only the latest.
    retries_left: int = 0
    priority: int = 0
    after: tuple[int, ...] = ()
    start_at_unix_s: float | None = None
    expected_start_unix_s: float | None = None  # An estimate, while the job is queued.
    on_stall: OnStall = "keep"
    time_limit_s: float | None = None
    share_bytes: int | None = None
    memory_bytes: int | None = None
    ports: tuple[int, ...] = ()
    unit: str | None = None  # The name of its systemd service.
    power: str | None = None
    clock_mhz: int | None = None
    tuning: Tuning | None = None
    plan: Plan = Plan()
    micro_batches: int | None = None  # The micro-batches in one optimizer step, over all ranks.
    measured: Measured | None = None
    measuring: bool = False  # True for a job of `rigctl plan --measure`.
    fast_speedup: float | None = None  # An iteration's measured time without --fast, over its time with it.
    observed: Observed | None = None
    advice: tuple[str, ...] = ()
    suggested_launcher: Launcher | None = None  # Set if the job failed for want of this --launcher.
    stall: Stall | None = None
    progress: Progress = Progress()
    energy_j: float | None = None
    energy_complete: bool = True  # False if some of the energy went unmeasured.
    metered_unix_s: float | None = None  # The time up to which `energy_j` counts.
    unlogged_bytes: int = 0  # So much of its output could not be written.
    cost: float | None = None
    currency: str = ""
    submitted_unix_s: float
    started_unix_s: float | None = None
    ended_unix_s: float | None = None
    # These three go by the monotonic clock, which setting the date does not move.
    run_s: float | None = None
    started_monotonic_s: float | None = None
    metered_monotonic_s: float | None = None

    @property
    def has_run(self) -> bool:
        return self.started_unix_s is not None or bool(self.earlier)

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "held", "running")

    @property
    def has_private_parts(self) -> bool:
        return bool(self.error or self.full_name or any(each.error for each in self.earlier))

    def in_full(self) -> "Job":
        """Returns the job as its own user sees it, with its whole name and with each error in its reason."""
        if not self.has_private_parts:
            return self
        reason, last = self.reason, self.earlier[-1] if self.earlier else None
        if self.error:
            reason = self._with_error(reason, self.error)
        elif last and last.error and last.reason and reason and reason.endswith(last.reason):
            reason = self._with_error(reason, last.error)  # It is a service that waits to start again.
        earlier = tuple(
            replace(each, reason=self._with_error(each.reason, each.error)) if each.error else each
            for each in self.earlier
        )
        return replace(self, name=self.full_name or self.name, reason=reason, earlier=earlier)

    def _with_error(self, reason: str | None, error: str) -> str:
        # torch's own message says that the card has plenty free, and knows nothing of the share.
        if self.share_bytes and error.partition(":")[0].endswith("OutOfMemoryError"):
            reason = f"{reason}, and may need a larger --share than {text.gib(self.share_bytes)}"
        return f"{reason}: {error}"

    def for_others(self) -> "Job":
        """Returns the job as other users see it, without the arguments and output that may hold secrets."""
        stall = self.stall and replace(self.stall, stacks={}, summary=None)
        earlier = tuple(replace(each, error=None) for each in self.earlier)
        private = dict.fromkeys(
            ("full_name", "command", "cwd", "error", "source_submitted", "source_started")
        )
        return replace(self, stall=stall, earlier=earlier, **private)


class Profile(Struct, frozen=True):
    """What a job measured, kept for later plans."""

    job_id: int
    measured_unix_s: float
    script: str | None
    arguments: tuple[str, ...]
    gpus: tuple[str, ...]
    link_busbw_gb_per_s: float | None  # What the link rates predicted for those cards at the time.
    micro_batch: int | None
    timing: Timing
    script_digest: str | None = None
    sizing: Sizing | None = None  # The sizing for which an unedited script was given `accum`.
    accum: int | None = None  # The k that it was given.
    k_is_set_once: bool = False  # True if a framework or {accum} took k, so that it could not change.
    finished: bool = False  # True if the job ran to its end, so that no later one resumes it.
    hosts: tuple[str, ...] = ()  # Set if the job spanned these rigs, and `timing` includes their network.
    network_gb_per_s: float | None = None  # That network's speed at the time.


class Forecast(Struct, frozen=True):
    """The answer of `rigctl plan`."""

    gpus: tuple[str, ...]
    accum: int | float | None
    global_batch: int | None
    efficiency: float | None
    step_s: float | None
    busbw_gb_per_s: float | None
    busbw_source: Literal["link_rates", "measured"] | None
    reasons: tuple[str, ...]
    accum_argument: int | None
    accum_reason: str | None
    compress: str | None = None
    host_buffer: bool = False
    noise_scale: float | None = None  # The gradient's noise in an earlier run, in micro-batches.
    awaits_noise: bool = False  # True if `accum` is only what the links need, and the noise may permit less.
    unsized: bool = False  # True if {accum} is 1 for want of an earlier run to go by.
