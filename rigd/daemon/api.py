"""The HTTP API: one table of routes, each with who may call it."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from rigd import jobfiles, text
from rigd.daemon import health_api, intake
from rigd.daemon.call import Call, Fields, Seconds
from rigd.daemon.rig import Rig
from rigd.errors import BadInput, Forbidden, NotFound, RigError
from rigd.host import sockets
from rigd.model.jobs import ClockMhz, Request
from rigd.model.values import PowerLimit
from rigd.policy import cardlist

log = logging.getLogger("rigd")

BODY_LIMIT_BYTES = 16 * 2**20  # several times what the kernel allows for arguments and environment
FOLLOW_POLL_S = 0.05
Count = Annotated[int, Meta(ge=0, le=2**62)]


class _Cards(Fields):
    gpus: str = "all"


class _Limit(_Cards, kw_only=True):
    limit: str | float


class _History(Fields):
    ended: Count | None = None


class _Wait(Fields):
    until: Literal["started", "ended"] = "ended"
    timeout_s: Seconds | None = None


class _Log(Fields):
    rank: Count | None = None
    offset: Count = 0
    follow: bool = False
    attempt: Annotated[int, Meta(ge=1, le=2**62)] | None = None


class _Retry(Fields):
    power: str | float | None = None
    clock_mhz: ClockMhz | None = None


class _Days(Fields):
    days: Annotated[int, Meta(ge=1, le=100_000)] = 14


class _Events(Fields):
    after: Count | None = None
    most: Count = 50
    timeout_s: Seconds = 0


async def status(call: Call) -> object:
    return call.rig.status()


async def power(call: Call) -> object:
    return _power_report(call.rig, call.query(_Cards).gpus)


async def set_power(call: Call) -> object:
    asked = await call.body(_Limit)
    try:
        limit = PowerLimit.parse(asked.limit)
    except ValueError as error:
        raise BadInput(f"{error}.", "No cap was changed.") from None
    await call.rig.change_limit(call.caller, asked.gpus, limit)
    return _power_report(call.rig, asked.gpus)


async def reset_power(call: Call) -> object:
    await call.rig.change_limit(call.caller, call.query(_Cards).gpus, None)
    return await power(call)


def _power_report(rig: Rig, gpus: str) -> object:
    now = rig.status()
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


async def events(call: Call) -> object:
    asked = call.query(_Events)
    found = await call.rig.events.after(asked.after, asked.most, asked.timeout_s)
    return {"simulated": call.rig.simulated, "events": found}


async def plan(call: Call) -> object:
    return call.labelled(intake.plan(call.rig, call.caller, await call.body(Request)))


async def submit(call: Call) -> object:
    return call.labelled(await intake.submit(call.rig, call.caller, await call.body(Request)))


async def jobs(call: Call) -> object:
    found = [*call.rig.store.ended_jobs(call.query(_History).ended), *call.rig.jobs.open_jobs()]
    return {"simulated": call.rig.simulated, "jobs": sorted(found, key=lambda job: job.id)}


async def show(call: Call) -> object:
    return call.labelled(call.job)


async def wait(call: Call) -> object:
    asked = call.query(_Wait)
    return call.labelled(await call.rig.jobs.wait(call.job.id, asked.until == "ended", asked.timeout_s))


async def cancel(call: Call) -> object:
    call.rig.jobs.cancel(call.job.id)
    return call.labelled(call.job)


async def retry(call: Call) -> object:
    asked = await call.body(_Retry) if call.http.body_exists else _Retry()
    return call.labelled(await intake.retry(call.rig, call.job.id, asked.power, asked.clock_mhz))


async def job_log(call: Call) -> object:
    asked, job = call.query(_Log), call.job
    attempt = asked.attempt or job.attempt
    if attempt > job.attempt:
        raise BadInput(f"job {job.id} has no attempt {attempt}.", f"Its latest is {job.attempt}.")
    earlier = attempt < job.attempt
    if not earlier and asked.rank is not None and job.ranks is not None and asked.rank >= job.ranks:
        raise BadInput(
            f"job {job.id} has no rank {asked.rank}.", f"Its ranks are {text.ranges(range(job.ranks))}."
        )
    name = jobfiles.JOB_LOG if asked.rank is None else jobfiles.rank_log(asked.rank)
    response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
    await response.prepare(call.http)
    with ExitStack() as stack:
        file, folder = None, call.rig.jobs.folder(job, attempt)
        while True:
            if file is None and (earlier or job.ranks) and (file := folder.open_file(name)):
                stack.enter_context(file).seek(min(asked.offset, os.fstat(file.fileno()).st_size))
            while file and (chunk := file.read(2**16)):
                await response.write(chunk)
                await asyncio.sleep(0)  # a fast reader of a long log must not starve the loop
            if earlier or job.ended or job.state == "held" or not asked.follow:
                return response
            job = await call.rig.jobs.wait(job.id, True, FOLLOW_POLL_S)


# user: anyone who can open the socket. owner: the job's user, or an admin. admin: root or the daemon's user.
Access = Literal["user", "owner", "admin"]
Handler = Callable[[Call], Awaitable[object]]
_JOB = "/v1/jobs/{id:[0-9]{1,18}}"
_PROBE = "/v1/probes/{probe:[0-9]{1,18}}"

ROUTES: tuple[tuple[str, str, Access, Handler], ...] = (
    ("GET", "/v1/status", "user", status),
    ("GET", "/v1/power", "user", power),
    ("PUT", "/v1/power", "admin", set_power),
    ("DELETE", "/v1/power", "admin", reset_power),
    ("GET", "/v1/energy", "user", energy),
    ("GET", "/v1/events", "user", events),
    ("GET", "/v1/health", "user", health_api.health),
    ("GET", "/v1/topo", "user", health_api.topo),
    ("GET", "/v1/bench", "user", health_api.results),
    ("POST", "/v1/probes", "user", health_api.start_probe),
    ("GET", _PROBE, "user", health_api.probe),
    ("POST", _PROBE + "/cancel", "user", health_api.cancel_probe),
    ("POST", "/v1/gpus/drain", "admin", health_api.drain),
    ("POST", "/v1/gpus/undrain", "admin", health_api.undrain),
    ("POST", "/v1/gpus/accept", "admin", health_api.accept),
    ("POST", "/v1/gpus/identify", "admin", health_api.identify),
    ("GET", "/v1/capture", "user", health_api.capture),
    ("POST", "/v1/sim", "admin", health_api.inject),
    ("POST", "/v1/plan", "user", plan),
    ("POST", "/v1/jobs", "user", submit),
    ("GET", "/v1/jobs", "user", jobs),
    ("GET", _JOB, "user", show),
    ("GET", _JOB + "/wait", "user", wait),
    ("GET", _JOB + "/log", "owner", job_log),
    ("POST", _JOB + "/cancel", "owner", cancel),
    ("POST", _JOB + "/retry", "owner", retry),
)


def _authorize(call: Call, access: Access) -> None:
    if access == "user" or call.admin:
        return
    if access == "admin":
        raise Forbidden("only root may change the rig's settings.", "Run the command with sudo.")
    if call.job.uid != call.caller.uid:
        raise Forbidden(f"job {call.job.id} belongs to {call.job.user}.", "Ask them, or use sudo.")


def _json(value: object, code: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=code, content_type="application/json")


def _refusal(code: int, cause: str, advice: str) -> web.Response:
    return _json({"error": text.printable(cause), "advice": text.printable(advice)}, code)


@web.middleware
async def _explain_errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except RigError as error:
        codes = ((NotFound, 404), (BadInput, 400), (Forbidden, 403), (RigError, 409))
        return _refusal(
            next(code for kind, code in codes if isinstance(error, kind)), error.cause, error.advice
        )
    except (msgspec.ValidationError, UnicodeError) as error:
        return _refusal(400, f"bad request: {error}.", "Correct that value.")
    except web.HTTPException as error:
        return _refusal(error.status, f"{request.method} {request.path}: {error.reason}.", "See docs/api.md.")
    except sqlite3.Error as error:
        log.error("the database failed: %s", error)
        return _refusal(500, f"rigd cannot use its database: {error}.", "Check the disk of its state folder.")


def application(rig: Rig) -> web.Application:
    def serve(access: Access, handler: Handler) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def respond(request: web.Request) -> web.StreamResponse:
            if request.transport is None:
                raise web.HTTPBadRequest()  # the caller has hung up already
            call = Call(rig, sockets.caller_on(request.transport.get_extra_info("socket")), request)
            _authorize(call, access)
            result = await handler(call)
            return result if isinstance(result, web.StreamResponse) else _json(result)

        return respond

    app = web.Application(middlewares=[_explain_errors], client_max_size=BODY_LIMIT_BYTES)
    for method, path, access, handler in ROUTES:
        app.router.add_route(method, path, serve(access, handler))
    return app
