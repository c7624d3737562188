"""How many cards [access] max_cards leaves each member during one pass over the queue."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from rigd.base import text
from rigd.model.jobs import Want
from rigd.policy.jobs import members
from rigd.policy.jobs.cardpool import CardPool
from rigd.policy.jobs.decisions import Start


class CardQuota:
    def __init__(self, most_cards: int | None, uids: Mapping[int, int], cards: CardPool) -> None:
        self._most_cards = most_cards
        self._uids = dict(uids)
        self._cards = cards

    def take(self, job_id: int, want: Want) -> None:
        if want.member_uid is not None:
            self._uids[job_id] = want.member_uid

    def left(self, want: Want, without: Collection[int] = ()) -> int:
        """Returns how many more cards the job's user may have, once the jobs in `without` have ended."""
        if want.member_uid is None or not self._most_cards:
            return len(self._cards.all)
        tenants = (
            job_id for each in self._cards.tenants.values() for job_id in each if job_id not in without
        )
        return self._most_cards - sum(self._uids.get(job_id) == want.member_uid for job_id in tenants)

    def reason_to_wait(self, want: Want) -> str:
        has = text.counted((self._most_cards or 0) - self.left(want), "card")
        return f"waiting: its user has {has} in use, and [access] max_cards is {self._most_cards}"

    def limited(self, want: Want, usable_cards: int) -> Want:
        """For a member, `all` means as many cards as their own services and shells leave of the quota."""
        if not want.all:
            return want
        lasting = {
            job_id
            for job_id, each in self._cards.endless.items()
            if each.kind != "batch" and (want.preemptible or not each.preemptible)
        }
        most = self.left(want, without=self._uids.keys() - lasting)
        return replace(want, count=max(1, most)) if most < usable_cards else want

    def explained(self, start: Start, asked: Want, limited: Want) -> Start:
        if asked == limited or not self._most_cards:
            return start
        note = f"It does not take all cards, since {members.card_limit(self._most_cards)}."
        return Start(start.cards, (note, *start.notes))
