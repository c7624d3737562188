"""Jobs: what a user asks for, and what became of it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from rigd.costmodel.methods import Method
from rigd.costmodel.steptime import Measured, Plan, Sizing, Timing
from rigd.model.multirig import Batch, Seat, Word
from rigd.model.tuning import Setpoint, TuneSettings, Tuning
from rigd.model.values import PowerLimit
from rigd.runtime.jobfiles import Parallelism

JobState = Literal["queued", "held", "running", "succeeded", "failed", "cancelled", "timed_out", "lost"]

ClockMhz = Annotated[int, Meta(ge=300, le=4000)]
Priority = Annotated[int, Meta(ge=-1000, le=1000)]
TimeLimit = Annotated[float, Meta(gt=0, le=1e9)]
JobId = Annotated[int, Meta(ge=1, lt=10**18)]
Token = Annotated[str, Meta(pattern="^[0-9A-Za-z_-]{1,64}$")]
Bytes = Annotated[int, Meta(ge=1, le=2**50)]


class Caller(Struct, frozen=True):
    uid: int
    gid: int
    name: str
    groups: tuple[int, ...] = ()


class Trackers(Struct, frozen=True, forbid_unknown_fields=True):
    socket: str  # the daemon's, as the job can reach it
    tensorboard: str | None = None  # a folder
    mlflow: bool = False


class Request(Struct, frozen=True, forbid_unknown_fields=True):
    """A job to run or to plan. Its strings may hold bytes that are not UTF-8, as surrogate escapes."""

    gpus: str = "1"
    launcher: Literal["ddp", "none"] = "ddp"
    command: tuple[str, ...] = ()
    script: str | None = None  # an absolute path; measurements are remembered under it
    uses_helper: bool = False  # the script was seen to import rigd.train
    cwd: str = "/"
    env: dict[str, str] = {}
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    sizing: Sizing = Sizing()
    script_digest: Annotated[str, Meta(max_length=64)] | None = None  # does a measurement still hold?
    accumulate: bool = False  # in a script that does not ask for it itself
    observe: bool = True
    fix_sync: bool = False
    compress: Method | None = None
    profile: bool = False
    wrap: tuple[str, ...] = ()
    params: Annotated[int, Meta(ge=1, le=10**15)] | None = None
    micro_ms: Annotated[float, Meta(ge=0.001, le=1e9)] | None = None
    power: str | float | None = None  # a limit, or "auto"
    clock_mhz: ClockMhz | None = None
    tune: TuneSettings | None = None  # step the cap while it runs, then stop it
    name: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    priority: Priority = 0
    after: Annotated[tuple[JobId, ...], Meta(max_length=1000)] = ()
    hold: bool = False
    time_limit_s: TimeLimit | None = None
    retries: Annotated[int, Meta(ge=0, le=100)] = 0
    min_vram_bytes: Bytes | None = None
    share_bytes: Bytes | None = None  # of each card's memory
    memory_bytes: Bytes | None = None  # of the host's
    card_ids: Literal["uuid", "index"] = "uuid"  # in CUDA_VISIBLE_DEVICES
    sweep: dict[str, tuple[str, ...]] = {}  # a job for each combination
    python: str | None = None  # the job's own, which trackers and a job on several rigs need
    trackers: Trackers | None = None
    hosts: Annotated[tuple[Word, ...], Meta(max_length=256)] = ()  # it is a part of a job on these rigs
    token: Token | None = None  # sent again, it makes no new job

    def __post_init__(self) -> None:
        if any("\0" in word for word in (*self.command, *self.wrap, self.cwd, *self.env, *self.env.values())):
            raise ValueError("a command, folder or variable holds a NUL character")

    @property
    def arguments(self) -> tuple[str, ...]:
        """The command without its interpreter, which `plan` need not know."""
        return self.command[1:]

    @property
    def is_driven(self) -> bool:
        """Whether the hooks apply k."""
        return self.accumulate and not (self.fills_accum or self.uses_helper)

    @property
    def size_bytes(self) -> int:
        """Roughly."""
        words = (*self.command, *self.wrap, self.cwd, self.script or "", *self.env, *self.env.values())
        return sum(map(len, words)) + 64 * len(words)

    @property
    def subject(self) -> tuple[str, ...]:
        """What a tuned cap is kept under."""
        return (self.script,) if self.script else (self.cwd, *self.command)

    @property
    def fills_accum(self) -> bool:
        return any("{accum}" in word for word in self.command)


class Want(Struct, frozen=True):
    """What a job needs to start. Its cards are a number, these, or with neither, all usable ones."""

    count: int | None = None
    uuids: tuple[str, ...] = ()
    min_vram_bytes: int | None = None
    share_bytes: int | None = None
    memory_bytes: int | None = None
    time_limit_s: float | None = None

    @property
    def all(self) -> bool:
        return not (self.count or self.uuids)


class Order(Struct, frozen=True):
    """All that it takes to start a job. Private: the environment may hold secrets."""

    caller: Caller
    request: Request
    want: Want
    tuned: Setpoint | None = None  # what `--power auto` stood for at submission
    kept: Batch | None = None
    notes: tuple[str, ...] = ()  # on what a retry has changed
    measured: bool = False  # it has had its measuring run
    behind: int | None = None  # the latest job when its user queued it again; otherwise its id is its place
    seat: Seat | None = None  # of a part, once all its rigs have offered cards
    timing: Timing | None = None  # from a part's measuring run

    @property
    def limit(self) -> tuple[PowerLimit | Setpoint | None, str]:
        """The job's own cap, and where it comes from."""
        if self.tuned:
            return self.tuned, "--power auto"
        return PowerLimit(self.request.power) if self.request.power else None, "--power"


