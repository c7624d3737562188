"""The owner's configuration file."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field

from rigd import paths
from rigd.model import tomlfile
from rigd.model.events import EventKind
from rigd.model.tomlfile import Table
from rigd.model.values import CardId, Endpoint, LinkSpec, PowerLimit, parse_card_id

J_PER_KWH = 3.6e6
DEFAULT_EFFICIENCY = 0.9

Name = Annotated[str, Meta(min_length=1, max_length=64)]
AbsolutePath = Annotated[str, Meta(pattern="^/[^\0]*$")]
Share = Annotated[float, Meta(gt=0, le=1)]
Watts = Annotated[float, Meta(ge=0, le=100_000)]


class PowerSettings(Table, frozen=True):
    limit: PowerLimit | None = None
    job_limit: PowerLimit | None = None  # how far --power may go, in place of `limit`
    max_temperature_c: Annotated[int, Meta(ge=40, le=110)] | None = None


class EnergySettings(Table, frozen=True):
    price_per_kwh: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    currency: Annotated[str, Meta(max_length=16)] = ""

    def cost(self, energy_j: float) -> float | None:
        return None if self.price_per_kwh is None else round(energy_j / J_PER_KWH * self.price_per_kwh, 6)


class Circuit(Table, frozen=True):
    name: Name
    volts: Annotated[float, Meta(gt=0, le=1000)]
    amps: Annotated[float, Meta(gt=0, le=1000)]
    gpus: tuple[CardId, ...] = ()
    derate: Share = 0.8
    efficiency: Share = DEFAULT_EFFICIENCY
    other_watts: Watts = 0
    where: ClassVar[str] = " at the wall"

    def __post_init__(self) -> None:
        _require_room(self)

    @property
    def label(self) -> str:
        return f"circuit {self.name}"

    @property
    def room_w(self) -> float:
        """What the cards may draw, at the cards."""
        return (self.budget_w - self.other_watts) * self.efficiency

    @property
    def budget_w(self) -> float:
        return self.volts * self.amps * self.derate

    def load_w(self, cards_w: float) -> float:
        """At the wall."""
        return cards_w / self.efficiency + self.other_watts


class Psu(Table, frozen=True):
    name: Name
    watts: Annotated[float, Meta(gt=0, le=100_000)]
    gpus: tuple[CardId, ...] = ()
    headroom: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    other_watts: Watts = 0
    where: ClassVar[str] = ""

    def __post_init__(self) -> None:
        _require_room(self)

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


def _require_room(group: Circuit | Psu) -> None:
    if group.gpus and group.room_w <= 0:
        raise ValueError(f"other_watts leaves nothing of {group.label} for its cards; check its figures")


class GpuSettings(Table, frozen=True):
    id: CardId
    name: Name | None = None
    limit: PowerLimit | None = None
    expect: LinkSpec | None = None
    schedulable: bool = True

    def __post_init__(self) -> None:
        name = self.name or ""
        if "," in name or name.lower() == "all" or name.replace("-", "").isdigit() or parse_card_id(name):
            raise ValueError(f'--gpus would not read {name!r} as a name; choose one like "shelf1-left"')


class BenchSettings(Table, frozen=True):
    auto: bool = True
    python: AbsolutePath | None = None  # one whose torch suits the cards
    user: Name = "nobody"
    timeout_s: Annotated[float, Meta(ge=1, le=3600)] = 30  # without progress


class Notify(Table, frozen=True):
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    on: tuple[EventKind, ...] = ("health", "outage", "stall")
    user: Name = "nobody"


class JobSettings(Table, frozen=True):
    scheduler: Literal["rigd", "slurm", "htcondor"] = "rigd"
    cancel_grace_s: Annotated[float, Meta(ge=0, le=86_400)] = 30
    backfill_s: Annotated[float, Meta(ge=0, le=1e9)] = 1800
    memory_gib: Annotated[float, Meta(gt=0, le=2**20)] | None = None  # that --mem may reserve in all
    log_limit_mib: Annotated[int, Meta(ge=1, le=2**20)] = 64
    keep_ended: Annotated[int, Meta(ge=1, le=10**9)] = 10_000
    keep_days: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    stall_s: Annotated[float, Meta(ge=1, le=1e9)] = 120
    confine: bool = True
    mps_folder: AbsolutePath = "/tmp/nvidia-mps"


class AccessSettings(Table, frozen=True):
    admin_group: Annotated[str, Meta(pattern="^[^\0]{1,64}$")] = paths.ADMIN_GROUP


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

    def __post_init__(self) -> None:
        require_unique("gpu.id", (gpu.id for gpu in self.gpus))
        require_unique("gpu.name", (gpu.name.lower() for gpu in self.gpus if gpu.name))
        for key, groups in (("circuit", self.circuits), ("psu", self.psus)):
            require_unique(f"{key}.name", (group.name for group in groups))
            homes: dict[str, str] = {}
            for group in groups:
                require_unique(f"{key}.gpus", group.gpus)
                for card in group.gpus:
                    if (other := homes.setdefault(card, group.label)) != group.label:
                        raise ValueError(
                            f"{key}.gpus: {card} is on {other} and on {group.label}; keep it on one"
                        )

    @property
    def probes_unasked(self) -> bool:
        """Another scheduler may hand out an idle card at any moment."""
        return self.bench.auto and self.jobs.scheduler == "rigd"

    def settings_for(self, bus_id: str, uuid: str | None) -> GpuSettings:
        found = next((gpu for gpu in self.gpus if gpu.id in (bus_id, uuid)), None)
        return found or GpuSettings(CardId(bus_id))

    def card_ids(self) -> set[CardId]:
        groups: tuple[Circuit | Psu, ...] = (*self.circuits, *self.psus)
        return {gpu.id for gpu in self.gpus} | {card for group in groups for card in group.gpus}


def require_unique(key: str, values: Iterable[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{key}: {str(value)!r} is given {count} times; keep one")


def load_config(path: Path) -> Config:
    return tomlfile.load(path, Config)
