"""The next step for a job whose end suggests that it was started in the wrong way."""

from msgspec.structs import replace

from rigd.base import commandline
from rigd.model.jobs import Job, Order
from rigd.runtime.jobfiles import Outcome

_ONE_FOR_EACH = "add --launcher ddp, which starts it once for each card as torchrun does"


def with_hints(job: Job, order: Order, outcome: Outcome | None, cards: int, cards_seen_in_use: int) -> Job:
    """Adds advice to a job whose attempt has ended. `cards` counts its cards on all machines."""
    if outcome is None or job.kind == "shell":
        return job
    if outcome.get("halt") == "own_ranks":
        return job if order.spans_machines else replace(job, suggested_launcher="none")
    starts_once, program = order.request.launcher == "none", commandline.program(order.request.command)
    is_launcher = bool(program and program.launcher)
    has_failed = bool(outcome["exit_code"] and not (outcome["stop"] or outcome.get("halt")))
    if starts_once and not is_launcher and outcome.get("lacked_rank"):
        job = replace(job, suggested_launcher="ddp")
        hint = f"The command was started once, without RANK and WORLD_SIZE. To set them, {_ONE_FOR_EACH}."
    elif starts_once and not has_failed and cards > 1 and _used_one_card(job, cards_seen_in_use):
        hint = f"The command was started once, and used only one of its {cards} cards. " + (
            "Give the launcher {world_size} as its number of ranks, or ask for --gpus 1."
            if is_launcher
            else f"If it is written as one rank of several, {_ONE_FOR_EACH}. Otherwise ask for --gpus 1."
        )
    elif "invalid literal for int() with base 10: 'GPU-" in (outcome["error"] or ""):
        hint = "The command reads CUDA_VISIBLE_DEVICES as numbers. Add --card-ids index."
    elif has_failed and cards > 1 and not job.observed and _was_given_one(job, order):
        hint = (
            f"{{accum}} was 1. If the script divides it among its {cards} ranks, as nanoGPT does, add "
            f"--accum {cards}. The daemon learns from one such run, or from `rigctl plan --measure` with "
            "that option, and sizes later runs to match."
        )
    else:
        return job
    return replace(job, advice=tuple(dict.fromkeys((*job.advice, hint))))


def _used_one_card(job: Job, cards_seen_in_use: int) -> bool:
    if job.observed and job.observed.ranks > 1:
        return False
    if cards_seen_in_use:
        return cards_seen_in_use == 1
    return bool(job.observed and job.observed.layout in ("single", "ddp", "helper"))


def _was_given_one(job: Job, order: Order) -> bool:
    request = order.request
    return (
        request.fills_accum and not request.sizing.fixed and (job.plan.accum_argument or job.plan.accum) == 1
    )
