"""Which waiting jobs start now, and what the others wait for.

Jobs are taken in order. One that has to wait for rigd's own jobs claims the cards that it could use, and a
later job gets a claimed card only if its time limit ends soon enough. So nothing starves. One that waits for
a job without an end claims nothing.
"""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from rigd.base import text
from rigd.errors import BadInput
from rigd.model.cards import Card
from rigd.model.jobs import Want
from rigd.policy.cards.cardlist import possible
from rigd.policy.cards.states import obstacle
from rigd.policy.jobs import endless
from rigd.policy.jobs.cardpool import PROBE, CardPool
from rigd.policy.jobs.decisions import Start, Wait
from rigd.policy.jobs.endless import Endless
from rigd.policy.jobs.placement import bus_ids
from rigd.policy.jobs.quota import CardQuota
from rigd.policy.jobs.returning import ReturningServices
from rigd.policy.power.admission import Watts


@dataclass(frozen=True)
class Stops:
    """Why jobs cannot start on this host for now."""

    every_job: str | None = None
    any_card: str | None = None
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
    endless: Mapping[int, Endless] = field(default_factory=dict)
    most_cards: int | None = None  # A member may have this many at once.
    uids: Mapping[int, int] = field(default_factory=dict)  # The user of each running job.
    without_cards: Collection[int] = ()  # The running jobs that have no card,
    most_without_cards: int = 1  # and how many of them there may be.


@dataclass(frozen=True)
class _Claim:
    job_id: int
    lent_s: float  # a later job may have the card for this long


@dataclass(frozen=True)
class _Blocked:
    reason: str
    cards: Sequence[str]  # The job would claim these.
    lent_s: float = 0


