"""From what a job's supervisor left behind to how the job ended."""

import re
from dataclasses import dataclass, replace

from rigd.base import text
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN, EXIT_TIMED_OUT
from rigd.model.jobs import Job, JobState, Order
from rigd.model.tuning import Tuning
from rigd.policy.power.tune.picks import FEWEST_CAPS
from rigd.runtime.jobfiles import Outcome, Stop

_STOPS: dict[Stop, JobState] = {"cancelled": "cancelled", "timed_out": "timed_out", "interrupted": "held"}
OUT_OF_CARD_MEMORY = re.compile("OutOfMemoryError|out of memory|ALLOC_FAILED")


@dataclass(frozen=True)
class Ending:
    state: JobState
    exit_code: int
    reason: str | None
    at_unix_s: float | None = None
    error: str | None = None


def overruled(end: Ending, refusal: str | None, never_updated: str | None) -> Ending | None:
    """Returns how a job has failed by its ranks' own word, whatever its command's exit code was."""
    if refusal and end.state in ("failed", "succeeded"):
        return Ending("failed", EXIT_NOT_RUN, f"stopped: {refusal[:1000]}", end.at_unix_s)
    if never_updated and end.state == "succeeded":
        return Ending("failed", EXIT_NOT_RUN, never_updated[:1000], end.at_unix_s)
    return None


def ran_out_while_keeping(job: Job, error: str | None) -> bool:
    return bool(job.plan.kept_bytes and OUT_OF_CARD_MEMORY.search(error or ""))


def with_kept_blocks(end: Ending, job: Job) -> Ending:
    if not ran_out_while_keeping(job, end.error):
        return end
    kept = f"while --fast kept {text.size(job.plan.kept_bytes)} of the model gathered"
    return replace(end, reason=f"{end.reason}, {kept} (a retry keeps none, as does --keep-gathered 0)")


def misstarted(outcome: Outcome | None, order: Order) -> Ending | None:
    """Returns the failure of a job that its ranks halted before it could train. A retry would not help."""
    if outcome is None:
        return None
    if outcome.get("halt") == "own_ranks":
        why = "it starts ranks of its own, and rigd had started it once for each card"
        step = f"Run it {'on one machine, ' if order.spans_machines else ''}with --launcher none"
    elif (
        outcome.get("halt") == "measured" and not order.request.measure
    ):  # An earlier release started this job.
        why, step = "it has only been measured, and has not trained", "Run it again"
    else:
        return None
    return Ending("failed", EXIT_NOT_RUN, f"stopped: {why}. {step}.", outcome["ended_unix_s"])


def unanswered(was_cancelled: bool, has_timed_out: bool) -> Ending | None:
    """Returns the end of a job that was to stop, and whose supervisor has left no record."""
    how = "rigd had to kill it, as its supervisor did not answer"
    if was_cancelled:
        return Ending("cancelled", EXIT_CANCELLED, how)
    return (
        Ending("timed_out", EXIT_TIMED_OUT, f"it reached its --time-limit, and {how}")
        if has_timed_out
        else None
    )


def ending(
    outcome: Outcome | None, last_words: str | None, tuning: Tuning | None, fault: str | None
) -> Ending:
    if fault and not (outcome and outcome["exit_code"] == 0):
        return Ending(
            "failed", EXIT_NOT_RUN, f"stopped, since {fault}", outcome["ended_unix_s"] if outcome else None
        )
    if outcome is None:
        return Ending(
            "lost", EXIT_NOT_RUN, "its supervisor left no record", None, last_words or "it was killed"
        )
    code = outcome["exit_code"]
    state: JobState = _STOPS[outcome["stop"]] if outcome["stop"] else "failed" if code else "succeeded"
    end = Ending(state, code, outcome["reason"] or None, outcome["ended_unix_s"], outcome["error"])
    if tuning and tuning.refusal:
        return replace(end, state="failed", exit_code=EXIT_NOT_RUN, reason=tuning.refusal)
    if tuning is None or not (tuning.complete or state == "succeeded"):
        return end
    # rigd itself stops the script once the sweep is complete.
    if tuning.auto_w:
        return replace(end, state="succeeded", exit_code=0, reason=None, error=None)
    if tuning.complete:
        why = "its cards cannot be given caps that differ enough; `rigctl power` shows what holds them"
    else:
        why = (
            f"the script ended after {text.counted(len(tuning.points), 'cap')}, and it takes {FEWEST_CAPS}; "
            "let it make more steps of a torch optimizer, or give a shorter --seconds"
        )
    return replace(end, state="failed", exit_code=1, reason=f"nothing to recommend: {why}")
