"""Caps and budgets: how they stand, and what rigd has to give back."""

from typing import Literal

from msgspec import Struct

CapState = Literal["none", "held", "pending", "failed", "unenforced"]


class Cap(Struct, frozen=True):
    """What rigd wants on a card, and whether the card has it."""

    state: CapState = "none"
    wanted_w: float | None = None
    reason: str = "no cap is set"
    ceiling_w: float | None = None  # what it would get without a budget
    clock_mhz: int | None = None


class Budget(Struct, frozen=True):
    """A circuit, in watts at the wall, or a power supply, in watts at the cards."""

    name: str
    gpus: tuple[str, ...]
    budget_w: float
    allocated_w: float
    draw_w: float | None
    floors_fit: bool
    enforced: bool


class CapEffect(Struct, frozen=True):
    bus_id: str
    index: int | None
    asked_w: float | None  # within the board's range
    busy_w: float | None  # what the budgets leave of that, with every card busy
    reason: str


class BudgetEffect(Struct, frozen=True):
    """With every card busy."""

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
    """The limit that a card without a lasting cap gets back, once."""

    limit_w: float
    reason: str


class Loans(Struct, frozen=True):
    """By UUID. A reboot resets the cards, and so settles them all."""

    boot_id: str
    limits: dict[str, Loan] = {}
    locked: frozenset[str] = frozenset()  # cards whose clocks rigd may have locked
