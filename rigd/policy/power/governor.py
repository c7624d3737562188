"""Decides which limits to write, and in what order.

No write raises a limit in a set that is, or would then be, over its budget. For that, a card counts at
the highest limit that it may hold: both values while a write is in doubt, and its board's maximum while it
cannot be read. The governor keeps nothing on disk, so after a crash it starts from what the cards say.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rigd.base import text
from rigd.model.config import Circuit, Psu
from rigd.model.power import Cap, CapState
from rigd.model.readings import Fault, Reading, Sighting
from rigd.policy.power import budgets
from rigd.policy.power.asks import LimitRequest
from rigd.policy.power.budgets import Activity, CardBounds, Pool, Share

TOLERANCE_W = 0.1
RETRY_AFTER_S = 5
UNKNOWN_CARD_W = 600.0  # the most that a consumer card's connector carries
IDLE_STEP_W = 5


@dataclass(frozen=True)
class CardInput:
    seen: Sighting
    ask: LimitRequest | None  # None leaves the card alone. A card under a budget always has one.
    activity: Activity
    jobless_ask: LimitRequest | None = None  # What `ask` would be without the card's job, if it has one.


@dataclass(frozen=True)
class Write:
    bus_id: str
    limit_w: float


@dataclass(frozen=True)
class Drift:
    """A limit that changed, and not by rigd's doing."""

    bus_id: str
    from_w: float | None  # None if it was like that when rigd first saw it
    to_w: float


@dataclass
class _Track:
    """What is remembered of one card between looks."""

    read_w: float | None = None
    idle_w: float | None = None
    writing: bool = False
    doubt_w: float | None = None  # The highest limit that was written since the last sure reading.
    written_at: float = 0
    failure: Fault | None = None
    failed_at: float = 0
    persistence_tried: bool = False


def matches(limit_w: float | None, wanted_w: float) -> bool:
    return limit_w is not None and abs(limit_w - wanted_w) <= TOLERANCE_W


def read_limit_w(seen: Sighting) -> float | None:
    return None if seen.fault else seen.sensors.limit_w


