"""The last half hour of readings, for graphs. It is kept in memory, and starts anew with the daemon."""

import math
import time
from array import array
from collections.abc import Sequence

from rigd.model.cards import Card
from rigd.model.power import Budget

KEPT_S = 1800
STEP_S = 1
CARD_SERIES = ("power_w", "temperature_c", "utilization_percent", "pcie_rx_gb_per_s", "pcie_tx_gb_per_s")

Series = list[float | None]


class History:
    def __init__(self) -> None:
        self._rings: dict[tuple[str, str], array[float]] = {}  # by card or circuit, and by key
        self._second = 0  # This is the second of the latest reading.
        self._stands_until = 0

    def let_stand(self) -> None:
        """Has the latest reading stand for the time up to now, in which nothing has happened."""
        self._stands_until = int(time.monotonic())

    def record(self, cards: Sequence[Card], circuits: Sequence[Budget]) -> None:
        values = {(circuit.name, "draw_w"): circuit.draw_w for circuit in circuits}
        for card in cards:
            fresh = card.state != "unresponsive"  # such a card keeps showing its last figures
            values.update(((card.bus_id, key), getattr(card, key) if fresh else None) for key in CARD_SERIES)
        second = int(time.monotonic())
        skipped = range(max(self._second + 1, second - KEPT_S), second) if self._rings else ()
        self._rings = {key: self._rings.get(key) or array("f", [math.nan]) * KEPT_S for key in values}
        for key, value in values.items():
            ring = self._rings[key]
            for missed in skipped:
                ring[missed % KEPT_S] = (
                    ring[self._second % KEPT_S] if missed <= self._stands_until else math.nan
                )
            ring[second % KEPT_S] = math.nan if value is None else value
        self._second = second

    def series(self, subject: str, key: str, seconds: int) -> Series:
        """Returns one value for each second, the oldest first."""
        if not (ring := self._rings.get((subject, key))):
            return [None] * seconds
        values = (ring[second % KEPT_S] for second in range(self._second - seconds + 1, self._second + 1))
        return [None if math.isnan(value) else round(value, 3) for value in values]
