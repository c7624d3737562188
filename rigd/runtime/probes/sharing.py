"""Finds which cards compete, with a run for each group and none for each pair."""

from collections.abc import Callable, Iterator, Mapping, Sequence

SLOWED = 0.85
RELIEVED = 1.08

Rates = Mapping[int, float]
# The uplink if sysfs shows one, the cards, and their GB/s in all.
Group = tuple[str | None, list[int], float]


def find(
    alone: Rates,
    all_at_once: Rates,
    uplinks: Mapping[str, list[int]],
    measure: Callable[[Sequence[int]], Rates],
) -> list[Group]:
    groups: list[Group] = []
    explained = dict(alone)  # The lowest rate of each card that a known uplink accounts for.
    for uplink, below in uplinks.items():
        if len(members := [card for card in below if card in alone]) > 1:
            found = measure(members)
            groups.append((uplink, members, sum(found.values())))
            explained |= {card: min(explained[card], rate) for card, rate in found.items()}
    suspects = [card for card in alone if all_at_once[card] < SLOWED * explained[card]]
    return groups + list(_unseen(suspects, all_at_once, measure))


def _unseen(suspects: list[int], before: Rates, measure: Callable[[Sequence[int]], Rates]) -> Iterator[Group]:
    """Yields the groups that sysfs does not show. With one card left out, those in its group speed up."""
    while len(suspects) > 1:
        first, rest = suspects[0], suspects[1:]
        after = measure(rest)
        # Among many, one less hardly shows. Then they all share something large, such as the host's memory.
        sharers = [card for card in rest if after[card] > RELIEVED * before[card]] or rest
        yield None, [first, *sharers], sum(before[card] for card in (first, *sharers))
        suspects, before = [card for card in rest if card not in sharers], after
