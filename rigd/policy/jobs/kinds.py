"""What services and interactive jobs cannot be combined with, and how a service starts again."""

from msgspec.structs import replace

from rigd.errors import BadInput
from rigd.model.jobs import Job, Order, Request
from rigd.policy.jobs import records

ATTEMPTS_KEPT = 10
LONGEST_PAUSE_S = 300
STEADY_AFTER_S = 600  # A service that has run for so long starts again after the shortest pause.


def check(request: Request) -> None:
    if request.preemptible and request.kind != "service":
        raise BadInput("--preemptible is for a service.", "Add --service, or leave it out.")
    given: dict[str, object] = {"--retries": request.retries, "`power tune`": request.tune}
    if request.kind == "service":
        what = "a service, which runs until it is cancelled"
        given |= {"--time-limit": request.time_limit_s, "-i": request.interactive}
    elif request.interactive:
        what = "a job that has your terminal"
        given |= {"--sweep": request.sweep}
    else:
        return
    if clash := next((option for option, value in given.items() if value), None):
        raise BadInput(f"{clash} is not for {what}.", "Leave it out.")


def restarted(ended: Job, order: Order, was_cut_short: bool) -> tuple[Job, Order]:
    """Returns a service's record and order for its next attempt."""
    if order.want.takes_free:
        order = replace(order, want=replace(order.want, count=len(ended.gpus), takes_free=False))
    restarts = 1 if (ended.run_s or 0) >= STEADY_AFTER_S else ended.restarts + 1
    job = records.again(ended, order, 0)
    job = replace(
        job, earlier=job.earlier[-ATTEMPTS_KEPT:], restarts=0 if ended.stepping_aside_for else restarts
    )
    return job, replace(order, was_cut_short=was_cut_short)


def pause_s(job: Job) -> float:
    return min(LONGEST_PAUSE_S, 1 << min(job.restarts - 1, 16)) if job.restarts else 0


def returns_after_outage(job: Job, order: Order) -> bool:
    """Returns False once the machine has gone down twice in a row under it, the second time soon."""
    is_suspect = order.was_cut_short and (job.run_s or 0) < STEADY_AFTER_S
    return job.kind == "service" and not (job.cancelling or is_suspect)
