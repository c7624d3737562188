"""The API's handlers for caps and energy."""

from typing import Annotated

from msgspec import Meta

from rigd.base import text
from rigd.daemon import status
from rigd.daemon.api.call import Call, Fields
from rigd.daemon.rig import Rig
from rigd.errors import BadInput
from rigd.model import answers
from rigd.model.config import Price
from rigd.model.energy import Grouping
from rigd.model.jobs import ClockMhz
from rigd.model.values import PowerLimit
from rigd.policy.cards import cardlist

USUAL_DAYS = 14


class _Cards(Fields):
    gpus: str = "all"


class _Limit(_Cards, kw_only=True):
    limit: str | float

    def parsed(self) -> PowerLimit:
        try:
            return PowerLimit.parse(self.limit)
        except ValueError as error:
            raise BadInput(f"{error}.", "No cap was changed.") from None


class _Lasting(_Cards, kw_only=True):
    limit: str | float | None = None
    clock_mhz: ClockMhz | None = None


class _Period(Fields):
    by: Grouping = "day"
    days: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    month: Annotated[str, Meta(pattern="^[0-9]{4}-(0[1-9]|1[0-2])$")] | None = None


class _Reprice(_Period, kw_only=True):
    price_per_kwh: Price


async def power(call: Call) -> answers.Power:
    return _power_report(call.rig, call.query(_Cards).gpus)


async def set_power(call: Call) -> answers.Power:
    asked = await call.body(_Lasting)
    if asked.limit is None and not asked.clock_mhz:
        raise BadInput("there is neither a limit nor a clock to set.", "Give `limit` or `clock_mhz`.")
    limit = None if asked.limit is None else _Limit(limit=asked.limit).parsed()
    await call.rig.change_limit(call.caller, asked.gpus, limit, asked.clock_mhz)
    return _power_report(call.rig, asked.gpus)


async def preview_power(call: Call) -> object:
    asked = await call.body(_Limit)
    return call.labelled(call.rig.preview_limit(asked.gpus, asked.parsed()))


async def reset_power(call: Call) -> answers.Power:
    await call.rig.change_limit(call.caller, call.query(_Cards).gpus, None)
    return await power(call)


def _power_report(rig: Rig, gpus: str) -> answers.Power:
    now = status.report(rig)
    cards = cardlist.select(gpus, now.gpus)
    return {
        "simulated": now.simulated,
        "gpus": cards,
        "circuits": now.circuits,
        "psus": now.psus,
        "warnings": now.warnings,
        "schedule": now.schedule,
    }


async def energy(call: Call) -> object:
    asked = call.query(_Period)
    days = asked.days or (USUAL_DAYS if asked.by == "day" and not asked.month else None)
    call.rig.meter.save_soon()
    await call.rig.next_pass()
    return call.labelled(call.rig.meter.bill(asked.by, days, asked.month))


async def reprice(call: Call) -> object:
    asked, rig = await call.body(_Reprice), call.rig
    if not (asked.days or asked.month):
        raise BadInput("a new price needs a period.", "Add --days or --month.")
    rig.meter.save_soon()
    await rig.next_pass()
    first_day, last_day, costs = rig.meter.reprice(asked.price_per_kwh, asked.days, asked.month)
    currency = rig.config.energy.currency
    rig.jobs.set_costs(costs, currency)
    price = text.money(asked.price_per_kwh, currency)
    rig.events.record("config", f"{call.caller.name} repriced {first_day} to {last_day} at {price} a kWh")
    return call.labelled(rig.meter.bill(asked.by, asked.days, asked.month))
