"""The API's handlers for jobs and their logs."""

import asyncio
import codecs
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import msgspec
from aiohttp import web
from msgspec import Meta

from rigd.base import text
from rigd.client import rows
from rigd.daemon.api import changes, parts, submission
from rigd.daemon.api.call import Call, Count, Fields, Seconds, refusal_of
from rigd.daemon.jobs.book import Until
from rigd.errors import BadInput, Forbidden
from rigd.host.joblog import LogReader
from rigd.model import answers
from rigd.model.jobs import Bytes, ClockMhz, Job, JobId, Priority, Request, TimeLimit, Token
from rigd.model.multirig import Seat
from rigd.policy.jobs import members
from rigd.runtime import jobfiles

T = TypeVar("T")

FOLLOW_POLL_S = 0.05
MOST_IDS = 100_000
STUCK_READER_S = 300  # A job's output waits so long for an attached reader that takes nothing.
READER_RETURNS_WITHIN_S = 3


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
    attached: bool = False
    attempt: Annotated[int, Meta(ge=1, le=2**62)] | None = None


class _Jobs(Fields, kw_only=True):
    ids: Annotated[tuple[JobId, ...], Meta(max_length=MOST_IDS)] = ()  # Without these, the path names a job.


class _Cancel(_Jobs):
    ctrl_c: bool = False


class _Release(_Jobs):
    now: bool = False


class _Retry(_Jobs):
    gpus: str | None = None
    power: str | float | None = None
    clock_mhz: ClockMhz | None = None
    time_limit_s: TimeLimit | None = None
    memory_bytes: Bytes | None = None
    arguments: tuple[Annotated[str, Meta(pattern="^[^\0]*$")], ...] = ()


class _Priority(_Jobs):
    priority: Priority


class _Withdrawal(Fields):
    token: Token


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
    request = await call.body(Request)
    if call.has_hung_up:  # The user has given up on a daemon that was slow to answer.
        raise BadInput("the caller has gone, so no job was made.")
    first, job_ids = await submission.submit(call.rig, call.caller, request)
    return {**_shown(call, first), "ids": job_ids}


async def jobs(call: Call) -> object:
    found = await call.rig.jobs.listing(call.query(_History).ended)
    return {"simulated": call.rig.simulated, "jobs": list(map(call.view, found))}


async def table(call: Call) -> object:
    found = await call.rig.jobs.listing(call.query(_History).ended)
    cells = [_row(call, job) for job in found]
    lines = rows.job_table(cells, [job.priority for job in found], call.rig.simulated)
    return web.Response(text="\n".join(lines) + "\n")


def _row(call: Call, job: Job) -> tuple[str, ...]:
    """Returns a job's cells. Those of a waiting job are cached, since a queue can be long."""
    entry = call.rig.jobs.entry(job.id) if job.state == "queued" else None
    may_read = call.may_read(job)
    if entry and entry.row and entry.row[0] is job and entry.row[1] == may_read:
        return entry.row[2]
    shown, asdict = call.view(job), msgspec.structs.asdict
    parts = {
        "plan": {"accum": job.plan.accum},
        "progress": asdict(job.progress),
        "stall": shown.stall and asdict(shown.stall),
    }
    row = rows.job_row(cast(Any, asdict(shown) | parts))
    if entry:
        entry.row = job, may_read, row
    return row


async def show(call: Call) -> object:
    return _shown(call, call.job)


async def loss(call: Call) -> answers.LossCurve:
    points = call.rig.jobs.folder(call.job).read(jobfiles.LOSS_CURVE, list[tuple[int, float | None]])
    return {"simulated": call.rig.simulated, "points": points or []}


async def wait(call: Call) -> object:
    asked = call.query(_Wait)
    return _shown(call, await call.rig.jobs.wait(call.job_id, asked.until, asked.timeout_s))


async def _change(
    call: Call, asked: _Jobs, act: Callable[[list[Job]], changes.Refusals], may_start: bool
) -> object:
    """Acts on the job in the path, or on the body's `ids`. Of those, one's refusal does not stop the rest."""
    rig, is_single = call.rig, "id" in call.http.match_info
    job_ids = [call.job_id] if is_single else sorted(set(asked.ids))
    refusals = await changes.make(rig, job_ids, call.require_owner, act, last_first=not may_start)
    if is_single and refusals:
        raise refusals[call.job_id]
    done = [job_id for job_id in job_ids if job_id not in refusals]
    if may_start and done:
        await submission.settled(rig, done[0])
    if is_single:
        return _shown(call, call.job)
    changed, _ = await changes.look_up(rig, done, lambda _: None)
    refused = [{"id": job_id, **refusal_of(error)} for job_id, error in sorted(refusals.items())]
    return {"simulated": rig.simulated, "jobs": list(map(call.view, changed)), "refused": refused}


