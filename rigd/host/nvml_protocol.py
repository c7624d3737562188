"""The lines of JSON between the daemon and its NVML worker."""

from msgspec import Struct

from rigd.model.readings import Change, Driver, Fault, Reading


class Hello(Struct, frozen=True):
    """The worker's first line."""

    driver: Driver | None = None
    fault: Fault | None = None


class Question(Struct, frozen=True):
    """Read this card, after making the change if one is given. A card has one open question at a time."""

    index: int
    change: Change | None = None
    uuid: str = ""  # a change is made only if the card at that index is still this one


class Answer(Struct, frozen=True):
    index: int
    reading: Reading | None = None
    fault: Fault | None = None
