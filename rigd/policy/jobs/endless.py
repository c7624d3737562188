"""Running jobs that will not end by themselves, so that nobody should stand in line behind them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rigd.model.jobs import Job, Kind, Want


@dataclass(frozen=True)
class Endless:
    kind: Kind  # A batch job is only taken to have no end.
    preemptible: bool = False
    is_stopping: bool = False
    share_bytes: int | None = None


def among(running: Sequence[Job], backfill_s: float) -> dict[int, Endless]:
    return {
        job.id: Endless(
            job.kind, job.preemptible, bool(job.cancelling or job.stepping_aside_for), job.share_bytes
        )
        for job in running
        if not job.time_limit_s
        and (job.preemptible or not job.cancelling)
        and (job.kind != "batch" or _seems_endless(job, backfill_s))
    }


def _seems_endless(job: Job, backfill_s: float) -> bool:
    trains = job.measured or (job.observed and job.observed.steps) or job.tuning
    return bool(job.idle_s or (backfill_s and (job.run_s or 0) >= backfill_s and not trains))


def staying_for(job_id: int, endless: Mapping[int, Endless]) -> tuple[int, ...]:
    """Returns those that this job cannot count on to end.

    It does count on a later batch job, or a stream of long ones could keep it waiting for ever.
    """
    return tuple(
        other
        for other, each in endless.items()
        if not each.preemptible and (each.kind != "batch" or other < job_id)
    )


def way_out(want: Want, blocking: Mapping[int, Endless]) -> str:
    """Names the jobs that are in the way, and says what the user can do."""
    kinds = {"service": "a service", "shell": "a shell", "batch": "which has no end in sight"}
    names = " and ".join(f"job {job_id}, {kinds[each.kind]}," for job_id, each in sorted(blocking.items()))
    other_cards = "other cards" if want.uuids else "--gpus free"
    cancel = f"rigctl cancel {','.join(map(str, sorted(blocking)))}"
    return f"behind {names} while later jobs go ahead; `{cancel}`, or run it with {other_cards}"