class _Pass:
    def __init__(self, cards: Sequence[Card], watts: Watts, host: Host, queue: Iterable[Want] = ()) -> None:
        self.changes = 0  # while this stands still, the same want gets the same answer
        self._cards = CardPool(cards, host.endless)
        self._watts = watts
        self._host = host
        self._claims: dict[str, _Claim] = {}
        self._making_room_for: int | None = None  # Services are stepping aside for this job.
        self._ends_in_s = dict(host.ends_in_s)
        self._ends_in_s |= {job_id: host.grace_s for job_id, each in host.endless.items() if each.preemptible}
        self._reserved_bytes = dict(host.reserved_bytes)
        self._without_cards = list(host.without_cards)
        self._quota = CardQuota(host.most_cards, host.uids, self._cards)
        self._returning = ReturningServices(queue, cards)
        self._prospects = functools.cache(self._find_prospects)

    def staying_for(self, job_id: int) -> tuple[int, ...]:
        return endless.staying_for(job_id, self._cards.endless) if self._cards.endless else ()

    def decide(self, job_id: int, asked: Want) -> Start | Wait:
        if asked.no_cards:
            return self._decide_without_cards(job_id, asked)
        prospects = self._prospects(asked)
        if isinstance(prospects, Wait):
            return prospects
        want, candidates = prospects
        wanted, briefly = bus_ids(candidates), self._host.stops.several_cards_briefly
        yielding = () if want.preemptible else self._cards.preemptible
        if (want.count or len(candidates)) > self._quota.left(want, without=yielding):
            return Wait(self._quota.reason_to_wait(want))
        if briefly and _may_take_several(want, candidates):
            return self._wait(job_id, want, _Blocked(f"waiting: {briefly}", wanted))
        if want.preemptible and self._making_room_for:  # It could take the cards, watts or quota being freed.
            return Wait(f"waiting for job {self._making_room_for} to start")
        now = self._try_now(want, candidates)
        if isinstance(now, Start):
            return self._start(job_id, want, self._quota.explained(now, asked, want))
        if want.preemptible:
            return Wait(now.reason)
        if preempts := self._to_preempt(want, candidates):
            self._making_room_for = job_id
            reason = f"waiting for {text.numbered('job', preempts)} to step aside"
            return Wait(self._wait(job_id, want, _Blocked(reason, wanted)).reason, True, preempts)
        return self._behind_endless(job_id, want, candidates) or self._wait(job_id, want, now)

    def _decide_without_cards(self, job_id: int, want: Want) -> Start | Wait:
        if self._host.stops.every_job:
            return Wait(f"waiting: {self._host.stops.every_job}")
        if len(self._without_cards) >= (most := self._host.most_without_cards):
            ahead = text.numbered("job", self._without_cards)
            return Wait(f"waiting for {ahead}, since [jobs] max_without_gpus is {most}")
        if not self._has_memory(want, self._reserved_bytes):
            ahead = (
                text.numbered("job", self._reserved_bytes) if self._reserved_bytes else "[jobs] memory_gib"
            )
            if self._has_memory(want, self._cards.endless):  # Later jobs would otherwise keep taking it.
                self._reserve(job_id, want)
            return Wait(f"waiting for {text.gib(want.memory_bytes or 0)} of host memory, behind {ahead}")
        self._without_cards.append(job_id)
        self._reserve(job_id, want)
        return Start(())

    def preview(self, asked: Want) -> Start | Wait:
        """Returns the cards that a job would get now, or else after the running jobs."""
        cards, watts = self._cards, self._watts
        if isinstance(candidates := cards.candidates(asked), Wait):
            return candidates
        want = self._quota.limited(asked, len(candidates))
        needed = want.count or len(candidates)
        free = [card for card in candidates if cards.has_room(want, card)]
        if len(free) >= needed and not cards.lack(want, free, watts.now):
            start = cards.start(want, self._choose(want, free), free, watts.now)
            return self._quota.explained(start, asked, want)
        staying = [
            job_id
            for job_id, each in cards.endless.items()
            if each.kind == "service" and not each.preemptible
        ]
        if len(others := [card for card in candidates if card not in cards.held_by(staying)]) >= needed:
            candidates = others
        if lack := cards.lack(want, candidates, watts.later):
            return Wait(f"waiting for watts: {lack}")
        cards.tenants |= {bus_id: [] for bus_id in bus_ids(candidates)}
        start = cards.start(want, cards.choose(want, candidates, watts.later), candidates, watts.later)
        return self._quota.explained(start, asked, want)

    def _choose(self, want: Want, free: Sequence[Card]) -> Sequence[Card]:
        cards, now = self._cards, self._watts.now
        if want.kind != "batch" and want.count and not want.share_bytes:
            others = self._returning.unneeded(want, free)
            free = others if len(others) >= want.count and not cards.lack(want, others, now) else free
        if not want.takes_free:
            return cards.choose(want, free, now)
        most = replace(want, count=max(1, min(len(free), self._quota.left(want))))
        return cards.most_that_fit(want, cards.choose(most, free, now), now)

    def _try_now(self, want: Want, candidates: Sequence[Card]) -> Start | _Blocked:
        cards, now = self._cards, self._watts.now
        needed, wanted = want.count or len(candidates), bus_ids(candidates)
        free = [card for card in candidates if cards.has_room(want, card) and self._is_lent(want, card)]
        if len(free) < needed or (want.takes_free and any(card.probe for card in candidates)):
            what = f"{text.gib(want.share_bytes)} on " if want.share_bytes else ""
            reason = f"waiting for {what}{text.counted(needed, 'card')}, {self._behind(wanted)}"
            return _Blocked(reason, wanted, self._lendable_s(want, candidates, needed))
        if needed > self._quota.left(want):  # Its user's own services have yet to step aside.
            return _Blocked(self._quota.reason_to_wait(want), wanted)
        chosen = self._choose(want, free)
        if lack := now.shortfall(bus_ids(chosen)):
            near = [*wanted, *(member for pool in now.pools_of(wanted) for member in pool.members)]
            return _Blocked(f"waiting for watts, {self._behind(near)}: {lack}", near)
        if not self._has_memory(want, self._reserved_bytes):
            ahead = text.numbered("job", self._reserved_bytes)
            reason = f"waiting for {text.gib(want.memory_bytes or 0)} of host memory, behind {ahead}"
            # It might choose the cards of preemptible services too, so no later job should stop one for them.
            yielding = [card for card in cards.held_by(cards.preemptible) if card in candidates]
            return _Blocked(reason, bus_ids([*chosen, *yielding]))
        return cards.start(want, chosen, free, now)

    def _has_memory(self, want: Want, beside: Iterable[int]) -> bool:
        taken_bytes = sum(self._reserved_bytes.get(job_id, 0) for job_id in beside)
        return not want.memory_bytes or want.memory_bytes + taken_bytes <= self._host.memory_bytes

    def _to_preempt(self, want: Want, candidates: Sequence[Card]) -> tuple[int, ...]:
        """Returns the services without which the job could start now, and none that it can do with."""
        services = self._cards.preemptible
        going = set(services)
        if not (going and self._fits_without(going, want, candidates)):
            return ()
        for job_id in sorted(services, key=lambda job_id: (services[job_id].is_stopping, job_id)):
            if self._fits_without(going - {job_id}, want, candidates):
                going.remove(job_id)
        return tuple(sorted(going))

    def _fits_without(self, going: Collection[int], want: Want, candidates: Sequence[Card]) -> bool:
        cards = self._cards
        cleared = [card for card in cards.held_by(going) if set(cards.tenants[card.bus_id]).issubset(going)]
        free = [c for c in candidates if cards.has_room(want, c, going) and self._is_lent(want, c)]
        return (
            min(len(free), self._quota.left(want, going)) >= (want.count or len(candidates))
            and self._has_memory(want, self._reserved_bytes.keys() - going)
            and not cards.lack(want, free, self._watts.now.with_cards(resting=bus_ids(cleared)))
        )

    def _behind_endless(self, job_id: int, want: Want, candidates: Sequence[Card]) -> Wait | None:
        """Returns a wait that holds nobody up, if the job could not start even after all that will end."""
        if not (staying := self.staying_for(job_id)):
            return None
        cards, needed = self._cards, want.count or len(candidates)
        held, passing = cards.held_by(staying), cards.endless.keys() - staying
        lost = [card for card in candidates if card in held and not cards.has_room(want, card, passing)]
        reachable = [card for card in candidates if card not in lost]
        if len(reachable) < needed:
            what, blocking = text.counted(needed, "card"), {t for c in lost for t in cards.tenants[c.bus_id]}
        elif lack := cards.lack(want, reachable, self._watts.later.with_cards(working=bus_ids(held))):
            what, blocking = "watts", {t for member in lack.pool.members for t in cards.tenants[member]}
        elif not self._has_memory(want, staying):
            what, blocking = "host memory", set(self._reserved_bytes)
        else:
            return None
        # The budget that lacks the watts may have none of them, if they have filled the better one.
        named = {other: cards.endless[other] for other in blocking.intersection(staying) or staying}
        return Wait(f"waiting for {what}, {endless.way_out(want, named)}")

    def _find_prospects(self, want: Want) -> tuple[Want, list[Card]] | Wait:
        """Returns what the job may ask for and its candidates, or a wait that is not for rigd's own jobs."""
        candidates, stops = self._cards.candidates(want), self._host.stops
        if why := stops.every_job or stops.any_card:
            return Wait(f"waiting: {why}")
        if isinstance(candidates, Wait):
            return candidates
        if want.all and want.kind == "service" and not want.share_bytes:
            candidates = self._returning.for_all(want, candidates)
        want = self._quota.limited(want, len(candidates))
        if stops.several_cards and _may_take_several(want, candidates):
            return Wait(f"waiting: {stops.several_cards}")
        if (want.memory_bytes or 0) > self._host.memory_bytes:
            return Wait(
                f"waiting: jobs may now reserve only {text.gib(self._host.memory_bytes)} of host memory"
            )
        if lack := self._cards.lack(want, candidates, self._watts.later):
            return Wait(f"waiting for watts: {lack}")
        return want, candidates

    def _span_s(self, want: Want) -> float:
        """Returns the longest that the job could keep another from its cards."""
        return (0 if want.preemptible else want.time_limit_s or math.inf) + self._host.grace_s

    def _is_lent(self, want: Want, card: Card) -> bool:
        claim = self._claims.get(card.bus_id)
        return want.preemptible or claim is None or self._span_s(want) <= claim.lent_s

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
        jobs = ahead - {PROBE}
        names = [text.numbered("job", jobs)] if jobs else []
        if PROBE in ahead:
            names.append("a probe")
        return f"behind {' and '.join(names)}"

    def _wait(self, job_id: int, want: Want, blocked: _Blocked) -> Wait:
        if unclaimed := [bus_id for bus_id in blocked.cards if bus_id not in self._claims]:
            self._claims |= dict.fromkeys(unclaimed, _Claim(job_id, blocked.lent_s))
            self._reserve(job_id, want)  # only once it is the first in line for some card
        return Wait(blocked.reason, in_line=True)

    def _start(self, job_id: int, want: Want, start: Start) -> Start:
        passed = {self._claims[bus_id].job_id for bus_id in bus_ids(start.cards) if bus_id in self._claims}
        self._cards.take(job_id, want, start.cards)
        if want.kind != "batch":  # It changes what `all` means.
            self._prospects.cache_clear()
        self._watts.now.take(bus_ids(start.cards))
        self._quota.take(job_id, want)
        self._ends_in_s[job_id] = self._span_s(want)
        self._reserve(job_id, want)
        why = "it will step aside" if want.preemptible else "its --time-limit is short enough"
        note = f"It goes ahead of {text.numbered('job', passed)}, since {why}."
        return Start(start.cards, (*start.notes, note)) if passed else start

    def _reserve(self, job_id: int, want: Want) -> None:
        self.changes += 1
        if want.memory_bytes:
            self._reserved_bytes[job_id] = want.memory_bytes


