"""Decides whether there are watts to start a job, with its cards at their lowest limits."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rigd.policy.power.budgets import EPSILON_W, BoundsByCard, Pool, Share, allot


@dataclass(frozen=True)
class Shortfall:
    pool: Pool
    needed_w: float  # Both figures are watts at the cards.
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

    def __init__(
        self,
        bounds: BoundsByCard,
        pools: Sequence[Pool],
        working_w: dict[str, float],
        now_w: dict[str, float],
    ) -> None:
        self._bounds = bounds
        self._pools = pools
        self._working_w = working_w
        self._now_w = dict(now_w)
        self._levels: dict[tuple[str, frozenset[str]], float] = {}  # Placing asks for each several times.

    def shortfall(self, bus_ids: Iterable[str]) -> Shortfall | None:
        taken = set(bus_ids)
        for pool in self.pools_of(taken):
            needed_w = sum(self._working_w[m] - self._now_w[m] for m in pool.members if m in taken)
            if needed_w > (spare_w := self._spare_w(pool)) + EPSILON_W:
                return Shortfall(pool, needed_w, spare_w)
        return None

    def take(self, bus_ids: Iterable[str]) -> None:
        self._levels.clear()
        self._now_w.update((bus_id, self._working_w[bus_id]) for bus_id in bus_ids if bus_id in self._now_w)

    def with_cards(self, working: Iterable[str] = (), resting: Iterable[str] = ()) -> "Headroom":
        now_w = self._now_w | {bus_id: self.cost_w(bus_id) for bus_id in working}
        now_w |= {bus_id: self._bounds[bus_id].idle_w for bus_id in resting if bus_id in self._bounds}
        return Headroom(self._bounds, self._pools, self._working_w, now_w)

    def pools_of(self, bus_ids: Iterable[str]) -> list[Pool]:
        wanted = set(bus_ids)
        return [pool for pool in self._pools if not wanted.isdisjoint(pool.members)]

    def cost_w(self, bus_id: str) -> float:
        return self._working_w.get(bus_id, 0)

    def level(self, bus_id: str, beside: Iterable[str]) -> float:
        """Estimates the share of its default limit that a card would get if it started with `beside`.

        The card's fullest budget decides.
        """
        joining = frozenset((bus_id, *beside))

        def level_in(pool: Pool) -> float:
            resting = {m for m in pool.members if m not in joining and self._now_w[m] != self._working_w[m]}
            resting_w = self._working_w if pool.floors_fit(self._bounds) else self._now_w
            left_w = pool.group.room_w - sum(resting_w[m] for m in pool.members if m in resting)
            return left_w / sum(self._bounds[m].default_w for m in pool.members if m not in resting)

        if (bus_id, joining) not in self._levels:
            self._levels[bus_id, joining] = min(map(level_in, self.pools_of([bus_id])), default=math.inf)
        return self._levels[bus_id, joining]

    def top_level(self, bus_id: str) -> float:
        """Returns the share of its default that the card's own limit allows, or 1 without budgets."""
        card_bounds = self._bounds.get(bus_id)
        return card_bounds.ceiling_w / card_bounds.default_w if card_bounds and self._pools else 1

    def full_level(self, bus_id: str) -> float:
        """Returns the share of its default that the card keeps when every card is busy."""
        share = self._full_shares.get(bus_id)
        return share.limit_w / self._bounds[bus_id].default_w if share else self.top_level(bus_id)

    @cached_property
    def _full_shares(self) -> dict[str, Share]:
        busy = {bus_id: replace(card_bounds, activity="job") for bus_id, card_bounds in self._bounds.items()}
        return allot(busy, self._pools)

    def _spare_w(self, pool: Pool) -> float:
        return pool.group.room_w - sum(self._now_w[member] for member in pool.members)


class Watts:
    """The headroom at three times: now, once rigd's own jobs have ended, and at the very best."""

    def __init__(self, bounds: BoundsByCard, pools: Sequence[Pool]) -> None:
        # Cards are chosen anew in each pass. With a starting job's own cap counted, the card just chosen
        # would look the weakest, and the job would never settle on one.
        bounds = {
            bus_id: replace(own, ceiling_w=own.jobless_ceiling_w)
            if own.activity == "starting" and own.jobless_ceiling_w
            else own
            for bus_id, own in bounds.items()
        }
        least_w = {bus_id: card_bounds.least_w for bus_id, card_bounds in bounds.items()}

        def with_resting(*activities: str) -> Headroom:
            idle_w = {
                bus_id: card_bounds.idle_w
                for bus_id, card_bounds in bounds.items()
                if card_bounds.activity in activities
            }
            return Headroom(bounds, pools, least_w, least_w | idle_w)

        self.now = with_resting("idle", "starting")
        self.later = with_resting("idle", "starting", "job", "lending")
        floors_w = {bus_id: card_bounds.floor_w for bus_id, card_bounds in bounds.items()}
        self.ever = Headroom(bounds, pools, floors_w, dict.fromkeys(bounds, 0))
