"""The API's handlers for jobs and their logs."""

import asyncio
import codecs
from typing import Annotated, Any, cast

import msgspec
from aiohttp import web
from msgspec import Meta

from rigd.base import text
from rigd.client import rows
from rigd.daemon.api import parts, submission
from rigd.daemon.api.call import Call, Count, Fields, Seconds
from rigd.daemon.jobs.book import Until
from rigd.errors import BadInput
from rigd.host.joblog import LogReader
from rigd.model.jobs import Bytes, ClockMhz, Job, Priority, Request, TimeLimit
from rigd.model.multirig import Seat
from rigd.runtime import jobfiles

FOLLOW_POLL_S = 0.05


class _History(Fields):
    ended: Count | None = None


class _Wait(Fields):
    until: Until = "ended"
    timeout_s: Seconds | None = None


class _Log(Fields):
    rank: Count | None = None
    offset: Count = 0
    tail_bytes: Count | None = None
    follow: bool = False
    frames: bool = False
    attempt: Annotated[int, Meta(ge=1, le=2**62)] | None = None


class _Cancel(Fields):
    ctrl_c: bool = False


class _Retry(Fields):
    gpus: str | None = None
    power: str | float | None = None
    clock_mhz: ClockMhz | None = None
    time_limit_s: TimeLimit | None = None
    memory_bytes: Bytes | None = None


class _Priority(Fields):
    priority: Priority


class _Lease(Fields):
    seconds: Annotated[float, Meta(ge=0, le=60)]


class _TeamPlan(Fields):
    request: Request
    seat: Seat


def _shown(call: Call, job: Job) -> dict[str, object]:
    return call.labelled(call.view(job))


async def plan(call: Call) -> object:
    return call.labelled(submission.plan(call.rig, call.caller, await call.body(Request)))


async def offer(call: Call) -> object:
    return call.labelled(submission.offer(call.rig, call.caller, await call.body(Request)))


async def plan_team(call: Call) -> object:
    asked = await call.body(_TeamPlan)
    return call.labelled(submission.plan(call.rig, call.caller, asked.request, asked.seat))


async def reserve(call: Call) -> object:
    offered = parts.reserve(call.rig, call.job_id, (await call.body(_Lease)).seconds)
    return {**_shown(call, call.job), "offer": offered}


async def start(call: Call) -> object:
    return _shown(call, await parts.start(call.rig, call.job_id, await call.body(Seat)))


async def submit(call: Call) -> object:
    first, job_ids = await submission.submit(call.rig, call.caller, await call.body(Request))
    return {**_shown(call, first), "ids": job_ids}


async def jobs(call: Call) -> object:
    found = call.rig.jobs.listing(call.query(_History).ended)
    return {"simulated": call.rig.simulated, "jobs": list(map(call.view, found))}


async def table(call: Call) -> object:
    found = call.rig.jobs.listing(call.query(_History).ended)
    cells = [_row(call, job) for job in found]
    lines = rows.job_table(cells, [job.priority for job in found], call.rig.simulated)
    return web.Response(text="\n".join(lines) + "\n")


def _row(call: Call, job: Job) -> tuple[str, ...]:
    """Returns a job's cells. Those of a waiting job are cached, since a queue can be long."""
    entry = call.rig.jobs.entry(job.id) if job.state == "queued" and not job.error else None
    if entry and entry.row and entry.row[0] is job:
        return entry.row[1]
    row = rows.job_row(
        cast(Any, {**msgspec.structs.asdict(call.view(job)), "plan": {"accum": job.plan.accum}})
    )
    if entry:
        entry.row = job, row
    return row


async def show(call: Call) -> object:
    return _shown(call, call.job)


async def wait(call: Call) -> object:
    asked = call.query(_Wait)
    return _shown(call, await call.rig.jobs.wait(call.job_id, asked.until, asked.timeout_s))


async def cancel(call: Call) -> object:
    asked = await call.body(_Cancel) if call.http.body_exists else _Cancel()
    call.rig.jobs.cancel(call.job_id, asked.ctrl_c)
    return _shown(call, call.job)


async def hold(call: Call) -> object:
    call.rig.jobs.hold(call.job_id, call.caller)
    return _shown(call, call.job)


async def release(call: Call) -> object:
    return _shown(call, await submission.release(call.rig, call.job_id))


async def priority(call: Call) -> object:
    call.rig.jobs.prioritise(call.job_id, (await call.body(_Priority)).priority)
    return _shown(call, await submission.settled(call.rig, call.job_id))


async def retry(call: Call) -> object:
    asked = await call.body(_Retry) if call.http.body_exists else _Retry()
    changes = {key: value for key, value in msgspec.structs.asdict(asked).items() if value is not None}
    return _shown(call, await submission.retry(call.rig, call.job_id, changes))


async def log(call: Call) -> object:
    asked, job = call.query(_Log), call.job
    attempt = asked.attempt or job.attempt
    if attempt > job.attempt:
        raise BadInput(f"job {job.id} has no attempt {attempt}.", f"Its latest is {job.attempt}.")
    ranks = range(job.first_rank, job.first_rank + (job.ranks or 0))
    if attempt == job.attempt and asked.rank is not None and ranks and asked.rank not in ranks:
        here = " on this rig" if job.hosts else ""
        raise BadInput(
            f"job {job.id} has no rank {asked.rank}{here}.", f"Its ranks are {text.ranges(ranks)}."
        )
    name = jobfiles.JOB_LOG if asked.rank is None else jobfiles.rank_log(asked.rank)
    reader = LogReader(call.rig.jobs.folder(job, attempt), name, asked.offset)
    if asked.tail_bytes is not None:
        reader.skip_to_tail(asked.tail_bytes)
    kind = "application/x-ndjson" if asked.frames else "application/octet-stream"
    response = web.StreamResponse(headers={"Content-Type": kind})
    await response.prepare(call.http)
    drawn = b""
    while True:
        over = job.ended or job.state == "held" or job.attempt > attempt
        lines, open_line = reader.read()
        last = not lines and (over or not asked.follow)
        if not asked.frames:
            await response.write(lines + open_line if last else lines)
        elif lines or (open_line and (open_line != drawn or last)):
            await response.write(_frame(reader.offset, lines, open_line, last))
            drawn = open_line
        if last:
            return response
        if lines:
            await asyncio.sleep(0)  # a fast reader of a long log must not starve the loop
        else:
            job = await call.rig.jobs.wait(job.id, "ended", FOLLOW_POLL_S)


def _frame(offset: int, lines: bytes, open_line: bytes, last: bool) -> bytes:
    whole_characters = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode(open_line, last)
    frame = {
        "offset": offset,
        "lines": lines.decode(errors="backslashreplace"),
        "open_line": whole_characters,
    }
    return msgspec.json.encode(frame) + b"\n"
