"""Which waiting jobs start now, and what the others wait for."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rigd import text
from rigd.errors import BadInput
from rigd.model.cards import Card, name_cards
from rigd.model.jobs import Want
from rigd.policy.cardlist import may_serve
from rigd.policy.cards import obstacle
from rigd.policy.placement import bus_ids, place
from rigd.policy.power.admission import Headroom, Shortfall, Watts

_PROBE = 0  # holds cards as a job does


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
    several_cards_briefly: str | None = None  # and so they keep their place in line


class _Rig:
    """The cards during one pass over the queue."""

    def __init__(self, cards: Sequence[Card]) -> None:
        self.obstacles = {card.bus_id: why for card in cards if (why := obstacle(card))}
        self.cards = cards
        self.usable = [card for card in cards if card.bus_id not in self.obstacles]
        # Who has each card, or is ahead in line for it.
        self.holders = {card.bus_id: card.job_id or _PROBE for card in cards if card.job_id or card.probe}

    def candidates(self, want: Want) -> list[Card] | Wait:
        """The cards that could serve once rigd's own jobs have ended."""
        if want.uuids:
            by_uuid = {card.uuid: card for card in self.cards}
            for uuid in want.uuids:
                card = by_uuid.get(uuid)
                if why := self.obstacles.get(card.bus_id) if card else f"card {uuid} is not in the rig":
                    return Wait(f"waiting: {why}")
            return [by_uuid[uuid] for uuid in want.uuids]
        needed = want.count or 1
        if len(self.usable) < needed:
            why = next(iter(self.obstacles.values()), f"the rig has {len(self.cards)}")
            return Wait(f"waiting for {text.counted(needed, 'usable card')}: {why}")
        return self.usable

    def free(self, cards: Sequence[Card]) -> list[Card]:
        return [card for card in cards if card.bus_id not in self.holders]

    def start(self, want: Want, chosen: Sequence[Card]) -> Start:
        notes = [f"Left out: {why}." for why in self.obstacles.values() if want == Want()]
        if uncapped := [card for card in chosen if card.cap.state == "unenforced"]:
            notes.append(f"Not capped: {name_cards(uncapped)}: {uncapped[0].cap.reason}.")
        return Start(tuple(chosen), tuple(notes))

    def behind(self, cards: Iterable[str]) -> str:
        ahead = {self.holders[bus_id] for bus_id in cards if bus_id in self.holders}
        jobs = ahead - {_PROBE}
        names = [f"job{'s' * (len(jobs) > 1)} {text.ranges(jobs)}"] * bool(jobs) + ["a probe"] * (
            _PROBE in ahead
        )
        return f"behind {' and '.join(names)}"


def _choose(want: Want, cards: Sequence[Card], headroom: Headroom) -> Sequence[Card]:
    return place(want.count, cards, headroom) if want.count else cards


def _lack(want: Want, cards: Sequence[Card], headroom: Headroom) -> Shortfall | None:
    # Placing is slow, and needless where all the cards together would fit.
    return headroom.shortfall(bus_ids(cards)) and headroom.shortfall(bus_ids(_choose(want, cards, headroom)))


def schedule(
    queue: Iterable[tuple[int, Want]], cards: Sequence[Card], watts: Watts, stops: Stops
) -> Iterator[tuple[int, Start | Wait]]:
    """First come, first served: a later job passes a waiting one only on cards and watts that it cannot use.

    A job that waits for something other than rigd's own jobs holds nobody up.
    """
    rig = _Rig(cards)

    @functools.cache
    def prospects(want: Want) -> list[Card] | Wait:
        candidates = rig.candidates(want)
        if stops.every_job:
            return Wait(f"waiting: {stops.every_job}")
        if isinstance(candidates, Wait):
            return candidates
        if stops.several_cards and (want.count or len(candidates)) > 1:
            return Wait(f"waiting: {stops.several_cards}")
        if lack := _lack(want, candidates, watts.later):
            return Wait(f"waiting for watts: {lack}")
        return candidates

    for job_id, want in queue:
        candidates = prospects(want)
        if isinstance(candidates, Wait):
            yield job_id, candidates
            continue
        claimed = bus_ids(free := rig.free(candidates))
        needed = want.count or len(candidates)
        decision: Start | Wait
        if stops.several_cards_briefly and needed > 1:
            decision = Wait(f"waiting: {stops.several_cards_briefly}")
        elif len(free) < needed:
            decision = Wait(f"waiting for {text.counted(needed, 'card')}, {rig.behind(bus_ids(candidates))}")
        elif lack := watts.now.shortfall(bus_ids(chosen := _choose(want, free, watts.now))):
            near = [member for pool in watts.now.pools_of(bus_ids(candidates)) for member in pool.members]
            decision = Wait(f"waiting for watts, {rig.behind([*near, *bus_ids(candidates)])}: {lack}")
            claimed += [bus_id for bus_id in near if bus_id not in rig.holders]
        else:
            decision, claimed = rig.start(want, chosen), bus_ids(chosen)
            watts.now.take(claimed)
        rig.holders.update(dict.fromkeys(claimed, job_id))
        yield job_id, Wait(decision.reason, in_line=True) if isinstance(decision, Wait) else decision


def preview(want: Want, cards: Sequence[Card], watts: Watts) -> Start | Wait:
    """The cards that a job would get now, or else after the running jobs."""
    rig = _Rig(cards)
    candidates = rig.candidates(want)
    if isinstance(candidates, Wait):
        return candidates
    free = rig.free(candidates)
    if len(free) >= (want.count or len(candidates)) and not _lack(want, free, watts.now):
        return rig.start(want, _choose(want, free, watts.now))
    if lack := _lack(want, candidates, watts.later):
        return Wait(f"waiting for watts: {lack}")
    return rig.start(want, _choose(want, candidates, watts.later))


def require_watts(want: Want, cards: Sequence[Card], watts: Watts) -> None:
    """Refuses a job whose own floors are more than a budget has."""
    possible = [card for card in cards if may_serve(card) and (not want.uuids or card.uuid in want.uuids)]
    if want == Want():
        possible = _Rig(cards).usable
    if lack := _lack(want, possible, watts.ever):
        group = lack.pool.group
        raise BadInput(
            f"the job can never start: at their floors its cards need {group.load_w(lack.needed_w):,.0f} W"
            f"{group.where}, and {group.label} gives {group.budget_w:,.0f} W.",
            "Ask for fewer cards, or for cards on other circuits and supplies.",
        )
