"""A clock by which jobs age. It goes on across boots, and setting the date does not move it."""

import time

from msgspec import Struct

# The time between two boots is known only from the date, which may be wrong, so no more than this counts.
LONGEST_DOWNTIME_S = 12 * 3600


class ClockMark(Struct, frozen=True):
    boot_id: str
    since_boot_s: float
    unix_s: float
    steady_s: float


def since_boot_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class SteadyClock:
    def __init__(self, boot_id: str, last: ClockMark | None, not_before_s: float) -> None:
        if last is None:
            now_s = time.time()
        elif last.boot_id == boot_id:
            now_s = last.steady_s + since_boot_s() - last.since_boot_s
        else:
            now_s = last.steady_s + min(max(0, time.time() - last.unix_s), LONGEST_DOWNTIME_S)
        self._boot_id = boot_id
        self._offset_s = max(now_s, not_before_s) - since_boot_s()

    def now_s(self) -> float:
        return self._offset_s + since_boot_s()

    def mark(self) -> ClockMark:
        return ClockMark(self._boot_id, since_boot_s(), time.time(), self.now_s())
