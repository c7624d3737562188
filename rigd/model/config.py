"""The owner's configuration file."""

import difflib
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field

from rigd.base import paths
from rigd.model import tomlfile
from rigd.model.events import EventKind
from rigd.model.jobs import ClockMhz, Priority
from rigd.model.times import DAY_MINUTES, WEEK_MINUTES, Days, TimeOfDay
from rigd.model.tomlfile import Table
from rigd.model.values import (
    CardId,
    CardRef,
    Endpoint,
    LinkSpec,
    PowerLimit,
    fold_name,
    is_name,
    parse_card_id,
)

J_PER_KWH = 3.6e6
DEFAULT_EFFICIENCY = 0.9
MOST_AMPS = 100  # A larger breaker is the main one of a house, and not that of a socket.
SUPPLY_RANGE_W = 50, 10_000

Name = Annotated[str, Meta(min_length=1, max_length=64)]
AbsolutePath = Annotated[str, Meta(pattern="^/[^\0]*$")]
Share = Annotated[float, Meta(gt=0, le=1)]
Watts = Annotated[float, Meta(ge=0, le=100_000)]
Price = Annotated[float, Meta(ge=0, le=1e9)]
Curve = Annotated[tuple[tuple[float, ...], ...], Meta(min_length=1, max_length=32)]  # degrees C and percent


def _check_curve(curve: Curve | None) -> None:
    for point in curve or ():
        if len(point) != 2 or not (0 <= point[0] <= 110 and 0 <= point[1] <= 100):
            raise ValueError(
                f"{list(point)} is no point of a curve; write degrees C and percent, like [70, 60]"
            )
    for cooler, warmer in itertools.pairwise(sorted(curve or ())):
        if warmer[1] < cooler[1]:
            raise ValueError(
                f"the curve has less fan at {warmer[0]:g} C than at {cooler[0]:g} C; it has to rise"
            )
    if curve and 0 < max(percent for _, percent in curve) <= 1:
        raise ValueError("the curve never passes 1%; write percent, like [70, 60], and not a share")


class PowerSettings(Table, frozen=True):
    limit: PowerLimit | None = None
    # The most that a job's --power may ask for; without it, `limit` is the most.
    job_limit: PowerLimit | None = None
    max_temperature_c: Annotated[int, Meta(ge=40, le=110)] | None = None
    clock_mhz: ClockMhz | None = None


class EnergySettings(Table, frozen=True):
    price_per_kwh: Price | None = None
    currency: Annotated[str, Meta(max_length=16)] = ""


class Schedule(Table, frozen=True):
    start: TimeOfDay = field(name="from")
    end: TimeOfDay = field(name="to")  # Unless it is later than the start, it is on the next day.
    days: Annotated[tuple[Days, ...], Meta(min_length=1)] = (Days("mon-sun"),)  # It starts on these.
    limit: PowerLimit | None = None
    fan_max: Annotated[int, Meta(ge=20, le=100)] | None = None
    start_jobs: bool = True
    price_per_kwh: Price | None = None

    def __post_init__(self) -> None:
        if self.start_jobs and not (self.limit or self.fan_max) and self.price_per_kwh is None:
            raise ValueError("it changes nothing; add limit, fan_max, price_per_kwh or start_jobs = false")

    @property
    def minutes(self) -> set[int]:
        """Returns the minutes of the week in which it is in force, counted from Monday 00:00."""
        length = (self.end.minutes - self.start.minutes) % DAY_MINUTES or DAY_MINUTES
        starts = (day * DAY_MINUTES + self.start.minutes for days in self.days for day in days.numbers)
        return {minute % WEEK_MINUTES for start in starts for minute in range(start, start + length)}


class FanSettings(Table, frozen=True):
    curve: Curve | None = None
    hysteresis_c: Annotated[float, Meta(ge=0, le=20)] = 3

    def __post_init__(self) -> None:
        _check_curve(self.curve)


class Circuit(Table, frozen=True):
    name: Name
    volts: Annotated[float, Meta(gt=0, le=1000)]
    amps: Annotated[float, Meta(gt=0, le=1000)]
    gpus: tuple[CardRef, ...] = ()
    derate: Share = 0.8
    efficiency: Share = DEFAULT_EFFICIENCY
    other_watts: Watts = 0
    where: ClassVar[str] = " at the wall"

    @property
    def label(self) -> str:
        return f"circuit {self.name}"

    @property
    def room_w(self) -> float:
        """Returns the watts that the cards may draw together, measured at the cards."""
        return (self.budget_w - self.other_watts) * self.efficiency

    @property
    def budget_w(self) -> float:
        return self.volts * self.amps * self.derate

    def load_w(self, cards_w: float) -> float:
        """Returns the watts at the wall while the cards draw `cards_w`."""
        return cards_w / self.efficiency + self.other_watts


