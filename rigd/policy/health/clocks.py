"""Finds cards whose clocks stay down under full load."""

from rigd.model.cards import Card
from rigd.model.readings import Identity, Sensors

LASTS_S = 3.9
FULL_LOAD_PERCENT = 90
RESTING_PSTATE = 8
LOW_SHARE_OF_MAX_CLOCK = 0.25
USUAL_MAX_CLOCK_MHZ = 2000
AT_ITS_LIMIT = 0.85  # A card that draws this share of its limit is held down by that, however far.


def has_low_clock(identity: Identity, sensors: Sensors) -> bool:
    low_mhz = LOW_SHARE_OF_MAX_CLOCK * (identity.max_clock_mhz or USUAL_MAX_CLOCK_MHZ)
    return sensors.sm_clock_mhz is not None and sensors.sm_clock_mhz <= low_mhz


def _is_down(identity: Identity, sensors: Sensors) -> bool:
    if (sensors.pstate or 0) >= RESTING_PSTATE:
        return True
    if sensors.power_w is None or sensors.limit_w is None:
        return sensors.is_power_doubted and has_low_clock(identity, sensors)
    return sensors.power_w < AT_ITS_LIMIT * sensors.limit_w and has_low_clock(identity, sensors)


class ClockWatch:
    def __init__(self) -> None:
        self.stuck: dict[str, Sensors] = {}  # A card stays in here until it is seen to run fast again.
        self._down_since: dict[str, float] = {}

    def observe(self, card: Card, identity: Identity, sensors: Sensors, read_at: float) -> None:
        # A desktop can keep a card busy in its resting state.
        only_draws = bool(sensors.processes) and not any(each.computes for each in sensors.processes or ())
        if (sensors.utilization_percent or 0) < FULL_LOAD_PERCENT or only_draws or card.cap.clock_mhz:
            self._down_since.pop(card.bus_id, None)
        elif not _is_down(identity, sensors):
            self.forget(card.bus_id)
        elif read_at - self._down_since.setdefault(card.bus_id, read_at) >= LASTS_S:
            self.stuck[card.bus_id] = sensors

    def forget(self, bus_id: str) -> None:
        self._down_since.pop(bus_id, None)
        self.stuck.pop(bus_id, None)
