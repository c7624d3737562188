"""The lines of JSON between the daemon and its NVML worker."""

from msgspec import Struct

from rigd.model.readings import Change, Driver, Fault, Reading

FAN_LEASE_S = 12  # The worker gives fans back to their card unless they are set again within this time.


class Hello(Struct, frozen=True):
    """The worker's first line."""

    driver: Driver | None = None
    fault: Fault | None = None


class Question(Struct, frozen=True, tag=True):
    """A request to read a card, after making any change. A card has one open question at a time."""

    index: int
    change: Change | None = None
    uuid: str = ""  # a change is made only if the card at that index is still this one


class Answer(Struct, frozen=True, tag=True):
    index: int
    reading: Reading | None = None
    fault: Fault | None = None


class Glance(Struct, frozen=True, tag=True):
    """A request for each card's limit and memory in use, which show whether anything has happened."""


class Glimpse(Struct, frozen=True, tag=True):
    """The answer to a glance. It is empty if a card has failed."""

    cards: tuple[tuple[float | None, int | None], ...]


class Watching(Struct, frozen=True, tag=True):
    """The cards for which NVML will report Xids."""

    indices: tuple[int, ...]


class Xid(Struct, frozen=True, tag=True):
    index: int
    code: int


class Peers(Struct, frozen=True, tag=True):
    """The pairs of cards that can read and write each other's memory."""

    pairs: tuple[tuple[int, int], ...]


class FansReleased(Struct, frozen=True, tag=True):
    """The worker has returned a card's fans to automatic control without being asked."""

    uuid: str


Notice = Watching | Xid | Peers | FansReleased  # The worker sends these unasked.


class EnergyCheck(Struct, frozen=True):
    """What a card's energy counter has added in a short time, and what its power readings come to."""

    index: int
    counted_j: float
    from_power_j: float


class Survey(Struct, frozen=True):
    """The second and last line of a worker that was started with --survey."""

    calls: dict[str, dict[str, int]]  # How often each function ended in each way.
    median_s: dict[str, float]
    longest_s: dict[str, float]
    energy: list[EnergyCheck]
