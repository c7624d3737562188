"""A job's record as it enters the queue, ends, and enters it again."""

from msgspec.structs import replace

from rigd.base import text
from rigd.model.jobs import Attempt, Caller, Job, Order
from rigd.model.tuning import Tuning
from rigd.policy.jobs.ending import Ending
from rigd.policy.jobs.sweep import name_of


def new(job_id: int, order: Order, now_unix_s: float) -> Job:
    """Returns a new job's record, which is for people and for JSON. The order keeps the exact bytes."""
    request = order.request
    return Job(
        id=job_id,
        kind=request.kind,
        preemptible=request.preemptible,
        interactive=request.interactive,
        measuring=request.measure,
        notes=order.notes,
        source_submitted=request.source,
        name=text.printable(name_of(request)),
        full_name=request.full_name and text.printable(request.full_name),
        user=text.printable(order.caller.name),
        uid=order.caller.uid,
        command=tuple(map(text.unicode, request.command)),
        cwd=text.unicode(request.cwd),
        submitted_unix_s=now_unix_s,
        retries_left=request.retries,
        priority=request.priority,
        after=request.after,
        start_at_unix_s=request.start_at_unix_s,
        on_stall=request.on_stall,
        hosts=tuple(map(text.printable, request.hosts)),
        time_limit_s=request.time_limit_s,
        share_bytes=request.share_bytes,
        memory_bytes=request.memory_bytes,
        power=None if request.power is None else str(request.power),
        clock_mhz=request.clock_mhz,
        tuning=Tuning(request.tune) if request.tune else None,
    )


def held(job: Job, why: str) -> Job:
    reason = f"{why}; `rigctl release {job.id}` queues it"
    return replace(job, state="held", reason=reason, expected_start_unix_s=None)


def held_by(job: Job, caller: Caller) -> Job:
    return held(job, f"held by {text.printable(caller.name)}")


def ended(job: Job, end: Ending, now_unix_s: float) -> Job:
    return replace(
        job,
        state=end.state,
        exit_code=end.exit_code,
        reason=end.reason and text.printable(end.reason),
        error=end.error and text.printable(end.error),
        ended_unix_s=end.at_unix_s or job.ended_unix_s or now_unix_s,
        cancelling=False,
        progress=replace(job.progress, eta_s=None),
        expected_start_unix_s=None,
    )


def again(job: Job, order: Order, retries_left: int) -> Job:
    """Returns the record for the next attempt. A job that had not started stays on the same one."""
    ran = job.started_unix_s is not None
    last = Attempt(
        job.attempt, job.exit_code, job.reason, job.gpus, job.started_unix_s, job.ended_unix_s, job.error
    )
    return replace(
        new(job.id, order, job.submitted_unix_s),
        attempt=job.attempt + ran,
        earlier=(*job.earlier, last) if ran else job.earlier,
        retries_left=retries_left,
        priority=job.priority,
        energy_j=job.energy_j,
        energy_complete=job.energy_complete,
        cost=job.cost,
        currency=job.currency,
    )
