"""The HTTP API: one table of routes, each with who may call it."""

import asyncio
import logging
import socket
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Literal

import msgspec
from aiohttp import web

from rigd.base import text
from rigd.daemon.api import health, history, jobs, power, processes
from rigd.daemon.api.call import Call, status_of
from rigd.daemon.api.requestlimits import RequestLimits
from rigd.daemon.lifecycle import Daemon
from rigd.daemon.rig import Rig
from rigd.daemon.status import report
from rigd.errors import Forbidden, RigError
from rigd.host import sockets
from rigd.model import answers
from rigd.model.events import Event

log = logging.getLogger("rigd")

BODY_LIMIT_BYTES = 16 * 2**20  # several times what the kernel allows for arguments and environment
LOCK_WAIT_S = 5
_NEED_THE_DATABASE = ("/v1/jobs", "/v1/gpus", "/v1/probes", "/v1/plan", "/v1/energy", "/v1/report")


async def status(call: Call) -> object:
    now = report(call.rig)
    return msgspec.structs.replace(now, running_jobs=list(map(call.view, now.running_jobs)))


async def reload(call: Call) -> answers.Reloaded:
    await call.daemon.reload(call.caller.name)
    now = report(call.rig)
    return {
        "simulated": now.simulated,
        "config_file": now.config_file,
        "overridden": call.rig.power.overridden(now.gpus),
        "warnings": now.warnings,
    }


async def test_notifications(call: Call) -> answers.Deliveries:
    if not call.rig.config.notify:
        raise RigError(
            "the configuration has no [[notify]] command.", "Add one, and run `sudo rigctl reload`."
        )
    message = f"This is a test from rigd, sent by {text.printable(call.caller.name)}."
    results = await call.rig.notifier.test(Event(0, "config", message, (), None, time.time(), time.time()))
    deliveries = [answers.Delivery(program=program, trouble=trouble) for program, trouble in results]
    return {"simulated": call.rig.simulated, "deliveries": deliveries}


async def metrics(call: Call) -> object:
    return _scrape(call.rig)


def _scrape(rig: Rig) -> web.Response:
    from rigd.daemon.api import metrics  # most rigs are never scraped, and need not hold the library

    energies_j = {seen.bus_id: seen.sensors.energy_j for seen in rig.inventory.sightings}
    links = {result.bus_id: result for result in rig.results.record.links.values()}
    body = metrics.render(report(rig), rig.findings(), links, energies_j)
    return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})


# user: anyone who can open the socket. admin: root, the daemon's own user, or the admin group.
# owner: the job's user, or an admin, which the handler checks for each job. private: the job's user, or root,
# who could read its files anyway.
Access = Literal["user", "admin", "owner", "private"]
Handler = Callable[[Call], Awaitable[object]]
_JOB = "/v1/jobs/{id:[0-9]{1,18}}"
_PROBE = "/v1/probes/{probe:[0-9]{1,18}}"

ROUTES: tuple[tuple[str, str, Access, Handler], ...] = (
    ("GET", "/metrics", "user", metrics),
    ("GET", "/v1/metrics", "user", metrics),
    ("GET", "/v1/status", "user", status),
    ("GET", "/v1/power", "user", power.power),
    ("PUT", "/v1/power", "admin", power.set_power),
    ("DELETE", "/v1/power", "admin", power.reset_power),
    ("POST", "/v1/power/preview", "user", power.preview_power),
    ("GET", "/v1/history", "user", history.history),
    ("GET", "/v1/report", "user", history.report),
    ("GET", "/v1/ps", "user", processes.ps),
    ("GET", "/v1/energy", "user", power.energy),
    ("POST", "/v1/energy/reprice", "admin", power.reprice),
    ("GET", "/v1/events", "user", history.events),
    ("GET", "/v1/health", "user", health.health),
    ("GET", "/v1/topo", "user", health.topo),
    ("GET", "/v1/bench", "user", health.results),
    ("POST", "/v1/probes", "user", health.start_probe),
    ("GET", _PROBE, "user", health.probe),
    ("POST", _PROBE + "/cancel", "user", health.cancel_probe),
    ("GET", "/v1/gpus/history", "user", health.history),
    ("POST", "/v1/gpus/drain", "admin", health.drain),
    ("POST", "/v1/gpus/undrain", "admin", health.undrain),
    ("POST", "/v1/gpus/accept", "admin", health.accept),
    ("POST", "/v1/gpus/unaccept", "admin", health.unaccept),
    ("POST", "/v1/gpus/identify", "admin", health.identify),
    ("GET", "/v1/capture", "user", health.capture),
    ("POST", "/v1/selftest/nvml", "user", health.survey_nvml),
    ("POST", "/v1/sim", "admin", health.inject),
    ("POST", "/v1/reload", "admin", reload),
    ("POST", "/v1/notify/test", "admin", test_notifications),
    ("POST", "/v1/plan", "user", jobs.plan),
    ("POST", "/v1/plan/offer", "user", jobs.offer),
    ("POST", "/v1/plan/team", "user", jobs.plan_team),
    ("POST", "/v1/jobs", "user", jobs.submit),
    ("GET", "/v1/jobs", "user", jobs.jobs),
    ("GET", "/v1/jobs/table", "user", jobs.table),
    ("GET", _JOB, "user", jobs.show),
    ("GET", _JOB + "/loss", "user", jobs.loss),
    ("GET", _JOB + "/wait", "user", jobs.wait),
    ("GET", _JOB + "/log", "private", jobs.log),
    *(
        ("POST", f"{path}/{handler.__name__}", "owner", handler)
        for path in (_JOB, "/v1/jobs")
        for handler in (jobs.cancel, jobs.hold, jobs.release, jobs.priority, jobs.retry)
    ),
    ("POST", "/v1/jobs/withdraw", "user", jobs.withdraw),
    ("POST", _JOB + "/reserve", "private", jobs.reserve),
    ("POST", _JOB + "/start", "private", jobs.start),
)


