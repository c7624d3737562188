"""Which waiting jobs start now, and what the others wait for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rigd import text
from rigd.model.cards import Card, name_cards
from rigd.model.jobs import Want
from rigd.policy.cards import obstacle
from rigd.policy.placement import place


@dataclass(frozen=True)
class Start:
    cards: tuple[Card, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Wait:
    reason: str


class _Rig:
    """The cards during one pass over the queue."""

    def __init__(self, cards: Sequence[Card]) -> None:
        self.obstacles = {card.bus_id: why for card in cards if (why := obstacle(card))}
        self.cards = cards
        self.usable = [card for card in cards if card.bus_id not in self.obstacles]
        # Who has each card, or is ahead in line for it.
        self.holders = {card.bus_id: card.job_id for card in cards if card.job_id is not None}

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
        return [card for card in cards if card.bus_id not in self.holders and card.cap.state != "pending"]

    def start(self, want: Want, cards: Sequence[Card]) -> Start:
        chosen = place(want.count, cards) if want.count else cards
        notes = [f"Left out: {why}." for why in self.obstacles.values() if want == Want()]
        if uncapped := [card for card in chosen if card.cap.state == "unenforced"]:
            notes.append(f"Not capped: {name_cards(uncapped)}: {uncapped[0].cap.reason}.")
        return Start(tuple(chosen), tuple(notes))


def schedule(queue: Iterable[tuple[int, Want]], cards: Sequence[Card]) -> Iterator[tuple[int, Start | Wait]]:
    """First come, first served: a later job passes a waiting one only on cards that it cannot use.

    A job that waits for something other than rigd's own jobs holds nobody up.
    """
    rig = _Rig(cards)
    for job_id, want in queue:
        candidates = rig.candidates(want)
        if isinstance(candidates, Wait):
            yield job_id, candidates
            continue
        free = rig.free(candidates)
        needed = want.count or len(candidates)
        decision: Start | Wait
        if len(free) >= needed:
            decision = rig.start(want, free)
            free = list(decision.cards)
        elif ahead := {rig.holders[card.bus_id] for card in candidates if card.bus_id in rig.holders}:
            jobs = f"job{'s' * (len(ahead) > 1)} {text.ranges(ahead)}"
            decision = Wait(f"waiting for {text.counted(needed, 'card')}, behind {jobs}")
        else:
            decision = Wait("waiting for the power caps to be read back")
        rig.holders.update((card.bus_id, job_id) for card in free)
        yield job_id, decision


def preview(want: Want, cards: Sequence[Card]) -> Start | Wait:
    """The cards that a job would get now, or else after the running jobs."""
    rig = _Rig(cards)
    candidates = rig.candidates(want)
    if isinstance(candidates, Wait):
        return candidates
    free = rig.free(candidates)
    return rig.start(want, free if len(free) >= (want.count or len(candidates)) else candidates)