class Psu(Table, frozen=True):
    name: Name
    watts: Annotated[float, Meta(gt=0, le=100_000)]
    gpus: tuple[CardRef, ...] = ()
    headroom: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    other_watts: Watts = 0
    where: ClassVar[str] = ""

    @property
    def label(self) -> str:
        return f"supply {self.name}"

    @property
    def room_w(self) -> float:
        return self.budget_w

    @property
    def budget_w(self) -> float:
        return self.watts * (1 - self.headroom) - self.other_watts

    def load_w(self, cards_w: float) -> float:
        return cards_w


Group = Circuit | Psu


class GpuSettings(Table, frozen=True):
    id: CardId
    name: Name | None = None
    limit: PowerLimit | None = None
    expect: LinkSpec | None = None
    schedulable: bool = True
    # The card is foreign while programs that do not compute hold more of its memory than this.
    foreign_above_gib: Annotated[float, Meta(ge=0.05, le=4096)] | None = None
    curve: Curve | None = None
    clock_mhz: ClockMhz | None = None

    def __post_init__(self) -> None:
        _check_curve(self.curve)
        if self.name and not is_name(self.name):
            raise ValueError(f'--gpus would not read {self.name!r} as a name; choose one like "shelf1-left"')


class BenchSettings(Table, frozen=True):
    auto: bool = True
    python: AbsolutePath | None = None  # The Python that runs the probes. Its torch has to suit the cards.
    user: Name = "nobody"
    timeout_s: Annotated[float, Meta(ge=1, le=3600)] = 30  # How long a probe may go without progress.


class Notify(Table, frozen=True):
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    on: tuple[Literal[EventKind, "failed", "ended"], ...] = (
        "health",
        "outage",
        "stall",
        "nan",
        "intruder",
        "failed",
    )
    user: Name = "nobody"


class JobSettings(Table, frozen=True):
    scheduler: Literal["rigd", "slurm", "htcondor"] = "rigd"
    cancel_grace_s: Annotated[float, Meta(ge=0, le=86_400)] = 30
    backfill_s: Annotated[float, Meta(ge=0, le=1e9)] = 1800
    # The host memory that all jobs together may reserve with --mem.
    memory_gib: Annotated[float, Meta(gt=0, le=2**20)] | None = None
    max_without_gpus: Annotated[int, Meta(ge=1, le=1000)] = 4  # how many jobs of --gpus none run at once
    log_limit_mib: Annotated[int, Meta(ge=1, le=2**20)] = 64
    keep_ended: Annotated[int, Meta(ge=1, le=10**9)] = 10_000
    keep_days: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    stall_s: Annotated[float, Meta(ge=1, le=1e9)] = 120
    idle_s: Annotated[float, Meta(ge=1, le=1e9)] = 900
    confine: bool = True
    mps_folder: AbsolutePath = "/tmp/nvidia-mps"


class AccessSettings(Table, frozen=True):
    admin_group: Annotated[str, Meta(pattern="^[^\0]{1,64}$")] = paths.ADMIN_GROUP
    # These hold for each member who is no admin.
    max_priority: Priority = 0
    max_cards: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    max_monthly_kwh: Annotated[float, Meta(gt=0, le=1e9)] | None = None


class ReportSettings(Table, frozen=True):
    at: TimeOfDay = TimeOfDay("08:00")  # When the [[notify]] commands that ask for the report get it.


class MetricsSettings(Table, frozen=True):
    listen: Endpoint | None = None