def _authorize(call: Call, access: Access) -> None:
    if access == "admin" and not call.admin:
        group = call.rig.config.access.admin_group
        raise Forbidden(f"only root and the group {group} may change the rig.", "Run the command with sudo.")
    if access == "private" and not call.may_read(job := call.job):
        raise Forbidden(f"job {job.id} belongs to {job.user}.", "Ask them, or use sudo.")


async def _await_database(call: Call) -> None:
    """Lets a request that writes wait a little for another program's lock, while all else goes on."""
    if error := call.rig.state_error:
        raise RigError(error.cause, error.advice)
    deadline = time.monotonic() + LOCK_WAIT_S
    writes = call.http.method != "GET" and not call.http.path.startswith("/v1/plan")
    while writes and call.rig.store.is_locked and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


def _may_wait(request: web.Request) -> bool:
    query = request.query
    return request.path.endswith("/wait") or "timeout_s" in query or query.get("follow", "0") != "0"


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
        return _refusal(status_of(error), error.cause, error.advice)
    except (msgspec.ValidationError, UnicodeError) as error:
        return _refusal(400, f"bad request: {error}.", "Correct that value.")
    except web.HTTPException as error:
        return _refusal(error.status, f"{request.method} {request.path}: {error.reason}.", "See docs/api.md.")
    except sqlite3.Error as error:
        log.error("the database failed: %s", error)
        if "full" in str(error):
            return _refusal(
                507, "the disk of rigd's state is full, so nothing was changed.", "Free some space."
            )
        advice = "Check the disk of its state folder. Running jobs are not affected."
        if "locked" in str(error):
            advice = "End the program that has rigd.db open for writing."
        return _refusal(500, f"rigd cannot use its database, so nothing was changed: {error}.", advice)


@asynccontextmanager
async def serving(daemon: Daemon, listener: socket.socket) -> AsyncIterator[None]:
    limits = RequestLimits()

    def serve(access: Access, handler: Handler) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def respond(request: web.Request) -> web.StreamResponse:
            if (transport := request.transport) is None:
                raise web.HTTPBadRequest()  # the caller has hung up already
            caller = sockets.caller_on(transport.get_extra_info("socket"))
            await limits.receive(caller, request)
            with limits.serving(caller, transport, _may_wait(request)):
                call = Call(daemon, await daemon.current_rig(), caller, request)
                await call.rig.attend(wants_readings=request.method == "GET")
                if request.path.startswith(_NEED_THE_DATABASE):
                    await _await_database(call)
                _authorize(call, access)
                try:
                    result = await handler(call)
                except ConnectionError:  # the reader of a log has gone
                    raise web.HTTPBadRequest() from None
            return result if isinstance(result, web.StreamResponse) else _json(result)

        return respond

    app = web.Application(middlewares=[_explain_errors], client_max_size=BODY_LIMIT_BYTES)
    for method, path, access, handler in ROUTES:
        app.router.add_route(method, path, serve(access, handler))
    async with _listening(app, listener, limits):
        yield


@asynccontextmanager
async def serving_metrics(daemon: Daemon, listener: socket.socket) -> AsyncIterator[None]:
    """Serves the metrics and nothing else, since users on a network cannot be told apart."""

    async def respond(_: web.Request) -> web.Response:
        rig = await daemon.current_rig()
        await rig.attend(wants_readings=True)
        return _scrape(rig)

    app = web.Application(client_max_size=1)
    app.router.add_get("/metrics", respond)
    async with _listening(app, listener, RequestLimits()):
        yield


@asynccontextmanager
async def _listening(
    app: web.Application, listener: socket.socket, limits: RequestLimits
) -> AsyncIterator[None]:
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=0.2, auto_decompress=False
    )
    await runner.setup()
    make_handler = runner.server
    assert make_handler
    server = await asyncio.get_running_loop().create_server(
        lambda: limits.protocol(make_handler), sock=listener, backlog=sockets.BACKLOG
    )
    try:
        yield
    finally:
        server.close()
        await runner.cleanup()
