"""The API's handlers for caps, energy and the history of readings."""

from typing import Annotated

import msgspec
from msgspec import Meta

from rigd.daemon import status
from rigd.daemon.api.call import Call, Fields
from rigd.daemon.cards.history import CARD_SERIES, KEPT_S, STEP_S
from rigd.daemon.rig import Rig
from rigd.errors import BadInput
from rigd.model.values import PowerLimit
from rigd.policy.cards import cardlist


class _Cards(Fields):
    gpus: str = "all"


class _Limit(_Cards, kw_only=True):
    limit: str | float

    def parsed(self) -> PowerLimit:
        try:
            return PowerLimit.parse(self.limit)
        except ValueError as error:
            raise BadInput(f"{error}.", "No cap was changed.") from None


class _Span(_Cards):
    seconds: Annotated[int, Meta(ge=1, le=KEPT_S)] = 120


class _Days(Fields):
    days: Annotated[int, Meta(ge=1, le=100_000)] = 14


async def power(call: Call) -> object:
    return _power_report(call.rig, call.query(_Cards).gpus)


async def set_power(call: Call) -> object:
    asked = await call.body(_Limit)
    await call.rig.change_limit(call.caller, asked.gpus, asked.parsed())
    return _power_report(call.rig, asked.gpus)


async def preview_power(call: Call) -> object:
    asked = await call.body(_Limit)
    return call.labelled(call.rig.preview_limit(asked.gpus, asked.parsed()))


async def reset_power(call: Call) -> object:
    await call.rig.change_limit(call.caller, call.query(_Cards).gpus, None)
    return await power(call)


def _power_report(rig: Rig, gpus: str) -> object:
    now = status.report(rig)
    cards = cardlist.select(gpus, now.gpus)
    return {
        "simulated": now.simulated,
        "gpus": cards,
        "circuits": now.circuits,
        "psus": now.psus,
        "warnings": now.warnings,
    }


async def energy(call: Call) -> object:
    prices = msgspec.structs.asdict(call.rig.config.energy)
    return {"simulated": call.rig.simulated, **prices, "days": call.rig.meter.days(call.query(_Days).days)}


async def history(call: Call) -> object:
    asked, cards, series = call.query(_Span), call.rig.cards(), call.rig.history.series
    return {
        "simulated": call.rig.simulated,
        "interval_s": STEP_S,
        "gpus": [
            {"bus_id": card.bus_id, **{key: series(card.bus_id, key, asked.seconds) for key in CARD_SERIES}}
            for card in cardlist.select(asked.gpus, cards)
        ],
        "circuits": [
            {"name": circuit.name, "draw_w": series(circuit.name, "draw_w", asked.seconds)}
            for circuit in call.rig.power.budget_use(cards)[0]
        ],
    }