class Governor:
    def __init__(self) -> None:
        self.bounds: dict[str, CardBounds] = {}
        self.pools: list[Pool] = []
        self.caps: dict[str, Cap] = {}
        self._inputs: dict[str, CardInput] = {}
        self._tracks: dict[str, _Track] = {}

    def look(self, inputs: Sequence[CardInput], groups: Iterable[Circuit | Psu], now: float) -> list[Drift]:
        """Takes in the latest readings, and plans each card's cap."""
        self._inputs = {card.seen.bus_id: card for card in inputs}
        drifts = [drift for card in inputs if (drift := self._follow(card))]
        self.pools = budgets.find_pools(groups, [card.seen for card in inputs])
        self.bounds, self.caps = self.plan(inputs)
        for bus_id, cap in self.caps.items():
            track = self._tracks[bus_id]
            # A failure stands a while even if the limit is right again, or jobs would bounce off the card.
            overcome = now - track.failed_at > RETRY_AFTER_S and track.doubt_w is None
            if track.failure and overcome and (cap.wanted_w is None or self._has(bus_id, cap.wanted_w)):
                track.failure = None
        return drifts

    def plan(self, inputs: Sequence[CardInput]) -> tuple[dict[str, CardBounds], dict[str, Cap]]:
        """Returns each card's bounds and cap. It changes nothing, so it can also ask what a job would get."""
        bounds = {card.seen.bus_id: self._bounds_of(card) for card in inputs}
        shares = budgets.allot(bounds, self.pools)
        # The others make room for a card that refuses writes, while rigd keeps offering it its fair share.
        stuck = [bus_id for bus_id in shares if self._tracks[bus_id].failure and self._settable(bus_id)]
        if stuck:
            freed = {bus_id: replace(bounds[bus_id], least_w=bounds[bus_id].floor_w) for bus_id in stuck}
            fair = budgets.allot(bounds | freed, self.pools)
            shares |= {b: min(fair[b], shares[b], key=lambda share: share.limit_w) for b in stuck}
        return bounds, {d.seen.bus_id: self._cap(d, shares.get(d.seen.bus_id)) for d in inputs}

    def writes(self, now: float) -> list[Write]:
        """Returns the writes that are safe now, in any order or all at once.

        Call `look` again after each round.
        """
        due = [
            Write(bus_id, cap.wanted_w)
            for bus_id, cap in self.caps.items()
            if cap.wanted_w is not None and self._due(bus_id, cap.wanted_w, now)
        ]
        if lowering := [write for write in due if not self._rises(write)]:
            return lowering
        limits_w = self.counted_w()
        allowed = []
        for write in due:
            if self._fits(write, limits_w):
                limits_w[write.bus_id] = max(write.limit_w, limits_w[write.bus_id])
                allowed.append(write)
        return allowed

    def began(self, write: Write, now: float) -> None:
        track = self._tracks[write.bus_id]
        track.writing, track.written_at, track.persistence_tried = True, now, True
        track.doubt_w = max(write.limit_w, track.doubt_w or 0)

    def confirm(self, write: Write) -> bool:
        """Returns True if a write that had to wait is still right, and otherwise drops it."""
        read_w = read_limit_w(self._inputs[write.bus_id].seen)
        lowers = read_w is not None and write.limit_w <= read_w
        if self.caps[write.bus_id].wanted_w == write.limit_w and (
            lowers or self._fits(write, self.counted_w())
        ):
            return True
        self._tracks[write.bus_id].writing = self._tracks[write.bus_id].persistence_tried = False
        return False

    def finished(self, write: Write, answer: Reading | Fault, now: float) -> Fault | None:
        """Records how a write ended, and returns the failure if it is a new one."""
        track = self._tracks[write.bus_id]
        if isinstance(answer, Reading):
            track.read_w, track.doubt_w = answer.sensors.limit_w, None
            if matches(track.read_w, write.limit_w):
                track.writing, track.failure = False, None
                return None
            answer = Fault("failed", f"the card reads back {text.figure(track.read_w, ' W')}")
        elif answer.lasting:
            track.doubt_w = None  # a plain refusal has changed nothing
        before, track.failure, track.failed_at, track.writing = track.failure, answer, now, False
        return None if before == answer else answer

    def retry_now(self) -> None:
        for track in self._tracks.values():
            track.failed_at = -math.inf

    def room_made(self, bus_ids: Sequence[str]) -> bool:
        """Returns True if every card that shares a budget with these has come down as far as it will."""
        limits_w = self.counted_w()
        near = {m for pool in self.pools if not {*pool.members}.isdisjoint(bus_ids) for m in pool.members}
        return not any(
            limits_w[bus_id] > max(self.caps[bus_id].wanted_w or math.inf, self.bounds[bus_id].least_w)
            for bus_id in near
        )

    def counted_w(self) -> dict[str, float]:
        limits_w = {bus_id: card_bounds.counted_w for bus_id, card_bounds in self.bounds.items()}
        # A card may round its limit, and that must not keep the last watt of a budget from another.
        wanted_w = ((bus_id, cap.wanted_w) for bus_id, cap in self.caps.items())
        return limits_w | {bus_id: w for bus_id, w in wanted_w if w and matches(limits_w[bus_id], w)}

    def _follow(self, card: CardInput) -> Drift | None:
        seen, ask = card.seen, card.ask
        track = self._tracks.setdefault(seen.bus_id, _Track())
        limit_w, draw_w = read_limit_w(seen), seen.sensors.power_w
        if card.activity == "idle" and draw_w is not None:
            # In steps, so that a flicker of a resting card does not rewrite the caps of the working ones.
            steady = track.idle_w is not None and track.idle_w - 2 * IDLE_STEP_W < draw_w <= track.idle_w
            track.idle_w = track.idle_w if steady else math.ceil(draw_w / IDLE_STEP_W) * IDLE_STEP_W
        if seen.sensors.persistence:
            track.persistence_tried = False
        if limit_w is None or track.writing or (seen.asked_at or 0) < track.written_at:
            return None
        before_w, track.read_w = track.read_w, limit_w
        doubted, track.doubt_w = track.doubt_w is not None, None
        if ask is None or ask.limit_w is None or doubted:
            return None
        if limit_w > ask.limit_w + TOLERANCE_W if before_w is None else not matches(limit_w, before_w):
            return Drift(seen.bus_id, before_w, limit_w)
        return None

    def _bounds_of(self, card: CardInput) -> CardBounds:
        seen, identity = card.seen, card.seen.identity
        track = self._tracks[seen.bus_id]
        limit_w = read_limit_w(seen)
        most_w = (identity and identity.max_limit_w) or UNKNOWN_CARD_W
        counted_w = most_w if limit_w is None else max(limit_w, track.doubt_w or 0)
        floor_w = (identity.min_limit_w or counted_w) if identity else 0
        least_w = floor_w if self._settable(seen.bus_id) and not track.failure else counted_w
        return CardBounds(
            activity="other" if seen.fault or seen.index is None else card.activity,
            floor_w=floor_w,
            least_w=least_w,
            ceiling_w=(card.ask and card.ask.limit_w) or counted_w,
            default_w=(identity and identity.default_limit_w) or most_w,
            counted_w=counted_w,
            idle_w=least_w if track.idle_w is None else min(track.idle_w, least_w),
            jobless_ceiling_w=card.jobless_ask.limit_w if card.jobless_ask else None,
        )

    def _settable(self, bus_id: str) -> bool:
        seen = self._inputs[bus_id].seen
        return bool(seen.identity and seen.identity.min_limit_w and read_limit_w(seen))

    def _has(self, bus_id: str, limit_w: float) -> bool:
        sure = self._tracks[bus_id].doubt_w is None
        return sure and matches(read_limit_w(self._inputs[bus_id].seen), limit_w)

    def _cap(self, card: CardInput, share: Share | None) -> Cap:
        seen, ask = card.seen, card.ask
        if ask is None:
            return Cap()
        if ask.limit_w is None:
            return Cap("unenforced", None, ask.reason)
        wanted_w, reason = ask.limit_w, ask.reason
        if share and share.bound_by and share.limit_w < wanted_w and self._settable(seen.bus_id):
            how = "idle, at its floor for" if card.activity in ("idle", "lending") else "its share of"
            wanted_w, reason = share.limit_w, f"{how} {share.bound_by.group.label}; at most {reason}"
        failure = self._tracks[seen.bus_id].failure
        if not seen.fault and seen.index is not None and seen.sensors.limit_w is None:
            # Mobile cards never tell their limit, and waiting would not help.
            has_never_told = self._tracks[seen.bus_id].read_w is None
            failure = Fault("unsupported" if has_never_told else "failed", "its limit cannot be read")
        state: CapState = "pending"
        if failure and not failure.lasting:
            state, reason = "failed", f"{reason}, but {failure.message}"
        elif self._has(seen.bus_id, wanted_w):
            state = "held"
        elif failure:  # Waiting would not mend it, so jobs run on such a card and are told.
            state, reason = "unenforced", f"{reason}, but {failure.message}"
        return Cap(state, wanted_w, reason, ask.limit_w, given_w=ask.given_w)

    def _due(self, bus_id: str, wanted_w: float, now: float) -> bool:
        track = self._tracks[bus_id]
        if track.writing or not self._settable(bus_id):
            return False
        if self._has(bus_id, wanted_w):
            # A limit that was right already still needs persistence mode, which comes with a write.
            return self._inputs[bus_id].seen.sensors.persistence is False and not track.persistence_tried
        return track.failure is None or now - track.failed_at > RETRY_AFTER_S

    def _fits(self, write: Write, limits_w: dict[str, float]) -> bool:
        raised_w = limits_w | {write.bus_id: max(write.limit_w, limits_w[write.bus_id])}
        return all(
            pool.spare_w(self.bounds, raised_w) >= 0 for pool in self.pools if write.bus_id in pool.members
        )

    def _rises(self, write: Write) -> bool:
        # While an earlier write is in doubt, the card may be at any limit from its floor up.
        card_bounds, doubted = self.bounds[write.bus_id], self._tracks[write.bus_id].doubt_w is not None
        return write.limit_w > (card_bounds.floor_w if doubted else card_bounds.counted_w + TOLERANCE_W)
