"""All that it takes to cap the cards after a boot, whatever else is broken."""

from msgspec import Struct

from rigd.model.cabling import Cabling
from rigd.model.config import Config
from rigd.model.power import Loans
from rigd.model.values import PowerLimit


class PowerMemory(Struct, frozen=True):
    revision: int = 0  # Of two stored copies, the one with the higher revision counts.
    config: Config | None = None  # The last good configuration, as it was written.
    limits: dict[str, PowerLimit] | None = None  # The limits from `power set`, by UUID or "all".
    loans: Loans | None = None
    cabling: Cabling = Cabling()
    clocks_mhz: dict[str, int] = {}  # The locks from `power set --clock`, by UUID or "all".
    usual_limits_w: dict[str, float] = {}  # What cards without a cap have outside the schedules, by UUID.
    fans: frozenset[str] = frozenset()  # The UUIDs of the cards whose fans rigd may have taken over.
