"""Runs of the probes, and their stored results."""

from typing import Literal

from msgspec import Struct

from rigd.model.links import Allreduce, LinkResult, Sharing

# bench measures links and then all-reduce. links measures only those, as `health --load` does.
# nccl checks that NCCL still starts after a card was lost. pulse loads a card so that its owner can find it.
ProbeKind = Literal["bench", "links", "nccl", "pulse"]


class Probe(Struct, frozen=True, kw_only=True):
    id: int
    kind: ProbeKind
    uid: int | None  # The user who asked for it; None if rigd started it by itself.
    gpus: tuple[str, ...]
    state: Literal["waiting", "running", "done", "failed", "cancelled"] = "waiting"
    doing: str = "waiting for its turn"
    steps_done: int = 0
    steps: int = 0
    notes: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()
    links: tuple[LinkResult, ...] = ()
    shared: tuple[Sharing, ...] = ()
    allreduce: Allreduce | None = None

    @property
    def ended(self) -> bool:
        return self.state not in ("waiting", "running")


class Trouble(Struct, frozen=True):
    gpus: tuple[str, ...]
    message: str


class Results(Struct):
    """What the probes have found, as it is stored."""

    boot_id: str
    links: dict[str, LinkResult] = {}  # By UUID.
    # Each card's best rate, by UUID and place. It outlasts a change of link.
    best_gb_per_s: dict[str, float] = {}
    shared: list[Sharing] = []
    allreduces: list[Allreduce] = []  # The latest comes first.
    workaround: Allreduce | None = None  # The run whose `env` jobs on several cards get.
    attempt: list[str] = []  # The UUIDs of the cards under a probe that has begun and not ended.
    barred: dict[str, str] = {}  # The cards that rigd does not probe unasked, by UUID, with the reason.
    failed: dict[str, str] = {}  # Like `barred`, but only until the next boot.
    allreduce_failure: Trouble | None = None
    losses_checked: set[str] = set()  # The lost cards after which NCCL has been tried in this boot.
    nccl_broken: str | None = None  # The error with which NCCL has failed to start since a card was lost.
    cuda_broken: str | None = None  # The error with which CUDA failed to start at its latest check.
