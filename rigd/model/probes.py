"""Runs of the probes, and their stored results."""

from typing import Literal

from msgspec import Struct

from rigd.model.links import Allreduce, LinkResult, Sharing

# bench: links, then all-reduce. links: as for `health --load`. nccl: the check after a card was lost.
ProbeKind = Literal["bench", "links", "nccl", "pulse"]


class Probe(Struct, frozen=True, kw_only=True):
    id: int
    kind: ProbeKind
    uid: int | None  # None where rigd started it by itself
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
    boot_id: str
    links: dict[str, LinkResult] = {}  # by UUID
    best_gb_per_s: dict[str, float] = {}  # by UUID and place; it outlasts a change of link
    shared: list[Sharing] = []
    allreduces: list[Allreduce] = []  # the latest first
    workaround: Allreduce | None = None  # the run whose `env` jobs get
    attempt: list[str] = []  # the cards of a probe that has begun and not ended
    barred: dict[str, str] = {}  # cards that rigd does not probe unasked, and why
    failed: dict[str, str] = {}  # the same, until the next boot
    allreduce_failure: Trouble | None = None
    losses_checked: set[str] = set()  # lost cards after which NCCL has been tried, in this boot
    nccl_broken: str | None = None
