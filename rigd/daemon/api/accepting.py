"""`gpu accept`, with which the owner says that a finding is intended, and `gpu unaccept`, which undoes it."""

import time
from collections.abc import Sequence
from typing import Literal

from rigd.base import text
from rigd.daemon.api.cardactions import conclude, known_cards, sighting_of
from rigd.daemon.rig import Rig
from rigd.model.cards import Card, name_cards
from rigd.model.health import Accepted
from rigd.model.jobs import Caller
from rigd.model.values import parse_card_id
from rigd.policy.cards import cardlist

Subject = Literal["unused", "removed", "cables", "link"]
_CHECKS: dict[Subject, tuple[str, ...]] = {
    "unused": ("driver", "lost"),
    "removed": ("missing",),
    "cables": ("cabling",),
    "link": ("link", "bandwidth"),
}


def _subjects(rig: Rig, gpus: str, only: Subject | None) -> list[tuple[Card, Subject | None]]:
    """Returns each card with the one thing that accepting it settles.

    Without `only`, the first subject that applies is chosen. Confirming a card's cables therefore
    does not accept its link too.
    """
    unstarted = {bus_id for finding in rig.findings() if finding.check == "driver" for bus_id in finding.gpus}

    def is_unreached(card: Card) -> bool:
        seen = sighting_of(rig, card)
        return (
            card.bus_id in unstarted
            or rig.registry.is_dismissed(seen)
            or (seen.is_unlisted and not card.hold)
        )

    def subject(card: Card) -> Subject | None:
        applies: dict[Subject, bool] = {
            "unused": is_unreached(card),
            "removed": card.state == "missing",
            "cables": bool(rig.cabling.doubts(card.uuid or "")),
            "link": sighting_of(rig, card).answers,
        }
        return next((name for name, does in applies.items() if does and only in (None, name)), None)

    unreached = list(filter(is_unreached, cardlist.select(gpus, rig.cards())))
    cards = [*unreached, *(card for card, _ in known_cards(rig, gpus, unreached))]
    return [(card, subject(card)) for card in cards]


def preview(rig: Rig, gpus: str, only: Subject | None) -> tuple[list[str], bool]:
    """Returns what accepting would make normal, and whether any of it is a failure."""
    chosen = _subjects(rig, gpus, only)
    silenced = [
        finding
        for finding in rig.findings()
        if any(
            name and card.bus_id in finding.gpus and finding.check in _CHECKS[name] for card, name in chosen
        )
    ]
    lines = [finding.message for finding in silenced]
    linked = (card for card, name in chosen if name == "link")
    if unseen := [c for c in linked if not all(segment.loaded_gen for segment in rig.links.paths[c.bus_id])]:
        lines.append(f"{name_cards(unseen)}: whatever speed the link next shows under load, however low.")
    return lines, any(finding.severity == "fail" for finding in silenced)


def accept(rig: Rig, caller: Caller, gpus: str, only: Subject | None = None) -> list[str]:
    said, unchanged = [], []
    for card, subject in _subjects(rig, gpus, only):
        if subject:
            undo = f"`rigctl gpu unaccept {card.uuid if subject == 'removed' else card.bus_id} --{subject}`"
            said.append((card, f"{_settle(rig, card, subject)}; {undo} undoes this"))
        elif only:
            unchanged.append(f"{card.label}: there is nothing for --{only} to accept.")
        else:
            unchanged.append(f"{card.label}: not accepted, since it is {card.state}.")
    return _conclude(rig, caller, said) + unchanged


def _settle(rig: Rig, card: Card, subject: Subject) -> str:
    if subject == "unused":
        rig.registry.dismiss(sighting_of(rig, card))
        return "accepted as a card that rigd does not use, and no longer reported"
    uuid, ledger = card.uuid or "", rig.registry.ledger
    forgotten = ledger.accepted.setdefault(uuid, Accepted())
    if subject == "removed":
        forgotten.removed = ledger.cards[uuid]
        rig.registry.forget(uuid)
        return "accepted as removed, and forgotten"
    if subject == "cables":
        forgotten.possible_budgets = rig.cabling.doubts(uuid)
        rig.cabling.set_doubts(uuid, ())
        budgets = " and ".join(rig.cabling.listed_budgets(uuid)) or "no budget"
        return f"its power cables are accepted as listed, so it counts against {budgets}"
    path = rig.links.paths[card.bus_id]
    rig.links.watch.accept(path)
    forgotten.best_gb_per_s = rig.results.forget_best(uuid) | forgotten.best_gb_per_s
    own = path[-1]
    link = text.link(own.loaded_gen, own.working_width)
    if not own.loaded_gen:
        link = f"x{own.working_width or '?'}, at the speed that it next shows under load,"
    overruled = (
        ", but `expect` in the configuration still wins" if own.expected_from == "configuration" else ""
    )
    return f"{link} is accepted as right{overruled}"


def unaccept(rig: Rig, caller: Caller, gpus: str, only: Subject | None) -> list[str]:
    ledger, named = rig.registry.ledger, {parse_card_id(item) for item in gpus.split(",")}
    restored = set()
    for uuid, forgotten in ledger.accepted.items():
        removed = forgotten.removed if only in (None, "removed") else None
        if removed and (cardlist.is_all(gpus) or named & {uuid, removed.identity.bus_id}):
            rig.registry.restore(removed)
            forgotten.removed = None
            restored.add(uuid)
    said, unchanged = [], []
    for card in cardlist.select(gpus, rig.cards()):
        undone = ["removal"] * (card.uuid in restored) + _unsettle(rig, card, only)
        if undone:
            said.append((card, f"its {' and '.join(undone)} will be checked and reported again"))
        elif not cardlist.is_all(gpus):
            unchanged.append(f"{card.label}: nothing of that kind had been accepted.")
    return _conclude(rig, caller, said) + unchanged or ["Nothing had been accepted."]


def _unsettle(rig: Rig, card: Card, only: Subject | None) -> list[str]:
    """Returns what it has undone, in words."""
    seen, uuid, undone = sighting_of(rig, card), card.uuid or "", []
    forgotten, path = rig.registry.ledger.accepted.get(uuid, Accepted()), rig.links.paths.get(card.bus_id)
    if only in (None, "unused") and rig.registry.is_dismissed(seen):
        rig.registry.undo_dismissal(seen)
        undone.append("driver")
    if only in (None, "cables") and forgotten.possible_budgets:
        rig.cabling.set_doubts(
            uuid, tuple(dict.fromkeys((*rig.cabling.doubts(uuid), *forgotten.possible_budgets)))
        )
        forgotten.possible_budgets = ()
        undone.append("power cables")
    if only in (None, "link") and path and rig.links.watch.unaccept(path):
        rig.results.restore_best(uuid, path[-1].place, forgotten.best_gb_per_s)
        forgotten.best_gb_per_s = {}
        undone.append("link")
    return undone


def _conclude(rig: Rig, caller: Caller, said: Sequence[tuple[Card, str]]) -> list[str]:
    rig.power.replan()
    rig.links.observe(rig.inventory.sightings, time.monotonic())
    return conclude(rig, caller, said)
