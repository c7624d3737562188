"""Shares the watts of circuits and power supplies out among their cards."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rigd.model.config import Circuit, Psu
from rigd.model.readings import Sighting

EPSILON_W = 1e-6  # This allows for rounding, so that 8 x 216 W fits into 1,920 W x 0.9.
_LEVELS = range(4001)  # A level is in thousandths of a card's default limit, which is finer than a watt.

# starting: a job is waiting for its caps. other: in foreign use, or there is no telling.
# lending: its service is idle. It is at its floor, and counts at that, since it may wake at any moment.
Activity = Literal["idle", "starting", "job", "lending", "other"]


@dataclass(frozen=True)
class CardBounds:
    """How one card stands in its budgets."""

    activity: Activity
    floor_w: float  # The lowest limit that the board has.
    least_w: float  # The lowest limit that rigd can bring it to now.
    ceiling_w: float  # The limit that it would get without a budget.
    default_w: float
    counted_w: float  # The highest limit that it may have now.
    idle_w: float  # Its draw at rest.
    jobless_ceiling_w: float | None = None  # Its ceiling without its job's own cap, where it has a job.


BoundsByCard = Mapping[str, CardBounds]  # by bus address


@dataclass(frozen=True)
class Pool:
    """A circuit or a supply, with the cards that are on it."""

    group: Circuit | Psu
    members: tuple[str, ...]

    def floors_w(self, bounds: BoundsByCard) -> float:
        return sum(bounds[member].floor_w for member in self.members)

    def floors_fit(self, bounds: BoundsByCard) -> bool:
        return self.floors_w(bounds) <= self.group.room_w + EPSILON_W

    def terms(self, bounds: BoundsByCard) -> tuple[Sequence[str], float]:
        """Returns the cards that count at their limits, and the watts that those may add up to."""
        if self.floors_fit(bounds):
            return self.members, self.group.room_w
        resting = [member for member in self.members if bounds[member].activity == "idle"]
        working = [member for member in self.members if member not in resting]
        return working, self.group.room_w - sum(bounds[member].idle_w for member in resting)

    def spare_w(self, bounds: BoundsByCard, limits_w: Mapping[str, float]) -> float:
        members, room_w = self.terms(bounds)
        return room_w + EPSILON_W - sum(limits_w[member] for member in members)


@dataclass(frozen=True)
class Share:
    limit_w: float
    bound_by: Pool | None = None


def find_pools(groups: Iterable[Circuit | Psu], sightings: Sequence[Sighting]) -> list[Pool]:
    present = [seen for seen in sightings if seen.is_present]
    return [
        Pool(group, tuple(seen.bus_id for seen in present if (seen.uuid or seen.bus_id) in group.gpus))
        for group in groups
    ]


def allot(bounds: BoundsByCard, pools: Sequence[Pool]) -> dict[str, Share]:
    """Returns the limit of each card that is under a budget.

    Idle cards get their floor. Busy ones rise together, by share of their default, until a budget is full.
    The cards of that budget stay there, and the others rise on. Equal limits suit DDP, which waits for
    its slowest rank.
    """
    shares: dict[str, Share] = {}
    terms = {pool: pool.terms(bounds) for pool in pools}
    for pool in pools:
        for member in pool.members:
            if bounds[member].activity in ("idle", "lending"):
                shares.setdefault(member, Share(bounds[member].least_w, pool))

    def limit_w(bus_id: str, level: int) -> float:
        if bus_id in shares:
            return shares[bus_id].limit_w
        card_bounds = bounds[bus_id]
        return max(
            card_bounds.least_w,
            min(card_bounds.ceiling_w, int(card_bounds.default_w * level / 1000 + EPSILON_W)),
        )

    def highest_level(pool: Pool) -> int:
        members, room_w = terms[pool]
        over = bisect_left(
            _LEVELS, True, key=lambda level: sum(limit_w(m, level) for m in members) > room_w + EPSILON_W
        )
        return max(over - 1, 0)

    while rising := [pool for pool in pools if any(member not in shares for member in pool.members)]:
        level, pool = min(((highest_level(pool), pool) for pool in rising), key=lambda pair: pair[0])
        for member in pool.members:
            if member not in shares:
                share_w = float(limit_w(member, level))
                shares[member] = Share(share_w, pool if share_w < bounds[member].ceiling_w else None)
    return shares
