"""Counts faults that repeat, and tells from a swap whether one goes with the card or with the slot."""

import time
from collections.abc import Mapping, Sequence

from rigd.base import text
from rigd.model.logbook import LogbookEntry
from rigd.policy.health import repairs

STAYS_OUT_AT = 3
COUNTED_FOR_S = 90 * 86_400
# The fault that each check of a card finds.
FAULTS = {
    **dict.fromkeys(("lost", "given_up"), "lost"),
    **dict.fromkeys(("aer", "replays", "repeated"), "errors"),
    **dict.fromkeys(("fatal_xid", "reset"), "halt"),
    **dict.fromkeys(("thermal", "slowdown"), "heat"),
    **{check: check for check in ("missing", "corruption", "link", "bandwidth", "power_brake", "iommu")},
    **{check: check for check in ("clock", "sensor")},
}
# A swap can tell where these faults lie. Blocked copies are a matter of the host.
_WORDS = {
    "lost": "falling off the bus",
    "errors": "errors on the link",
    "halt": "fatal Xids",
    "heat": "slowing down",
    "missing": "going missing",
    "corruption": "corrupted data",
    "link": "a degraded link",
    "bandwidth": "low bandwidth",
    "power_brake": "the power brake",
    "clock": "stuck clocks",
    "sensor": "impossible readings",
}
_ORDINALS = ("second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")


def _nth_time(count: int) -> str:
    return f"{_ORDINALS[count - 2]} time" if count - 2 < len(_ORDINALS) else f"{count} times now"


def _counted(
    entries: Sequence[LogbookEntry], fault: str | None, uuid: str | None, place: str | None
) -> tuple[list[LogbookEntry], list[LogbookEntry]]:
    """Returns the recent entries of this fault: those of the card, and those in the slot."""
    since_unix_s = time.time() - COUNTED_FOR_S
    same = [each for each in entries if each.fault == fault and each.at_unix_s > since_unix_s]
    return [each for each in same if uuid and each.uuid == uuid], [
        each for each in same if place and each.place == place
    ]


def recurrence(entries: Sequence[LogbookEntry], new: LogbookEntry) -> str | None:
    """Returns words like 'third time, in this slot', or None for a first time."""
    own, here = _counted([*entries, new], new.fault, new.uuid, new.place)
    slots = len({each.place for each in own})
    if len(own) > 1 and new.place is None:
        return _nth_time(len(own))
    if len(own) > 1:
        return f"{_nth_time(len(own))}, in {'this slot' if slots == 1 else f'{slots} slots'}"
    return f"{_nth_time(len(here))} in this slot, and the first with this card" if len(here) > 1 else None


def stays_out(entries: Sequence[LogbookEntry], fault: str | None, uuid: str, place: str | None) -> bool:
    """A card that has failed in one other slot only is let back, since that slot may have been the cause."""
    own, here = _counted([each for each in entries if each.severity == "fail"], fault, uuid, place)
    is_the_cards = place is None or len({each.place for each in own}) > 1
    return len(here) >= STAYS_OUT_AT or (is_the_cards and len(own) >= STAYS_OUT_AT)


def conclusions(
    entries: Sequence[LogbookEntry], uuid: str | None, place: str | None
) -> dict[str, str | None]:
    """Returns what swaps have shown of each fault of this card or of its slot, or None before any swap."""
    faults = [each for each in entries if each.fault in _WORDS and each.place]
    own = (each.fault or "" for each in faults if each.place == place or (uuid and each.uuid == uuid))
    found = {
        fault: _conclude([each for each in faults if each.fault == fault], uuid, place)
        for fault in dict.fromkeys(own)
    }
    for fault, from_swaps in found.items():
        here = [each for each in entries if fault in (each.fault, each.repairs) and each.place == place]
        if here and here[-1].repairs and here[-1].uuid == uuid:
            day = time.strftime("%F", time.localtime(here[-1].at_unix_s))
            found[fault] = f"{repairs.verdict(fault)}. On {day}, {here[-1].text}."
            if fault == "errors" and from_swaps:
                found[fault] = f"{found[fault]} Before that, {from_swaps}"
    return {fault: words and f"{_WORDS[fault].capitalize()}: {words}" for fault, words in found.items()}


def with_next_step(found: Mapping[str, str | None]) -> list[str]:
    lines = list(filter(None, found.values()))
    if undecided := [_WORDS[fault] for fault, words in found.items() if words is None]:
        lines.append(
            f"{', '.join(undecided).capitalize()}: so far only with this card in this slot. "
            "Swap it with a sound card to tell the two apart."
        )
    return lines


def _conclude(same: Sequence[LogbookEntry], uuid: str | None, place: str | None) -> str | None:
    def cards_in(slot: str | None) -> set[str | None]:
        return {each.uuid for each in same if each.place == slot}

    own_slots = {
        each.place: each.slot for each in same if each.uuid == uuid and (uuid or each.place == place)
    }
    bad_slots = {
        e.place: e.slot for e in same if e.place in (*own_slots, place) and len(cards_in(e.place)) > 1
    }
    elsewhere = own_slots.keys() - bad_slots.keys()
    if len(elsewhere) > 1:
        return (
            f"the fault followed the card, through {' and '.join(own_slots.values())}. Suspect the card, or "
            "a riser or power cable that moved with it."
        )
    if bad_slots and elsewhere:
        return "it has struck several cards in several slots. Look for what they share, such as a supply."
    if bad_slots:
        cards = text.counted(len(set().union(*map(cards_in, bad_slots))), "card")
        suspects = (
            "the air there" if same[0].fault == "heat" else "its riser, the slot, or a cable that stayed"
        )
        where = " and ".join(bad_slots.values())
        return f"the fault stayed with the slot, at {where}, through {cards}. Suspect {suspects}."
    if own_slots:
        return (
            None
            if place in own_slots
            else f"it has not come back since the card left {' and '.join(own_slots.values())}."
        )
    if len({each.place for each in same if each.uuid in cards_in(place)}) > 1:
        return "the fault followed the card that was in this slot before."
    return "it has not come back in this slot since this card was put there."
