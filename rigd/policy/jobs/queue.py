"""Which waiting jobs start now, and what the others wait for.

Jobs are taken in order. One that has to wait for rigd's own jobs claims the cards that it could use, and a
later job gets a claimed card only if its time limit ends soon enough. So nothing starves.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rigd.base import text
from rigd.errors import BadInput
from rigd.model.cards import Card, name_cards
from rigd.model.jobs import Want
from rigd.policy.cards import vram
from rigd.policy.cards.cardlist import possible
from rigd.policy.cards.states import failing, obstacle
from rigd.policy.jobs.placement import bus_ids, explain, place
from rigd.policy.power.admission import Headroom, Shortfall, Watts

_PROBE = 0  # A probe takes cards as a job does, under this id.
_NAME_IT = "name it in --gpus to use it all the same"


@dataclass(frozen=True)
class Start:
    cards: tuple[Card, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Wait:
    reason: str
    in_line: bool = False  # it waits for nothing but rigd's own jobs and probes


@dataclass(frozen=True)
class Stops:
    """Why jobs cannot start on this host for now."""

    every_job: str | None = None
    several_cards: str | None = None
    several_cards_briefly: str | None = None  # It soon passes, so such jobs keep their place in line.


@dataclass(frozen=True)
class Host:
    stops: Stops = Stops()
    ends_in_s: Mapping[int, float] = field(default_factory=dict)  # When jobs with a time limit end.
    reserved_bytes: Mapping[int, int] = field(default_factory=dict)  # The host memory of each running job.
    memory_bytes: int = 0  # Jobs may reserve this much in all.
    grace_s: float = 0
    backfill_s: float = 0  # the longest that a job may be delayed where its own start is unknown


@dataclass(frozen=True)
class _Claim:
    job_id: int
    lent_s: float  # a later job may have the card for this long


class _Cards:
    """The cards during one pass over the queue."""

    def __init__(self, cards: Sequence[Card]) -> None:
        self.all = cards
        self.obstacles = {card.bus_id: why for card in cards if (why := obstacle(card))}
        self.failures = {card.bus_id: f"{why}; {_NAME_IT}" for card in cards if (why := failing(card))}
        self.tenants = {
            card.bus_id: [*card.job_ids, _PROBE] if card.probe else list(card.job_ids) for card in cards
        }
        self.room_bytes = {card.bus_id: vram.room_bytes(card) for card in cards}

    def left_out(self, want: Want) -> dict[str, str]:
        reasons = ((card, self.obstacles.get(card.bus_id) or vram.too_small(want, card)) for card in self.all)
        found = {card.bus_id: why for card, why in reasons if why}
        return found if want.uuids else self.failures | found

    def candidates(self, want: Want) -> list[Card] | Wait:
        """Returns the cards that could serve once rigd's own jobs have ended."""
        left_out = self.left_out(want)
        if want.uuids:
            by_uuid = {card.uuid: card for card in self.all}
            for uuid in want.uuids:
                card = by_uuid.get(uuid)
                if why := left_out.get(card.bus_id) if card else f"card {uuid} is not in the rig":
                    return Wait(f"waiting: {why}")
            return [by_uuid[uuid] for uuid in want.uuids]
        usable, needed = [card for card in self.all if card.bus_id not in left_out], want.count or 1
        if len(usable) < needed:
            why = next(iter(self.obstacles.values() or left_out.values()), f"the rig has {len(self.all)}")
            return Wait(f"waiting for {text.counted(needed, 'usable card')}: {why}")
        return usable

    def has_room(self, want: Want, card: Card) -> bool:
        return not self.tenants[card.bus_id] or self.room_bytes[card.bus_id] >= (want.share_bytes or math.inf)

    def choose(self, want: Want, cards: Sequence[Card], headroom: Headroom) -> Sequence[Card]:
        """Picks the job's cards. One that shares joins the fullest that it fits on, to leave others whole."""
        if not want.count:
            return cards
        shared = [card for card in cards if self.tenants[card.bus_id] and self.has_room(want, card)]
        joined = sorted(shared, key=lambda card: self.room_bytes[card.bus_id])[: want.count]
        rest = [card for card in cards if card not in joined]
        if not (needed := want.count - len(joined)):
            return joined
        whole = [card for card in rest if not card.desktop_bytes]
        if needed <= len(whole) < len(rest):
            chosen = place(needed, whole, headroom)
            if not headroom.shortfall(bus_ids(chosen)):
                return [*joined, *chosen]
        return [*joined, *place(needed, rest, headroom)]

    def lack(self, want: Want, cards: Sequence[Card], headroom: Headroom) -> Shortfall | None:
        # Placing is slow, and needless where all the cards together would fit.
        return headroom.shortfall(bus_ids(cards)) and headroom.shortfall(
            bus_ids(self.choose(want, cards, headroom))
        )

    def start(self, want: Want, chosen: Sequence[Card], among: Sequence[Card], headroom: Headroom) -> Start:
        notes = [f"Left out: {why}." for why in self.left_out(want).values() if want.all]
        if uncapped := [card for card in chosen if card.cap.state == "unenforced"]:
            notes.append(f"Not capped: {name_cards(uncapped)}: {uncapped[0].cap.reason}.")
        if want.count:
            notes += (f"Avoided: {obstacle(card)}." for card in self.all if card.state == "foreign")
            notes += (f"Avoided: {why}." for why in self.failures.values())
        notes += (f"Used as named, although {failing(card)}." for card in chosen if card.failure)
        notes += (
            f"A desktop holds {text.gib(card.desktop_bytes)} of {card.label}, so the job has that much less."
            for card in chosen
            if card.desktop_bytes
        )
        if beside := [job_id for card in chosen if want.share_bytes for job_id in self.tenants[card.bus_id]]:
            notes.append(f"Placement: {name_cards(chosen)}, shared with {text.numbered('job', beside)}.")
        elif len(chosen) < len(among):
            notes.append(explain(chosen, among, headroom))
        return Start(tuple(chosen), tuple(notes))

    def take(self, job_id: int, want: Want, chosen: Sequence[Card]) -> None:
        for bus_id in bus_ids(chosen):
            self.tenants[bus_id].append(job_id)
            self.room_bytes[bus_id] = self.room_bytes[bus_id] - want.share_bytes if want.share_bytes else 0


