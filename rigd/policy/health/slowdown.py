"""Follows the reasons for which a card cuts its own clocks. Reaching its power cap is none of them."""

from dataclasses import dataclass
from typing import Literal

from rigd.model.readings import Sensors
from rigd.policy.links.linkwatch import is_loaded

LASTS_S = 0.9  # a change of performance state makes the hardware bits blip
REMEMBER_S = 3600
_HARDWARE, _SOFTWARE_THERMAL, _HARDWARE_THERMAL, _POWER_BRAKE = 0x8, 0x20, 0x40, 0x80

Cause = Literal["power_brake", "thermal", "slowdown"]


@dataclass
class Slowdown:
    cause: Cause
    since: float
    last: float
    temperature_c: int | None
    clock_mhz: int | None

    @property
    def lasted(self) -> bool:
        return self.last - self.since >= LASTS_S


def cause_of(sensors: Sensors) -> Cause | None:
    reasons = sensors.slowdown_reasons or 0
    if reasons & _POWER_BRAKE:
        return "power_brake"
    if reasons & _HARDWARE_THERMAL or (reasons & _SOFTWARE_THERMAL and is_loaded(sensors)):
        return "thermal"
    return "slowdown" if reasons & _HARDWARE else None


class SlowdownWatch:
    def __init__(self) -> None:
        self.active: dict[str, Slowdown] = {}
        self.past: dict[str, Slowdown] = {}

    def observe(self, bus_id: str, sensors: Sensors, read_at: float) -> None:
        cause, before = cause_of(sensors), self.active.pop(bus_id, None)
        if cause:
            since = before.since if before and before.cause == cause else read_at
            self.active[bus_id] = Slowdown(cause, since, read_at, sensors.temperature_c, sensors.sm_clock_mhz)
        elif before and before.lasted:
            self.past[bus_id] = before
        elif bus_id in self.past and read_at - self.past[bus_id].last > REMEMBER_S:
            del self.past[bus_id]
