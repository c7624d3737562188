"""When to check that CUDA still starts, and the finding if it does not."""

from rigd.model.health import Finding
from rigd.model.jobs import Job
from rigd.runtime.errortext import CUDA_START

CHECK = "cuda"
EARLY_S = (
    120  # A job that fails within this time, and before its first step, may have failed at CUDA's start.
)
EARLY_FAILURES = 3


class FailureStreak:
    """Programs word this failure in many ways, so a few early failures in a row count, whatever they say."""

    def __init__(self) -> None:
        self._job_ids: set[int] = set()

    def calls_for_check(self, ended: Job) -> bool:
        if not ended.gpus or ended.state not in ("failed", "succeeded"):
            return False
        if ended.state == "failed" and CUDA_START.search(f"{ended.reason} {ended.error}"):
            return True
        if ended.state == "succeeded" or ended.progress.step or (ended.run_s or 0) > EARLY_S:
            self._job_ids.clear()
            return False
        self._job_ids.add(ended.id)
        if is_streak := len(self._job_ids) >= EARLY_FAILURES:
            self._job_ids.clear()
        return is_streak


def cuda_does_not_start(error: str) -> Finding:
    return Finding(
        CHECK,
        "fail",
        (),
        f"CUDA does not start on this host, although the driver lists the cards: {error}.",
        "End the programs that use CUDA, and run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`. "
        "If that fails, reboot.",
        "Jobs that need a card stay queued, and start once CUDA works again.",
    )