class _Pass:
    def __init__(self, cards: Sequence[Card], watts: Watts, host: Host) -> None:
        self.changes = 0  # while this stands still, the same want gets the same answer
        self._cards = _Cards(cards)
        self._watts = watts
        self._host = host
        self._claims: dict[str, _Claim] = {}
        self._ends_in_s = dict(host.ends_in_s)
        self._reserved_bytes = dict(host.reserved_bytes)
        self._prospects = functools.cache(self._find_prospects)

    def decide(self, job_id: int, want: Want) -> Start | Wait:
        candidates = self._prospects(want)
        if isinstance(candidates, Wait):
            return candidates
        cards, now = self._cards, self._watts.now
        needed, wanted = want.count or len(candidates), bus_ids(candidates)
        span_s = (want.time_limit_s or math.inf) + self._host.grace_s
        free = [card for card in candidates if cards.has_room(want, card) and self._is_lent(card, span_s)]
        if self._host.stops.several_cards_briefly and needed > 1:
            return self._wait(job_id, want, f"waiting: {self._host.stops.several_cards_briefly}", wanted)
        if len(free) < needed:
            what = f"{text.gib(want.share_bytes)} on " if want.share_bytes else ""
            reason = f"waiting for {what}{text.counted(needed, 'card')}, {self._behind(wanted)}"
            return self._wait(job_id, want, reason, wanted, self._lendable_s(want, candidates, needed))
        chosen = cards.choose(want, free, now)
        if lack := now.shortfall(bus_ids(chosen)):
            near = [*wanted, *(member for pool in now.pools_of(wanted) for member in pool.members)]
            return self._wait(job_id, want, f"waiting for watts, {self._behind(near)}: {lack}", near)
        if (
            want.memory_bytes
            and want.memory_bytes + sum(self._reserved_bytes.values()) > self._host.memory_bytes
        ):
            ahead = text.numbered("job", self._reserved_bytes)
            reason = f"waiting for {text.gib(want.memory_bytes)} of host memory, behind {ahead}"
            return self._wait(job_id, want, reason, bus_ids(chosen))
        return self._start(job_id, want, cards.start(want, chosen, free, now), span_s)

    def _find_prospects(self, want: Want) -> list[Card] | Wait:
        """Returns the job's candidates, or a wait that holds nobody up as it is not for rigd's own jobs."""
        candidates, stops = self._cards.candidates(want), self._host.stops
        if stops.every_job:
            return Wait(f"waiting: {stops.every_job}")
        if isinstance(candidates, Wait):
            return candidates
        if stops.several_cards and (want.count or len(candidates)) > 1:
            return Wait(f"waiting: {stops.several_cards}")
        if (want.memory_bytes or 0) > self._host.memory_bytes:
            return Wait(
                f"waiting: jobs may now reserve only {text.gib(self._host.memory_bytes)} of host memory"
            )
        if lack := self._cards.lack(want, candidates, self._watts.later):
            return Wait(f"waiting for watts: {lack}")
        return candidates

    def _is_lent(self, card: Card, span_s: float) -> bool:
        return card.bus_id not in self._claims or span_s <= self._claims[card.bus_id].lent_s

    def _lendable_s(self, want: Want, candidates: Sequence[Card], needed: int) -> float:
        """Returns the time until the job is sure of its cards. Borrowers have limits, so it never recedes."""

        def free_in_s(card: Card) -> float:
            if card.bus_id in self._claims:
                return math.inf
            ends_in_s = (self._ends_in_s.get(job_id, math.inf) for job_id in self._cards.tenants[card.bus_id])
            return 0 if self._cards.has_room(want, card) else max(ends_in_s)

        sure_in_s = sorted(map(free_in_s, candidates))[needed - 1]
        unknown_s = self._host.backfill_s and self._host.backfill_s + self._host.grace_s
        return sure_in_s if sure_in_s < math.inf else unknown_s

    def _behind(self, cards: Iterable[str]) -> str:
        ahead = {job_id for bus_id in cards for job_id in self._cards.tenants[bus_id]}
        ahead |= {self._claims[bus_id].job_id for bus_id in cards if bus_id in self._claims}
        jobs = ahead - {_PROBE}
        names = [text.numbered("job", jobs)] if jobs else []
        if _PROBE in ahead:
            names.append("a probe")
        return f"behind {' and '.join(names)}"

    def _wait(self, job_id: int, want: Want, reason: str, cards: Sequence[str], lent_s: float = 0) -> Wait:
        if unclaimed := [bus_id for bus_id in cards if bus_id not in self._claims]:
            self._claims |= dict.fromkeys(unclaimed, _Claim(job_id, lent_s))
            self._reserve(job_id, want)  # only once it is the first in line for some card
        return Wait(reason, in_line=True)

    def _start(self, job_id: int, want: Want, start: Start, span_s: float) -> Start:
        passed = {self._claims[bus_id].job_id for bus_id in bus_ids(start.cards) if bus_id in self._claims}
        self._cards.take(job_id, want, start.cards)
        self._watts.now.take(bus_ids(start.cards))
        self._ends_in_s[job_id] = span_s
        self._reserve(job_id, want)
        note = f"It goes ahead of {text.numbered('job', passed)}, since its --time-limit is short enough."
        return Start(start.cards, (*start.notes, note)) if passed else start

    def _reserve(self, job_id: int, want: Want) -> None:
        self.changes += 1
        if want.memory_bytes:
            self._reserved_bytes[job_id] = want.memory_bytes


