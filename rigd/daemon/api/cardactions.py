"""What the owner does to single cards, and the probes that they ask for."""

import sqlite3
import time
from collections.abc import Sequence
from typing import Literal

from rigd.base import text
from rigd.daemon.rig import Rig
from rigd.errors import BadInput, Forbidden, RigError
from rigd.model.cards import Card
from rigd.model.health import Exclusion
from rigd.model.jobs import Caller
from rigd.model.logbook import CardPast
from rigd.model.probes import Probe
from rigd.model.readings import Sighting
from rigd.policy import probes
from rigd.policy.cards import cardlist
from rigd.policy.jobs.placement import bus_ids


def sighting_of(rig: Rig, card: Card) -> Sighting:
    return next(seen for seen in rig.inventory.sightings if seen.bus_id == card.bus_id)


def known_cards(rig: Rig, gpus: str, but: Sequence[Card] = ()) -> list[tuple[Card, str]]:
    chosen = [card for card in cardlist.select(gpus, rig.cards()) if card.bus_id not in bus_ids(but)]
    known = [(card, card.uuid) for card in chosen if card.uuid and card.uuid in rig.registry.ledger.cards]
    if len(known) < len(chosen) and not cardlist.is_all(gpus):
        card = next(card for card in chosen if card.uuid not in rig.registry.ledger.cards)
        raise BadInput(
            f"{card.label} is {card.state}: {card.reason}.", "rigd has never reached it; leave it out."
        )
    return known


def conclude(rig: Rig, caller: Caller, said: Sequence[tuple[Card, str]]) -> list[str]:
    unsaved = []
    try:
        rig.store.save_record(rig.registry.ledger)
    except sqlite3.Error as error:
        unsaved.append(
            f"That holds now, but is not stored yet: {error}. A restart before then would undo it."
        )
    for card, words in said:
        rig.events.record("card", f"{card.label}: {words} (by {caller.name})", [card.bus_id])
    rig.review()
    rig.wake()
    return [f"{card.label}: {words}." for card, words in said] + unsaved


def drain(rig: Rig, caller: Caller, gpus: str, reason: str | None) -> list[str]:
    said = []
    for card, uuid in known_cards(rig, gpus):
        why = text.printable(reason or f"{caller.name} took it out")
        rig.registry.ledger.cards[uuid].drain = Exclusion("drained", why, time.time())
        words = "drained"
        if card.job_ids:
            verb = "runs" if len(card.job_ids) == 1 else "run"
            words += f"; {text.numbered('job', card.job_ids)} {verb} on to the end"
        said.append((card, words))
    return conclude(rig, caller, said)


def undrain(rig: Rig, caller: Caller, gpus: str) -> list[str]:
    named = [] if cardlist.is_all(gpus) else cardlist.select(gpus, rig.cards())
    dismissed = [card for card in named if rig.registry.is_dismissed(sighting_of(rig, card))]
    chosen, said = known_cards(rig, gpus, dismissed), [(card, "no longer dismissed") for card in dismissed]
    if (gone := [card for card, _ in chosen if card.state in ("lost", "missing")]) and not cardlist.is_all(
        gpus
    ):
        raise RigError(
            f"{gone[0].label} is {gone[0].state}: {gone[0].reason}.", "It has to answer first; reboot."
        )
    for card in dismissed:
        rig.registry.undo_dismissal(sighting_of(rig, card))
    for card, uuid in chosen:
        if card not in gone:
            rig.registry.ledger.cards[uuid].drain = None
            rig.registry.release(uuid)
            rig.health.forgive(card.bus_id)
            said.append(
                (card, "back in use" if card.hold else "was in use already; its past errors are forgotten")
            )
    return conclude(rig, caller, said)


def history(rig: Rig, gpus: str) -> list[CardPast]:
    return [
        rig.registry.logbook.past(sighting_of(rig, card), card) for card in cardlist.select(gpus, rig.cards())
    ]


async def identify(rig: Rig, caller: Caller, gpus: str, seconds: float) -> tuple[Card, Probe | None]:
    """Spins a card's fans up, or pulses a load where they cannot be set. Zero seconds ends it."""
    chosen = cardlist.select(gpus, rig.cards())
    if len(chosen) != 1:
        raise BadInput(f"that names {text.counted(len(chosen), 'card')}.", "Identify one at a time.")
    card = chosen[0]
    seen = sighting_of(rig, card)
    if not seen.answers:
        raise RigError(
            f"{card.where} is {card.state}, so it cannot be told to do anything.",
            "Identify its neighbours, and it is the one left over.",
        )
    async with rig.turn:
        if not (fault := await rig.fans.identify(seen, seconds)):
            await rig.fans.advance(rig.cards(), rig.scheduled.now.fan_max_percent)
            return card, None
    if probes.in_the_way([card]) or card.state == "quarantined":
        raise RigError(
            f"its fans cannot be set ({fault.message}), and it is {card.state}.",
            "A load can be pulsed on an idle card only.",
        )
    return card, rig.prober.ask(
        "pulse", caller.uid, [card], [f"Its fans cannot be set: {fault.message}."], seconds
    )


def probe(rig: Rig, caller: Caller, admin: bool, kind: Literal["bench", "links"], gpus: str) -> Probe:
    cards, results = rig.cards(), rig.results.record
    if fault := rig.inventory.nvml.fault or rig.health.mismatch:
        raise RigError(f"no probe can run: {fault.message}.", "`rigctl health` has advice.")
    if rig.health.reboot_signs:
        raise RigError("no probe can run, since NVIDIA's driver has had a fatal error.", "Reboot the host.")
    named = None if cardlist.is_all(gpus) else cardlist.select(gpus, cards)
    is_check = kind == "links"  # That is how the owner tries a drained card after a repair.
    chosen, notes = probes.choose(cards, named, is_check, is_check and admin, results)
    if not admin and (
        risky := [
            card for card in named or () if card.hold or card.uuid in results.barred or not card.schedulable
        ]
    ):
        raise Forbidden(
            f"{risky[0].label} is out of use, and only root and admins may probe it.",
            "Run the command with sudo.",
        )
    if not chosen and kind == "bench":
        raise RigError("no card can be probed.", " ".join(notes[:1]))
    return rig.prober.ask(kind, caller.uid, chosen, notes)