async def _optional_body(call: Call, record: type[T]) -> T:
    return await call.body(record) if call.http.body_exists else record()


async def cancel(call: Call) -> object:
    asked = await _optional_body(call, _Cancel)
    return await _change(call, asked, lambda found: changes.cancel(call.rig, found, asked.ctrl_c), False)


async def hold(call: Call) -> object:
    asked = await _optional_body(call, _Jobs)
    return await _change(call, asked, lambda found: changes.hold(call.rig, found, call.caller), False)


async def release(call: Call) -> object:
    asked = await _optional_body(call, _Release)
    if asked.now and not call.admin:
        raise members.not_for_members("let a job through the schedule", "Leave out --now")
    return await _change(call, asked, lambda found: changes.release(call.rig, found, asked.now), True)


async def priority(call: Call) -> object:
    asked, most = await call.body(_Priority), call.rig.config.access.max_priority

    def act(found: list[Job]) -> changes.Refusals:
        if found and asked.priority > most and not call.admin:
            raise members.not_for_members(f"give a priority above {most}", f"Give {most} or less")
        return changes.prioritise(call.rig, found, asked.priority)

    return await _change(call, asked, act, True)


async def retry(call: Call) -> object:
    asked = await _optional_body(call, _Retry)
    fields = {k: v for k, v in msgspec.structs.asdict(asked).items() if v is not None}
    del fields["ids"], fields["arguments"]

    def act(found: list[Job]) -> changes.Refusals:
        # An admin who could add arguments could run anything as the job's user.
        if asked.arguments and (others := [job for job in found if not call.may_read(job)]):
            raise Forbidden(f"only {others[0].user} may add arguments to job {others[0].id}.", "Ask them.")
        return changes.retry(call.rig, found, fields, asked.arguments, call.admin)

    return await _change(call, asked, act, True)


async def withdraw(call: Call) -> object:
    job_ids = call.rig.store.submitted(call.caller.uid, (await call.body(_Withdrawal)).token)
    changes.cancel(call.rig, list(map(call.rig.jobs.get, job_ids)))
    return {"simulated": call.rig.simulated, "jobs": [call.view(call.rig.jobs.get(each)) for each in job_ids]}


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
    folder = call.rig.jobs.folder(job, attempt)
    reader = LogReader(folder, name, asked.offset)
    if asked.tail_bytes is not None:
        reader.skip_to_tail(asked.tail_bytes)
    kind = "application/x-ndjson" if asked.frames else "application/octet-stream"
    response = web.StreamResponse(headers={"Content-Type": kind})
    await response.prepare(call.http)
    if not asked.attached:
        await _send_log(call, asked, attempt, reader, response, lambda: None)
        return response
    if transport := call.http.transport:
        # Only what the kernel has taken counts as read, since the daemon's own buffer ends with the daemon.
        transport.set_write_buffer_limits(high=0)
    try:
        await _send_log(
            call, asked, attempt, reader, response, lambda: folder.note_reader(reader.offset, STUCK_READER_S)
        )
    finally:
        if not call.rig.jobs.stopping:  # The next daemon finds the reader where it was.
            folder.note_reader(reader.offset, READER_RETURNS_WITHIN_S)
    return response


async def _send_log(
    call: Call,
    asked: _Log,
    attempt: int,
    reader: LogReader,
    response: web.StreamResponse,
    note_progress: Callable[[], None],
) -> None:
    job, drawn = call.job, b""
    while True:
        over = job.ended or job.state == "held" or job.attempt > attempt
        await call.http.writer.drain()
        note_progress()
        lines, open_line = reader.read()
        last = not lines and (over or not asked.follow)
        if last and job.unlogged_bytes and job.attempt == attempt and not asked.follow:
            notice = f"[rigd: {text.size(job.unlogged_bytes)} of this job's output could not be written]\n"
            lines, open_line = (open_line and open_line + b"\n") + notice.encode(), b""
        if not asked.frames:
            await response.write(lines + open_line if last else lines)
        elif lines or last or (open_line and open_line != drawn):
            await response.write(_frame(reader, lines, open_line, last))
            drawn = open_line
        if last:
            return
        if lines:
            await asyncio.sleep(0)  # a fast reader of a long log must not starve the loop
        else:
            job = await call.rig.jobs.wait(job.id, "ended", FOLLOW_POLL_S)


def _frame(reader: LogReader, lines: bytes, open_line: bytes, last: bool) -> bytes:
    whole_characters = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode(open_line, last)
    frame = {
        "offset": reader.offset,
        "skipped_bytes": reader.skipped_bytes,
        "lines": lines.decode(errors="backslashreplace"),
        "open_line": whole_characters,
        "last": last,
    }
    return msgspec.json.encode(frame) + b"\n"
