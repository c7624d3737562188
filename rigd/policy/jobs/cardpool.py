"""The cards during one pass over the queue: which could serve a job, which have room, and which it gets."""

import math
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from rigd.base import text
from rigd.model.cards import Card, name_cards
from rigd.model.jobs import Want
from rigd.policy.cards import vram
from rigd.policy.cards.states import failing, obstacle
from rigd.policy.jobs.decisions import Start, Wait
from rigd.policy.jobs.endless import Endless
from rigd.policy.jobs.placement import bus_ids, explain, place
from rigd.policy.power.admission import Headroom, Shortfall

PROBE = 0  # A probe takes cards as a job does, under this id.
_NAME_IT = "name it in --gpus to use it all the same"


class CardPool:
    def __init__(self, cards: Sequence[Card], endless: Mapping[int, Endless]) -> None:
        self.all = cards
        self.endless = dict(endless)
        self.obstacles = {card.bus_id: why for card in cards if (why := obstacle(card))}
        self.failures = {card.bus_id: f"{why}; {_NAME_IT}" for card in cards if (why := failing(card))}
        self.tenants = {
            card.bus_id: [*card.job_ids, PROBE] if card.probe else list(card.job_ids) for card in cards
        }
        self.room_bytes = {card.bus_id: vram.room_bytes(card) for card in cards}

    @property
    def preemptible(self) -> dict[int, Endless]:
        return {job_id: each for job_id, each in self.endless.items() if each.preemptible}

    def left_out(self, want: Want) -> dict[str, str]:
        reasons = ((card, self.obstacles.get(card.bus_id) or vram.too_small(want, card)) for card in self.all)
        found = {card.bus_id: why for card, why in reasons if why}
        if want.all:
            found = self._kept_by_services(want) | found
        return found if want.uuids else self.failures | found

    def _kept_by_services(self, want: Want) -> dict[str, str]:
        staying = [
            job_id
            for job_id, each in self.endless.items()
            if each.kind == "service" and (want.preemptible or not each.preemptible)
        ]
        passing = self.preemptible.keys() - staying
        return {
            card.bus_id: f"{card.label} is held by job {job_id}, a service"
            for job_id in staying
            for card in self.held_by([job_id])
            if not self.has_room(want, card, without=passing)
        }

    def held_by(self, job_ids: Collection[int]) -> list[Card]:
        return [card for card in self.all if any(job_id in job_ids for job_id in self.tenants[card.bus_id])]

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

    def has_room(self, want: Want, card: Card, without: Collection[int] = ()) -> bool:
        """Returns True if the job fits on the card, once the services in `without` have left."""
        tenants = self.tenants[card.bus_id]
        leaving = [self.endless[job_id].share_bytes or 0 for job_id in without if job_id in tenants]
        room_bytes = self.room_bytes[card.bus_id] + sum(leaving)
        return len(leaving) == len(tenants) or room_bytes >= (want.share_bytes or math.inf)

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

    def most_that_fit(self, want: Want, free: Sequence[Card], headroom: Headroom) -> Sequence[Card]:
        """Picks as many of the free cards as there are watts for, and at least one."""
        chosen = free
        while len(chosen) > 1 and headroom.shortfall(bus_ids(chosen)):
            chosen = self.choose(replace(want, count=len(chosen) - 1), free, headroom)
        return chosen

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
        if want.takes_free and (taken := [c for c in self.all if self.tenants[c.bus_id] and c not in chosen]):
            notes.append(f"Left out, as not free: {name_cards(taken)}.")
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
        if want.kind != "batch" and not want.time_limit_s:
            self.endless[job_id] = Endless(want.kind, want.preemptible, share_bytes=want.share_bytes)
        for bus_id in bus_ids(chosen):
            self.tenants[bus_id].append(job_id)
            self.room_bytes[bus_id] = self.room_bytes[bus_id] - want.share_bytes if want.share_bytes else 0
