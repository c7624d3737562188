"""What each kind of job cannot be combined with, and how a service starts again."""

from msgspec.structs import replace

from rigd.errors import BadInput
from rigd.model.jobs import Job, Order, Request
from rigd.policy.jobs import records

ATTEMPTS_KEPT = 10
LONGEST_PAUSE_S = 300
REPORTED_RESTARTS = 3
STEADY_AFTER_S = 600  # A service that has run for so long starts again after the shortest pause.


def check(request: Request) -> None:
    if request.preemptible and request.kind != "service":
        raise BadInput("--preemptible is for a service.", "Add --service, or leave it out.")
    if request.on_stall == "fail" and not request.observe:
        raise BadInput("--on-stall fail needs to see the script's steps.", "Leave out --no-observe.")
    given: dict[str, object] = {
        "--retries": request.retries,
        "`power tune`": request.tune,
        "--on-stall fail": request.on_stall == "fail",
    }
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


def check_without_cards(request: Request) -> None:
    given = {
        "--share": request.share_bytes,
        "--min-vram": request.min_vram_bytes,
        "--power": request.power,
        "--clock": request.clock_mhz,
        "--hosts": request.hosts,
        "--preemptible": request.preemptible,
        "--accum": request.accumulate,
        "{accum}": request.fills_accum,
        "`power tune`": request.tune,
    }
    if clash := next((option for option, value in given.items() if value), None):
        raise BadInput(f"{clash} needs a card, and the job has --gpus none.", "Leave one of the two out.")


def restarted(ended: Job, order: Order, was_cut_short: bool) -> tuple[Job, Order]:
    """Returns a service's record and order for its next attempt.

    It has passed --after and the schedule once, and does not wait for them again.
    """
    want = replace(order.want, earlier_gpus=ended.gpus)
    if want.takes_free:
        want = replace(want, count=len(ended.gpus), takes_free=False)
    order = replace(
        order,
        request=replace(order.request, after=(), now=True),
        want=want,
        was_cut_short=was_cut_short,
        is_crash_reported=is_new_crash(ended, order) or _continues_reported_series(ended, order),
    )
    job = records.again(ended, order, 0)
    restarts = 0 if ended.stepping_aside_for else _restarts_after(ended)
    return replace(job, earlier=job.earlier[-ATTEMPTS_KEPT:], restarts=restarts), order


def is_new_crash(ended: Job, order: Order) -> bool:
    """Returns True once in a series of short runs: at its first failure, or else when it has grown long."""
    if ended.stepping_aside_for or _continues_reported_series(ended, order):
        return False
    return ended.state == "failed" or _restarts_after(ended) >= REPORTED_RESTARTS


def _continues_reported_series(ended: Job, order: Order) -> bool:
    return order.is_crash_reported and not _was_steady(ended)


def _was_steady(ended: Job) -> bool:
    return (ended.run_s or 0) >= STEADY_AFTER_S


def _restarts_after(ended: Job) -> int:
    return 1 if _was_steady(ended) else ended.restarts + 1


def pause_s(job: Job) -> float:
    return min(LONGEST_PAUSE_S, 1 << min(job.restarts - 1, 16)) if job.restarts else 0


def returns_after_outage(job: Job, order: Order) -> bool:
    """Returns False once the machine has gone down twice in a row under it, the second time soon."""
    is_suspect = order.was_cut_short and not _was_steady(job)
    return job.kind == "service" and not (job.cancelling or is_suspect)