class Observed(Struct, frozen=True):
    """Of an unedited script. A step is an optimizer step, and the times are those of a usual one."""

    layout: Parallelism
    framework: str | None
    ranks: int
    steps: int
    step_s: float
    passes: int
    syncs: int
    gradient_bytes: int
    lost_s: float | None  # to all-reduce
    slowest_rank: int | None
    slowest_ratio: float | None  # against the fastest


class Stall(Struct, frozen=True):
    since_unix_s: float
    stacks: dict[str, str | None]  # by rank


class Attempt(Struct, frozen=True):
    """A job's earlier run."""

    attempt: int
    exit_code: int | None
    reason: str | None
    gpus: tuple[str, ...]
    started_unix_s: float | None
    ended_unix_s: float | None


class Job(Struct, frozen=True, kw_only=True):
    id: int
    state: JobState = "queued"
    name: str
    user: str
    uid: int
    command: tuple[str, ...] | None
    cwd: str | None
    gpus: tuple[str, ...] = ()
    gpu_indices: tuple[int, ...] = ()  # as they were when it started
    ranks: int | None = None
    first_rank: int = 0
    hosts: tuple[str, ...] = ()
    exit_code: int | None = None
    reason: str | None = None
    error: str | None = None  # from its output, so only its user sees it
    notes: tuple[str, ...] = ()
    cancelling: bool = False
    fault: str | None = None  # of a card, for which rigd stops the job
    attempt: int = 1
    earlier: tuple[Attempt, ...] = ()
    retries_left: int = 0
    priority: int = 0
    after: tuple[int, ...] = ()
    time_limit_s: float | None = None
    share_bytes: int | None = None
    memory_bytes: int | None = None
    ports: tuple[int, ...] = ()
    unit: str | None = None  # its systemd service
    power: str | None = None
    clock_mhz: int | None = None
    tuning: Tuning | None = None
    plan: Plan = Plan()
    micro_batches: int | None = None  # in a step, over all ranks
    measured: Measured | None = None
    measuring: bool = False  # this attempt only measures
    observed: Observed | None = None
    advice: tuple[str, ...] = ()
    stall: Stall | None = None
    energy_j: float | None = None
    energy_complete: bool = True  # else some of it went unmeasured
    metered_unix_s: float | None = None
    cost: float | None = None
    currency: str = ""
    submitted_unix_s: float
    started_unix_s: float | None = None
    ended_unix_s: float | None = None

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "held", "running")

    def in_full(self) -> "Job":
        return replace(self, reason=f"{self.reason}: {self.error}") if self.error else self

    def for_others(self) -> "Job":
        """Arguments can hold secrets, as output can."""
        return replace(
            self, command=None, cwd=None, error=None, stall=self.stall and Stall(self.stall.since_unix_s, {})
        )


class Profile(Struct, frozen=True):
    """What a job measured, kept for later plans."""

    job_id: int
    measured_unix_s: float
    script: str | None
    arguments: tuple[str, ...]
    gpus: tuple[str, ...]
    link_busbw_gb_per_s: float | None  # what the link rates promised for those cards at the time
    micro_batch: int | None
    timing: Timing
    script_digest: str | None = None
    sizing: Sizing | None = None  # with which an unedited script was given...
    accum: int | None = None  # ...this k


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
