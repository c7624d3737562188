"""Whether there are watts to start a job: its cards at their least, beside all that runs already."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rigd.policy.power.budgets import EPSILON_W, Pool, Seats


@dataclass(frozen=True)
class Shortfall:
    pool: Pool
    needed_w: float  # at the cards
    spare_w: float

    def __str__(self) -> str:
        group = self.pool.group
        needed_w, spare_w = (group.load_w(w) - group.load_w(0) for w in (self.needed_w, max(self.spare_w, 0)))
        return (
            f"its cards need {needed_w:,.0f} W more at the lowest limits that they take, "
            f"and {group.label} has {spare_w:,.0f} W to spare"
        )


class Headroom:
    """What each budget has left, with resting cards at their idle draw."""

    def __init__(self, pools: Sequence[Pool], working_w: dict[str, float], now_w: dict[str, float]) -> None:
        self._pools = pools
        self._working_w = working_w
        self._now_w = dict(now_w)

    def shortfall(self, bus_ids: Iterable[str]) -> Shortfall | None:
        taken = set(bus_ids)
        for pool in self.pools_of(taken):
            needed_w = sum(self._working_w[m] - self._now_w[m] for m in pool.members if m in taken)
            if needed_w > (spare_w := self._spare_w(pool)) + EPSILON_W:
                return Shortfall(pool, needed_w, spare_w)
        return None

    def take(self, bus_ids: Iterable[str]) -> None:
        self._now_w.update((bus_id, self._working_w[bus_id]) for bus_id in bus_ids if bus_id in self._now_w)

    def pools_of(self, bus_ids: Iterable[str]) -> list[Pool]:
        wanted = set(bus_ids)
        return [pool for pool in self._pools if not wanted.isdisjoint(pool.members)]

    def cost_w(self, bus_id: str) -> float:
        return self._working_w.get(bus_id, 0)

    def room_each_w(self, bus_id: str, beside: Iterable[str]) -> float:
        """Roughly the watts for each working card on this card's fullest budget, if it joined these."""
        joining = {bus_id, *beside}

        def each_w(pool: Pool) -> float:
            working = sum(m in joining or self._now_w[m] == self._working_w[m] for m in pool.members)
            return pool.group.room_w / working

        return min(map(each_w, self.pools_of([bus_id])), default=float("inf"))

    def _spare_w(self, pool: Pool) -> float:
        return pool.group.room_w - sum(self._now_w[member] for member in pool.members)


class Watts:
    """The headroom now, once rigd's own jobs have ended, and at the very best."""

    def __init__(self, seats: Seats, pools: Sequence[Pool]) -> None:
        least_w = {bus_id: seat.least_w for bus_id, seat in seats.items()}

        def with_resting(*activities: str) -> Headroom:
            idle_w = {bus_id: seat.idle_w for bus_id, seat in seats.items() if seat.activity in activities}
            return Headroom(pools, least_w, least_w | idle_w)

        self.now = with_resting("idle", "starting")
        self.later = with_resting("idle", "starting", "job")
        floors_w = {bus_id: seat.floor_w for bus_id, seat in seats.items()}
        self.ever = Headroom(pools, floors_w, dict.fromkeys(seats, 0))
