"""Improves the reason of a failed job with what its supervisor cannot know, and gives the next step."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rigd.base import text
from rigd.model.health import OomKill
from rigd.model.jobs import Job
from rigd.policy.jobs import hangs
from rigd.policy.jobs.ending import OUT_OF_CARD_MEMORY, Ending
from rigd.runtime import errortext
from rigd.runtime.jobfiles import Outcome, Shortage

UNEVEN_ADVICE = "Give every rank the same number of batches, as DistributedSampler does, or use DDP's join()."
_TIMEOUT_ADVICE = (
    "If that work is meant to take so long, do it in a job of its own (--gpus none, then --after), or pass a "
    "longer timeout= to init_process_group."
)
_NO_CULPRIT_ADVICE = (
    "Check that all ranks make the same collectives in the same order, and run `rigctl bench`."
)
_MEMORY_ADVICE: dict[Shortage, str] = {
    "host": "Use fewer DataLoader workers, load weights with mmap=True, or have jobs take turns with --mem.",
    "limit": "Give a larger --mem, or use fewer DataLoader workers.",
}
_TIMEOUT = re.compile(
    r"collective operation timeout|Timed out waiting \d+ ?ms|monitoredBarrier in \d+"
    r"|Dist(Store|Network|Backend)Error: .*([Tt]imed out|timeout)"
)
# The first pattern that the error or the reason matches gives the next step.
_NEXT_STEPS = (
    (
        r"DefaultCPUAllocator|^MemoryError|Cannot allocate memory",
        _MEMORY_ADVICE["host"],
    ),
    (
        r"[Bb]us error|SIGBUS|shared memory segment|unable to write to file </torch_",
        "/dev/shm may be full. Enlarge it, or use fewer DataLoader workers; `rigctl health` shows its size.",
    ),
    (
        OUT_OF_CARD_MEMORY.pattern,
        "Use a smaller micro-batch with more accumulation steps, or activation checkpointing.",
    ),
    (
        r"No module named",
        "Install that package for the job's Python, or name another Python with --python.",
    ),
    (
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed",
        "Free some disk space, and check the last checkpoint, which may be cut short.",
    ),
    (
        r"device-side assert",
        "A label or token id may be out of range. Run it with CUDA_LAUNCH_BLOCKING=1 to find the line.",
    ),
    (
        r"illegal memory access|illegal instruction|launch failure|misaligned address",
        "Run `rigctl health` to rule out the card, and the job with CUDA_LAUNCH_BLOCKING=1 to find the line.",
    ),
    (r"no kernel image", "This torch or extension is not built for these cards. Install a build that is."),
    (
        r"invalid device ordinal|Duplicate GPU detected",
        "Pick each rank's card by LOCAL_RANK, and start as many ranks as the job has cards ({world_size}).",
    ),
    (errortext.CUDA_START.pattern, "`rigctl health` says whether CUDA starts on this host."),
    (
        r"EADDRINUSE|[Aa]ddress already in use",
        "Leave the port to rigd, which sets a free one in MASTER_PORT.",
    ),
    (
        r"finished reduction in the prior iteration",
        "Some parameters got no gradient. Freeze them, or give DDP find_unused_parameters=True.",
    ),
    (
        r"Too many open files|received 0 items of ancdata",
        'Use fewer DataLoader workers, or torch.multiprocessing.set_sharing_strategy("file_system").',
    ),
    (
        r"GatedRepoError|gated repo",
        "Accept the model's terms, and log in with `hf auth login` or set HF_TOKEN.",
    ),
    (
        r"^FileNotFoundError",
        "Check the path. A relative one starts from the folder in which you typed `rigctl run`.",
    ),
    (r": error: (unrecognized|the following|argument)", "Check the script's arguments, which go after --."),
    (
        r"NCCL error|ncclSystemError|ncclInternalError",
        "Run `rigctl bench`, which finds the settings that NCCL needs here.",
    ),
    (r"SIGSEGV", "Native code has crashed. Run it with PYTHONFAULTHANDLER=1 to see where."),
)


@dataclass(frozen=True)
class Evidence:
    outcome: Outcome | None
    ranks: hangs.Ranks
    processes: Mapping[int, int | None]  # the job's recent pids, each with its rank
    oom_kills: Sequence[OomKill]  # from the kernel log


def explain(end: Ending, job: Job, evidence: Evidence) -> tuple[Ending, Job]:
    """Returns the ending with its cause, and the job with the next step as its advice."""
    if end.state != "failed" or job.kind == "shell":
        return end, job
    if job.fault:
        stall = job.stall if job.stopped_for_stall else None
        return (dataclasses.replace(end, error=stall.summary), job) if stall else (end, job)
    if found := _out_of_host_memory(job, evidence):
        reason, step = found
        return dataclasses.replace(end, reason=reason, error=None), _advised(job, step)
    if _TIMEOUT.search(end.error or ""):
        return _timed_out(end, job, evidence)
    has_lost_peer = "had ended early" in (end.reason or "") or errortext.LOST_PEER.search(end.error or "")
    if has_lost_peer and (early := hangs.find_finished_early(evidence.ranks.observed)):
        reason = f"{hangs.name_ranks(early)} had ended early; {hangs.describe_steps(evidence.ranks.observed)}"
        return dataclasses.replace(end, reason=reason, error=None), _advised(job, UNEVEN_ADVICE)
    said = end.error or end.reason or ""
    return end, _advised(job, next((step for pattern, step in _NEXT_STEPS if re.search(pattern, said)), None))


def _advised(job: Job, step: str | None) -> Job:
    """The next step takes the place of the advice on speed, which a failed job's user does not need yet."""
    return replace(job, advice=(step,)) if step else job


def _out_of_host_memory(job: Job, evidence: Evidence) -> tuple[str, str] | None:
    kill = next((each for each in evidence.oom_kills if each.pid in evidence.processes), None)
    if not (
        shortage := kill.shortage if kill else evidence.outcome and evidence.outcome.get("out_of_memory")
    ):
        return None
    victim = "one of its processes"
    if kill:
        rank = evidence.processes[kill.pid]
        who = "its process" if rank is None else f"rank {rank}"
        victim = f"{who} (pid {kill.pid}), which held {text.gib(kill.used_bytes)}"
    if shortage == "limit" and job.memory_bytes:
        what = f"it ran out of memory at its --mem of {text.gib(job.memory_bytes)}"
        return f"{what}, and the kernel killed {victim}", _MEMORY_ADVICE["limit"]
    what = "the host" if shortage == "host" else "the container or cgroup that it ran in"
    return f"{what} ran out of memory, and the kernel killed {victim}", _MEMORY_ADVICE["host"]


def _timed_out(end: Ending, job: Job, evidence: Evidence) -> tuple[Ending, Job]:
    """The rank that reports a timeout is one of those that have waited."""
    if not evidence.ranks.observed:
        return dataclasses.replace(end, reason="a collective timed out"), _advised(job, _TIMEOUT_ADVICE)
    hang = hangs.explain_timeout(
        evidence.ranks, evidence.outcome.get("failed_rank") if evidence.outcome else None
    )
    reason = "a collective timed out" + (
        f" waiting for {hangs.name_ranks(hang.culprits)}" if hang.culprits else ""
    )
    step = UNEVEN_ADVICE if hang.is_uneven else _TIMEOUT_ADVICE if hang.culprits else _NO_CULPRIT_ADVICE
    return dataclasses.replace(end, reason=reason, error=hang.summary), _advised(job, step)