def _may_take_several(want: Want, candidates: Sequence[Card]) -> bool:
    return (len(candidates) if want.takes_free else want.count or len(candidates)) > 1


def schedule(
    queue: Iterable[tuple[int, Want]], cards: Sequence[Card], watts: Watts, host: Host
) -> Iterator[tuple[int, Start | Wait]]:
    queue = list(queue)
    this = _Pass(cards, watts, host, (want for _, want in queue))
    answers: dict[tuple[int, Want, tuple[int, ...]], Start | Wait] = {}
    for job_id, want in queue:
        if (key := (this.changes, want, this.staying_for(job_id))) not in answers:
            answers[key] = this.decide(job_id, want)
        yield job_id, answers[key]


def preview(want: Want, cards: Sequence[Card], watts: Watts, host: Host) -> Start | Wait:
    return _Pass(cards, watts, host).preview(want)


def require_room(want: Want, cards: Sequence[Card], watts: Watts, memory_bytes: int) -> None:
    """Refuses a job whose own floors are more than a budget has, or whose memory is more than the host's."""
    if (want.memory_bytes or 0) > memory_bytes:
        raise BadInput(
            f"the job can never start: --mem asks for {text.gib(want.memory_bytes or 0)}, and jobs may "
            f"reserve {text.gib(memory_bytes)} in all.",
            "Ask for less.",
        )
    own = [card for card in possible(want, cards) if not (want.all and obstacle(card))]
    if lack := CardPool(cards, {}).lack(want, own, watts.ever):
        group = lack.pool.group
        raise BadInput(
            f"the job can never start: at their floors its cards need {group.load_w(lack.needed_w):,.0f} W"
            f"{group.where}, and {group.label} gives {group.budget_w:,.0f} W.",
            "Ask for fewer cards, or for cards on other circuits and supplies.",
        )