class Config(Table, frozen=True):
    power: PowerSettings = PowerSettings()
    energy: EnergySettings = EnergySettings()
    circuits: tuple[Circuit, ...] = field(default=(), name="circuit")
    psus: tuple[Psu, ...] = field(default=(), name="psu")
    gpus: tuple[GpuSettings, ...] = field(default=(), name="gpu")
    bench: BenchSettings = BenchSettings()
    jobs: JobSettings = JobSettings()
    access: AccessSettings = AccessSettings()
    metrics: MetricsSettings = MetricsSettings()
    notify: tuple[Notify, ...] = ()
    schedules: tuple[Schedule, ...] = field(default=(), name="schedule")
    fans: FanSettings = FanSettings()
    report: ReportSettings = ReportSettings()

    @property
    def probes_unasked(self) -> bool:
        """Returns True if rigd may start probes by itself.

        Under another scheduler it may not, since that may hand out an idle card at any moment.
        """
        return self.bench.auto and self.jobs.scheduler == "rigd"

    @property
    def groups(self) -> tuple[Group, ...]:
        return (*self.circuits, *self.psus)

    @property
    def sets_limits(self) -> bool:
        return bool(self.groups or self.power.limit or any(gpu.limit for gpu in self.gpus))

    def settings_for(self, bus_id: str, uuid: str | None) -> GpuSettings:
        """Returns a card's [[gpu]] settings, or the defaults.

        Call it on a resolved configuration, in which addresses have been replaced by their cards' UUIDs.
        """
        found = next((gpu for gpu in self.gpus if gpu.id == (uuid or bus_id)), None)
        return found or _default_settings(bus_id)

    def id_of(self, card: CardRef) -> CardId | None:
        """Returns the address or UUID that an entry of `gpus` stands for, or None for an unknown name."""
        if parse_card_id(card):
            return CardId(card)
        return next(
            (gpu.id for gpu in self.gpus if gpu.name and fold_name(gpu.name) == fold_name(card)), None
        )


@functools.cache  # Each pass asks for them many times, and checking an address is slow.
def _default_settings(bus_id: str) -> GpuSettings:
    return GpuSettings(CardId(bus_id))


def require_unique(key: str, values: Iterable[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{key}: {str(value)!r} is given {count} times; keep one")


def load_config(path: Path) -> Config:
    return tomlfile.load(path, Config, _check)


def _check(config: Config) -> None:
    """Checks the rules that span several tables.

    They hold for the file as it is written. Once its addresses are resolved, a card may be on two circuits.
    """
    require_unique("gpu.id", (gpu.id for gpu in config.gpus))
    require_unique("gpu.name", (gpu.name.lower() for gpu in config.gpus if gpu.name))
    for number, gpu in enumerate(config.gpus, 1):
        _check_function(f"gpu #{number}.id", gpu.id)
    _check_groups("circuit", config.circuits, config)
    _check_groups("psu", config.psus, config)
    for number, circuit in enumerate(config.circuits, 1):
        if circuit.amps > MOST_AMPS:
            raise ValueError(
                f"circuit #{number}.amps: no socket has a breaker of {circuit.amps:g} A; "
                "give that of the cards' own circuit, such as 16 or 20, and not the house's main one"
            )
    for number, psu in enumerate(config.psus, 1):
        if not SUPPLY_RANGE_W[0] <= psu.watts <= SUPPLY_RANGE_W[1]:
            raise ValueError(
                f"psu #{number}.watts: no supply gives {psu.watts:g} W; write its rating, like 1600"
            )


def _check_groups(key: str, groups: Sequence[Group], config: Config) -> None:
    require_unique(f"{key}.name", (group.name for group in groups))
    homes: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        if group.room_w <= 0 and (group.gpus or len(groups) == 1):
            raise ValueError(
                f"{key} #{number}: other_watts leaves nothing of {group.label} for its cards; "
                "check its figures"
            )
        card_ids = [_known_id(f"{key} #{number}.gpus", card, config) for card in group.gpus]
        require_unique(f"{key}.gpus", card_ids)
        for card, card_id in zip(group.gpus, card_ids, strict=True):
            if (other := homes.setdefault(card_id, group.label)) != group.label:
                raise ValueError(f"{key}.gpus: {card} is on {other} and on {group.label}; keep it on one")


def _known_id(key: str, card: CardRef, config: Config) -> CardId:
    if card_id := config.id_of(card):
        _check_function(key, card_id)
        return card_id
    close = difflib.get_close_matches(card, [gpu.name for gpu in config.gpus if gpu.name], n=1)
    fix = f"write {close[0]!r} if you meant that" if close else "`rigctl status --json` has the UUIDs"
    raise ValueError(f"{key}: {str(card)!r} is no bus address or UUID, and no [[gpu]] has that name; {fix}")


def _check_function(key: str, card_id: CardId) -> None:
    """Refuses the address of a card's audio or USB-C function, which lspci lists right below the card."""
    if card_id.endswith((".1", ".2", ".3")):
        part = "audio" if card_id.endswith(".1") else "USB"
        raise ValueError(
            f'{key}: {card_id} is the {part} function of a card; write "{card_id[:-1]}0", or its UUID'
        )
