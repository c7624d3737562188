"""Tells a card that another program uses from one that only has a desktop on it."""

from collections.abc import Sequence

from msgspec.structs import replace

from rigd.base import text
from rigd.model.readings import LARGE_BYTES, CardProcess, Sensors
from rigd.policy.links.linkwatch import is_loaded

DESKTOP_SHARE = 1 / 3  # An idle desktop may hold this much of a card's memory.
DRAWING_AFTER_S = 2.9  # The load of a job that has just ended shows for a moment longer.


def foreign_use(sensors: Sensors, above_gib: float | None = None) -> str | None:
    """Says who else uses the card. `above_gib` is the owner's word on how much memory others may hold."""
    processes, used_bytes = sensors.processes or (), sensors.memory_used_bytes or 0
    holds_too_much = _exceeds_a_desktop(sensors) if above_gib is None else used_bytes > above_gib * 2**30
    is_game = sensors.is_drawing_hard and used_bytes >= LARGE_BYTES
    users = [process for process in processes if process.computes]
    if not users and not (holds_too_much or is_game):
        return None
    if not users and not (processes and is_accounted_for(processes, used_bytes)):
        return f"a program that rigd cannot see holds {text.size(used_bytes)}"
    largest = max(users or processes, key=lambda process: process.memory_bytes or 0)
    owner = f", user {largest.user}" if largest.user else ""
    return f"{largest.name or 'another program'} (pid {largest.pid}{owner}) is using it"


def _exceeds_a_desktop(sensors: Sensors) -> bool:
    processes, used_bytes = sensors.processes or (), sensors.memory_used_bytes or 0
    has_desktop = any(process.graphics for process in processes) and is_accounted_for(processes, used_bytes)
    desktop_bytes = DESKTOP_SHARE * (sensors.memory_total_bytes or 0) if has_desktop else 0
    return used_bytes >= max(LARGE_BYTES, desktop_bytes)


def is_accounted_for(processes: Sequence[CardProcess], used_bytes: int) -> bool:
    """Returns True if the listed processes may hold most of the memory that is in use."""
    sizes_bytes = [process.memory_bytes for process in processes]
    unlisted_bytes = used_bytes - sum(filter(None, sizes_bytes))
    return None in sizes_bytes or unlisted_bytes < max(LARGE_BYTES, used_bytes / 2)


class DrawingWatch:
    """Follows one card, and marks the samples in which graphics have kept it busy for a while."""

    def __init__(self) -> None:
        self._other_at = -float("inf")  # The card last rested or computed at this time.

    def mark(self, sensors: Sensors, read_at: float) -> Sensors:
        if not (sensors.processes and is_loaded(sensors)) or any(each.computes for each in sensors.processes):
            self._other_at = read_at
        return (
            replace(sensors, is_drawing_hard=True) if read_at - self._other_at >= DRAWING_AFTER_S else sensors
        )
