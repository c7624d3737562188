"""A job that spans several machines. Each has a part of it, which is a job of its own there."""

from typing import Annotated

from msgspec import Meta, Struct

from rigd.costmodel.steptime import Timing

Word = Annotated[str, Meta(pattern="^[^\0]{1,255}$")]
Line = Annotated[str, Meta(max_length=2000)]
Rate = Annotated[float, Meta(ge=1e-9, le=1e6)]
Amount = Annotated[int, Meta(ge=1, lt=2**53)]


class Batch(Struct, frozen=True):
    """One optimizer step of a job's earlier attempt, which a retry keeps."""

    cards: Amount
    micro_batches: Amount | None  # None where the script decides.
    samples: int | None
    accum_is_total: bool = False  # The script divides {accum} among its ranks.
    grows: bool = False  # k followed the gradient's noise, and this is the step that it began with.
    rate_gain: float = 1  # It is as in the plan, for a k that did not grow.


class Offer(Struct, frozen=True):
    """What one machine brings. Every part plans from all the offers, and so comes to the same plan."""

    cards: Annotated[int, Meta(ge=1, le=1024)]
    lines: Annotated[tuple[Line, ...], Meta(max_length=8)] = ()  # Its cards and slowest link, in words.
    busbw_gb_per_s: Rate | None = None
    timing: Timing | None = None  # What the same command's last run on these machines measured.
    network_gb_per_s: Rate | None = None  # The network's speed during that run.
    unfinished_accum: Amount | None = None  # That run's k, if this one may resume its checkpoint.
    kept: Batch | None = None  # The batch of this part's earlier attempt.


class Seat(Struct, frozen=True, forbid_unknown_fields=True):
    """One part's place among the others."""

    names: tuple[Word, ...]  # The names of all the machines, in the order of their ranks.
    offers: tuple[Offer, ...]
    position: int = 0  # This part's index in `names` and `offers`.
    run_id: Word = "none"
    address: Word = "127.0.0.1"  # The address of the first machine, which hosts the rendezvous.
    port: Annotated[int, Meta(ge=1, le=65535)] = 29400
    interface: Word | None = None  # This machine's network interface; None leaves the choice to NCCL.
    network: Line | None = None  # The network between the machines, in words.
    network_gb_per_s: Rate | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.position < len(self.names) == len(self.offers):
            raise ValueError("a seat needs one offer for each name, and a position among them")

    @property
    def world_size(self) -> int:
        return sum(offer.cards for offer in self.offers)

    @property
    def first_rank(self) -> int:
        return sum(offer.cards for offer in self.offers[: self.position])
