"""The API's handlers for health, links, probes and single cards."""

from typing import Annotated, Literal

from msgspec import Meta

from rigd.base import text
from rigd.daemon.api import accepting, cardactions
from rigd.daemon.api.call import Call, Fields, Seconds
from rigd.daemon.history import backfill
from rigd.errors import BadInput, Forbidden, RigError
from rigd.model import answers, faultnames
from rigd.model.health import verdict
from rigd.policy.cards import cardlist
from rigd.policy.health.capture import capture as write_capture
from rigd.policy.history.tiers import DAY_S
from rigd.policy.links.topology import topology

SURVEY_DEADLINE_S = 25


class _Cards(Fields):
    gpus: str


class _Drain(_Cards):
    reason: Annotated[str, Meta(max_length=200)] | None = None


class _Settled(_Cards):
    only: accepting.Subject | None = None


class _Accept(_Settled):
    preview: bool = False


class _Identify(_Cards):
    seconds: Annotated[float, Meta(ge=0, le=600)] = 30


class _Probe(Fields):
    kind: Literal["bench", "links"] = "bench"
    gpus: str = "all"


class _Wait(Fields):
    timeout_s: Seconds = 0


class _Fault(Fields):
    fault: str
    gpus: str | None = None
    value: str | None = None


async def health(call: Call) -> answers.Health:
    findings = call.rig.findings()
    return {"simulated": call.rig.simulated, "status": verdict(findings), "findings": findings}


async def topo(call: Call) -> object:
    rig = call.rig
    found = topology(
        rig.cards(), rig.inventory.sightings, rig.links.paths, rig.results.record, rig.inventory.nvml.peers
    )
    return call.labelled(found)


async def results(call: Call) -> answers.Bench:
    stored = call.rig.results.record
    links = sorted(stored.links.values(), key=lambda result: result.bus_id)
    allreduce = next(iter(stored.allreduces), None)
    return {"simulated": call.rig.simulated, "links": links, "shared": stored.shared, "allreduce": allreduce}


async def start_probe(call: Call) -> object:
    asked = await call.body(_Probe)
    return call.labelled(cardactions.probe(call.rig, call.caller, call.admin, asked.kind, asked.gpus))


async def probe(call: Call) -> object:
    return call.labelled(
        await call.rig.prober.get(int(call.http.match_info["probe"]), call.query(_Wait).timeout_s)
    )


async def cancel_probe(call: Call) -> object:
    found = await call.rig.prober.get(int(call.http.match_info["probe"]))
    if not call.admin and found.uid != call.caller.uid:
        raise Forbidden("that probe is another user's.", "Ask them, or use sudo.")
    call.rig.prober.cancel(found.id)
    return call.labelled(await call.rig.prober.get(found.id))


def _said(call: Call, lines: list[str]) -> answers.Messages:
    return {"simulated": call.rig.simulated, "messages": lines}


async def drain(call: Call) -> answers.Messages:
    asked = await call.body(_Drain)
    return _said(call, cardactions.drain(call.rig, call.caller, asked.gpus, asked.reason))


async def undrain(call: Call) -> answers.Messages:
    return _said(call, cardactions.undrain(call.rig, call.caller, (await call.body(_Cards)).gpus))


async def accept(call: Call) -> answers.Messages | answers.AcceptPreview:
    asked = await call.body(_Accept)
    if not asked.preview:
        return _said(call, accepting.accept(call.rig, call.caller, asked.gpus, asked.only))
    lines, has_failure = accepting.preview(call.rig, asked.gpus, asked.only)
    return {"simulated": call.rig.simulated, "messages": lines, "has_failure": has_failure}


async def unaccept(call: Call) -> answers.Messages:
    asked = await call.body(_Settled)
    return _said(call, accepting.unaccept(call.rig, call.caller, asked.gpus, asked.only))


async def history(call: Call) -> answers.CardPasts:
    return {"simulated": call.rig.simulated, "gpus": cardactions.history(call.rig, call.query(_Cards).gpus)}


async def identify(call: Call) -> answers.Identified:
    asked = await call.body(_Identify)
    card, pulse = await cardactions.identify(call.rig, call.caller, asked.gpus, asked.seconds)
    how = "takes a load one second in two" if pulse else "has its fans at full speed"
    line = f"{card.where} {how} for {asked.seconds:g} s." if asked.seconds else f"{card.where} is as it was."
    return {"simulated": call.rig.simulated, "messages": [line], "probe": pulse}


async def capture(call: Call) -> answers.Capture:
    rig, nvml = call.rig, call.rig.inventory.nvml
    if not (cards := [card for card in rig.cards() if card.bus_id in rig.links.paths]):
        raise RigError("there is no card to capture.", "`rigctl health` says why.")
    bridged = sum(bool(card.nvlink_peers) for card in cards) // 2
    content = write_capture(
        rig.health.facts(cards, {}, None),
        rig.links.paths,
        nvml.driver.version if nvml.driver else None,
        len(nvml.peers or ()) > bridged,
        rig.config.circuits,
        rig.cabling.resolved.on_no_circuit,
    )
    return {"simulated": rig.simulated, "rig_file": content}


async def survey_nvml(call: Call) -> object:
    return call.labelled(await call.rig.inventory.nvml.survey(SURVEY_DEADLINE_S))


async def inject(call: Call) -> answers.Messages:
    asked, rig = await call.body(_Fault), call.rig
    if rig.machine.inject is None or rig.machine.invent_past is None:
        raise BadInput(
            "this rig is real, and takes no simulated faults.", "Start one with `rigd --sim demo`."
        )
    if asked.fault == faultnames.HISTORY:
        days, end_unix_s = faultnames.parse_days(asked.value), rig.history.first_unix_s
        past = rig.machine.invent_past(
            rig.cards(), rig.config, rig.store.last_job_id + 1, end_unix_s, days * DAY_S
        )
        backfill.store_past(rig.store, rig.recorder, past)
        rig.trends.due_at = 0
        await rig.next_pass()
        return _said(
            call,
            [f"made up {text.counted(days, 'day')} of history, with {text.counted(len(past.jobs), 'job')}"],
        )
    bus_ids = [] if asked.gpus is None else [card.bus_id for card in cardlist.select(asked.gpus, rig.cards())]
    lines = rig.machine.inject(asked.fault, bus_ids, asked.value)
    rig.inventory.sysfs.rescan()
    rig.wake()
    return _said(call, lines)
