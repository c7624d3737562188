"""What has happened to each card and in each slot, across boots and moves."""

from typing import Literal

from msgspec import Struct

from rigd.model.cabling import Spot
from rigd.model.health import Severity


class LogbookEntry(Struct, frozen=True):
    at_unix_s: float
    kind: Literal["fault", "link", "bandwidth", "move", "repair"]
    text: str
    uuid: str | None  # It is None for a card that has failed before it told its UUID.
    model: str | None
    place: str | None  # It names the slot as pcie.place_of does, and is None where the port is no slot's.
    slot: str  # This is the slot in the owner's words.
    boot_id: str
    fault: str | None = None  # Faults with the same word here count as repeats of each other.
    severity: Severity | None = None
    gb_per_s: float | None = None
    rates_gb_per_s: tuple[float, ...] = ()  # For a fault of a link, the rates that a repair has to beat.
    repairs: str | None = None  # For a repair, the `fault` that it has ended.


class Logbook(Struct):
    entries: list[LogbookEntry] = []  # The oldest comes first.
    spots: dict[str, Spot] = {}  # This is where each card was last seen, by UUID.


class CardPast(Struct, frozen=True):
    bus_id: str
    uuid: str | None
    title: str
    entries: list[LogbookEntry]  # They are those of the card, and those of other cards in its slot.
    conclusions: list[str]
