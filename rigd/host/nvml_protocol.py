"""The lines of JSON between the daemon and its NVML worker."""

from msgspec import Struct

from rigd.model.readings import Driver, Fault, Reading


class Hello(Struct, frozen=True):
    """The worker's first line."""

    driver: Driver | None = None
    fault: Fault | None = None


class Question(Struct, frozen=True):
    """Read this card, after setting its limit if one is given. A card has one open question at a time."""

    index: int
    set_limit: tuple[str, float] | None = None  # the card's UUID, as a guard, and watts


class Answer(Struct, frozen=True):
    index: int
    reading: Reading | None = None
    fault: Fault | None = None
