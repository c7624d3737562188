"""The cards that waiting services name or last ran on.

Other services and shells avoid those cards where they can. They never end by themselves, so the service
that lost its card, as after a reboot, would wait for ever.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from rigd.model.cards import Card
from rigd.model.jobs import Want


class ReturningServices:
    def __init__(self, queue: Iterable[Want], cards: Sequence[Card]) -> None:
        self._cards = cards
        self._bus_ids = {card.uuid: card.bus_id for card in cards}
        self._needs = Counter(
            (bus_id, want.preemptible)
            for want in queue
            if want.kind == "service"
            for bus_id in self._own(want)
        )

    def unneeded(self, want: Want, cards: Sequence[Card]) -> list[Card]:
        """Returns the cards that no other service needs, except one that would step aside for this job."""
        own = self._own(want) if want.kind == "service" else ()

        def others_on(bus_id: str) -> int:
            yielding = self._needs[bus_id, True] if want.preemptible else 0
            return self._needs[bus_id, False] + yielding - (bus_id in own)

        return [card for card in cards if others_on(card.bus_id) <= 0]

    def for_all(self, want: Want, cards: list[Card]) -> list[Card]:
        """Returns what `all` means for a service. While others wait, it takes no more than it had."""
        unneeded = self.unneeded(want, self._cards)
        if len(unneeded) == len(self._cards):
            return cards
        earlier = [card for card in cards if card.bus_id in want.earlier_gpus]
        return earlier or [card for card in cards if card in unneeded] or cards

    def _own(self, want: Want) -> Collection[str]:
        return [self._bus_ids.get(uuid, "") for uuid in want.uuids] or want.earlier_gpus