def schedule(
    queue: Iterable[tuple[int, Want]], cards: Sequence[Card], watts: Watts, host: Host
) -> Iterator[tuple[int, Start | Wait]]:
    this = _Pass(cards, watts, host)
    answers: dict[tuple[int, Want], Start | Wait] = {}
    for job_id, want in queue:
        if (key := (this.changes, want)) not in answers:
            answers[key] = this.decide(job_id, want)
        yield job_id, answers[key]


def preview(want: Want, cards: Sequence[Card], watts: Watts) -> Start | Wait:
    """Returns the cards that a job would get now, or else after the running jobs."""
    rig = _Cards(cards)
    candidates = rig.candidates(want)
    if isinstance(candidates, Wait):
        return candidates
    free = [card for card in candidates if rig.has_room(want, card)]
    if len(free) >= (want.count or len(candidates)) and not rig.lack(want, free, watts.now):
        return rig.start(want, rig.choose(want, free, watts.now), free, watts.now)
    if lack := rig.lack(want, candidates, watts.later):
        return Wait(f"waiting for watts: {lack}")
    rig.tenants = {bus_id: [] for bus_id in rig.tenants}
    return rig.start(want, rig.choose(want, candidates, watts.later), candidates, watts.later)


def require_room(want: Want, cards: Sequence[Card], watts: Watts, memory_bytes: int) -> None:
    """Refuses a job whose own floors are more than a budget has, or whose memory is more than the host's."""
    if (want.memory_bytes or 0) > memory_bytes:
        raise BadInput(
            f"the job can never start: --mem asks for {text.gib(want.memory_bytes or 0)}, and jobs may "
            f"reserve {text.gib(memory_bytes)} in all.",
            "Ask for less.",
        )
    own = [card for card in possible(want, cards) if not (want.all and obstacle(card))]
    if lack := _Cards(cards).lack(want, own, watts.ever):
        group = lack.pool.group
        raise BadInput(
            f"the job can never start: at their floors its cards need {group.load_w(lack.needed_w):,.0f} W"
            f"{group.where}, and {group.label} gives {group.budget_w:,.0f} W.",
            "Ask for fewer cards, or for cards on other circuits and supplies.",
        )
