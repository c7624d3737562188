"""One rank's process, and which of several that have failed is to blame."""

import subprocess
from collections.abc import Sequence

from rigd.runtime.supervisor.output import RankOutput

VERDICT_WAIT_S = 5  # How long to wait for a rank that may have failed first and is slower to exit.
TRACEBACK_RECENT_S = 30


# It is no dataclass, since importing that module would make every job's start a quarter slower.
class RankProcess:
    def __init__(self, number: int, process: "subprocess.Popen[bytes]", output: RankOutput) -> None:
        self.number = number
        self.process = process
        self.output = output
        self.exited_at: float | None = None

    def trouble_since(self, now: float) -> float | None:
        """Returns the time of a recent traceback, or else of a failing exit."""
        printed_at = self.output.traceback_at
        if printed_at is not None and now - printed_at < TRACEBACK_RECENT_S:
            return printed_at
        return self.exited_at if self.process.returncode else None


def first_failure(ranks: Sequence[RankProcess], now: float, awaits_other_rigs: bool) -> RankProcess | None:
    """Returns the rank that failed first, or None while a running rank may turn out to be the cause."""

    def blame(rank: RankProcess) -> tuple[bool, float]:
        return rank.output.lost_peer(), rank.trouble_since(now) or now

    failed = [rank for rank in ranks if rank.process.returncode]
    first = min(failed, key=blame)
    suspects = any(blame(rank) < blame(first) for rank in ranks if rank.exited_at is None)
    suspects |= awaits_other_rigs and first.output.lost_peer()
    waited_s = now - min(rank.exited_at or now for rank in failed)
    return None if suspects and waited_s < VERDICT_WAIT_S else first
