"""`rigctl power tune`: what is asked, and what it finds."""

from typing import Annotated

from msgspec import Meta, Struct


class TuneSettings(Struct, frozen=True, forbid_unknown_fields=True):
    window_s: Annotated[float, Meta(ge=1, le=3600)] = 5  # the least time measured at each cap
    max_slowdown: Annotated[float, Meta(ge=0, le=10)] = 0.05


class Point(Struct, frozen=True):
    """One measurement. On mixed cards the limit is that of the first card's model."""

    limit_w: float
    step_s: float
    power_w: float  # of all the job's cards together
    steps: int
    step_noise: float | None = None  # the standard deviation of one step's time, as a share of it

    @property
    def step_j(self) -> float:
        return self.step_s * self.power_w


class Pick(Struct, frozen=True):
    """A cap, with its estimated figures against those of the highest cap tried."""

    limit_w: float
    slowdown: float
    energy_saving: float
    slowdown_at_most: float | None = None  # with the margin for noise, if any noise could be measured


class Tuning(Struct, frozen=True):
    settings: TuneSettings
    points: tuple[Point, ...] = ()
    points_expected: int | None = None
    trying_w: float | None = None
    least_energy: Pick | None = None
    lowest_within_slowdown: Pick | None = None
    auto_w: float | None = None  # what `--power auto` takes
    complete: bool = False  # the picks can also come from a sweep that the script cut short
    refusal: str | None = None  # why rigd gave up


class Setpoint(Struct, frozen=True):
    """Watts for one model of card. Other models get the same share of their default."""

    limit_w: float
    model: str | None
    default_w: float
    job_id: int  # that measured it
