"""`rigctl power tune`: what is asked, and what it finds."""

from typing import Annotated

from msgspec import Meta, Struct


class TuneSettings(Struct, frozen=True, forbid_unknown_fields=True):
    window_s: Annotated[float, Meta(ge=1, le=3600)] = 5  # The least time for which each cap is measured.
    max_slowdown: Annotated[float, Meta(ge=0, le=10)] = 0.05


class Point(Struct, frozen=True):
    """One measurement. On mixed cards the limit is that of the first card's model."""

    limit_w: float
    step_s: float
    power_w: float  # The draw of all the job's cards together.
    steps: int
    step_noise: float | None = None  # The standard deviation of one step's time, as a share of that time.

    @property
    def step_j(self) -> float:
        return self.step_s * self.power_w


class Pick(Struct, frozen=True):
    """A cap, with its estimated figures against those of the highest cap tried."""

    limit_w: float
    slowdown: float
    energy_saving: float
    # `slowdown` plus the margin for noise; None if no noise was measured.
    slowdown_at_most: float | None = None


class Tuning(Struct, frozen=True):
    settings: TuneSettings
    points: tuple[Point, ...] = ()
    points_expected: int | None = None
    trying_w: float | None = None  # The cap that is being measured now.
    least_energy: Pick | None = None
    lowest_within_slowdown: Pick | None = None
    auto_w: float | None = None  # The cap that `--power auto` takes.
    complete: bool = False  # False also if the script cut the sweep short, which may still give picks.
    refusal: str | None = None  # Why rigd gave up, if it did.


class Setpoint(Struct, frozen=True):
    """A tuned cap for one model of card. Other models get the same share of their default limit."""

    limit_w: float
    model: str | None
    default_w: float
    job_id: int  # The job that measured it.
