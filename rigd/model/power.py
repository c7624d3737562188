"""Caps and budgets: how they stand, and what rigd has to give back."""

from typing import Literal

from msgspec import Struct

# held: the card reads back what rigd wants. pending: rigd has yet to write it, or to read it back.
# failed: a write failed, and jobs wait. unenforced: the card cannot be capped, and jobs run all the same.
CapState = Literal["none", "held", "pending", "failed", "unenforced"]


class Cap(Struct, frozen=True):
    """What rigd wants on a card, and whether the card has it."""

    state: CapState = "none"
    wanted_w: float | None = None
    reason: str = "no cap is set"
    ceiling_w: float | None = None  # The limit that the card would get without a budget.
    clock_mhz: int | None = None
    given_w: float | None = None  # The limit as its source gave it; None if that gave no figure in watts.


class Budget(Struct, frozen=True):
    """A circuit, in watts at the wall, or a power supply, in watts at the cards."""

    name: str
    gpus: tuple[str, ...]
    budget_w: float
    allocated_w: float  # What the cards' limits add up to.
    draw_w: float | None
    floors_fit: bool  # True if all its cards fit at their lowest limits.
    enforced: bool
    draw_is_partial: bool = False  # True if the draw leaves out a card that is lost or does not answer.


class InForce(Struct, frozen=True):
    """What the schedules ask for at one moment."""

    limits: tuple[str, ...] = ()  # For each card, the lowest of these is its ceiling.
    fan_max_percent: int | None = None
    start_jobs: bool = True
    price_per_kwh: float | None = None
    until_unix_s: float | None = None  # None if it never changes.
    jobs_start_unix_s: float | None = None
    summary: str = ""


class CapEffect(Struct, frozen=True):
    """What a new limit would do to one card."""

    bus_id: str
    index: int | None
    asked_w: float | None  # The limit that is asked for, clamped to the board's range.
    busy_w: float | None  # What the budgets leave of that, with every card busy.
    reason: str
    outcome: str  # The same in words that follow the card's name.


class BudgetEffect(Struct, frozen=True):
    """What a new limit would do to one budget, with every card busy."""

    name: str
    budget_w: float
    before_w: float
    asked_w: float
    after_w: float


class Preview(Struct, frozen=True):
    """What a new limit would do."""

    gpus: list[CapEffect]
    circuits: list[BudgetEffect]
    psus: list[BudgetEffect]
    warnings: list[str]


class Loan(Struct, frozen=True):
    """The limit to write back, once, to a card that rigd has capped only for a while."""

    limit_w: float
    reason: str


class Loans(Struct, frozen=True):
    """What rigd has to undo on the cards. A reboot resets them, and so settles it all."""

    boot_id: str
    limits: dict[str, Loan] = {}  # By UUID.
    locked: frozenset[str] = frozenset()  # The UUIDs of the cards whose clocks rigd may have locked.
