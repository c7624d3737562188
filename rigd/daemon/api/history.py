"""The API's handlers for the past: the readings, the events and the report."""

import asyncio
import typing
from typing import Annotated

import msgspec
from msgspec import Meta

from rigd.daemon import report as reports
from rigd.daemon.api.call import Call, Count, Fields, Seconds
from rigd.errors import BadInput
from rigd.model import answers
from rigd.model.events import EventFilter, EventKind
from rigd.model.history import ALL_CARDS
from rigd.policy.cards import cardlist
from rigd.policy.history import series
from rigd.policy.history.tiers import DAY_S, HOUR_S, TIERS

EACH_SECOND_UP_TO_S = 1800
USUAL_POINTS = 750
Period = Annotated[int, Meta(ge=1, le=TIERS[-1].kept_s)]
UnixTime = Annotated[float, Meta(ge=-(2**35), le=2**35)]


class _Span(Fields):
    gpus: str = "all"
    seconds: Period = 120
    until_unix_s: UnixTime | None = None
    points: Annotated[int, Meta(ge=1, le=HOUR_S)] | None = None


class _Report(Fields):
    seconds: Period = DAY_S


class _Events(Fields):
    after: Count | None = None
    most: Count = 50
    timeout_s: Seconds = 0
    since_unix_s: UnixTime | None = None
    kinds: str | None = None
    gpus: str | None = None
    job: Count | None = None


async def history(call: Call) -> object:
    asked, rig = call.query(_Span), call.rig
    cards = rig.cards()
    chosen = [] if cardlist.is_word(asked.gpus, "none", cards) else cardlist.select(asked.gpus, cards)
    points = asked.points or (asked.seconds if asked.seconds <= EACH_SECOND_UP_TO_S else USUAL_POINTS)
    window = rig.history.window(asked.seconds, asked.until_unix_s, points)
    frames = await rig.history.frames(window, {ALL_CARDS, *(card.uuid for card in chosen if card.uuid)})
    gpus = []
    for card in chosen:
        found = series.of_card([frame.cards.get(card.uuid or "") for frame in frames])
        gpus.append(msgspec.Raw(msgspec.json.encode({"bus_id": card.bus_id, **found})))
        await asyncio.sleep(0)  # A long answer must not hold up the caps.
    circuits, psus = rig.power.budget_use(cards)
    return {
        "simulated": rig.simulated,
        "start_unix_s": round(rig.history.unix_s(window.start_s), 1),
        "interval_s": window.step_s,
        "gpus": gpus,
        "total": series.of_card([frame.cards.get(ALL_CARDS) for frame in frames]),
        "circuits": [
            {"name": each.name, **series.of_budget([frame.circuits.get(each.name) for frame in frames])}
            for each in circuits
        ],
        "psus": [
            {"name": each.name, **series.of_budget([frame.psus.get(each.name) for frame in frames])}
            for each in psus
        ],
        "reboots": rig.history.reboots(window.start_s, window.end_s),
    }


async def report(call: Call) -> object:
    return call.labelled(reports.make(call.rig, call.query(_Report).seconds, call.view))


async def events(call: Call) -> answers.Events:
    asked, rig = call.query(_Events), call.rig
    cards = [] if asked.gpus is None else cardlist.select(asked.gpus, rig.cards())
    wanted = EventFilter(
        asked.since_unix_s,
        () if asked.kinds is None else _parse_kinds(asked.kinds),
        asked.job,
        tuple(card.uuid for card in cards if card.uuid),
        tuple(card.bus_id for card in cards),
    )
    return {
        "simulated": rig.simulated,
        "events": await rig.events.after(asked.after, asked.most, asked.timeout_s, wanted),
    }


def _parse_kinds(typed: str) -> tuple[str, ...]:
    known = sorted(set(typing.get_args(EventKind)) - {"report"})  # The daily report is sent, and not stored.
    kinds = typed.lower().replace("-", "_").replace(",", " ").split() or [typed]
    if unknown := [kind for kind in kinds if kind not in known]:
        raise BadInput(f"there is no kind of event {unknown[0]!r}.", f"Choose from {', '.join(known)}.")
    return tuple(dict.fromkeys(kinds))
