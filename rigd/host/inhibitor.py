"""Keeps the machine from suspending. A desktop does so whatever the load, and CUDA may not survive it."""

import logging
import math
import subprocess
import time
from collections.abc import Sequence

log = logging.getLogger("rigd")

# The lock lasts as long as `cat`, which ends with the daemon's end of its pipe.
COMMAND = ("systemd-inhibit", "--what=sleep", "--mode=block", "--who=rigd", "--why=Jobs are running", "cat")
RETRY_AFTER_S = 60


class SleepInhibitor:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._holder: subprocess.Popen[bytes] | None = None
        self._failed_at = -math.inf

    def hold(self, is_needed: bool) -> None:
        """Call it in each pass."""
        if holder := self._holder:
            assert holder.stdin
            if (has_failed := holder.poll() is not None) or not is_needed:
                self._holder = None
                holder.stdin.close()
                holder.kill()
                holder.wait()
            if has_failed:
                self._note_failure(f"it exited with code {holder.returncode}")
        elif is_needed and self._command and time.monotonic() - self._failed_at >= RETRY_AFTER_S:
            try:
                self._holder = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            except OSError as error:
                self._note_failure(error.strerror or "")

    def _note_failure(self, why: str) -> None:
        if self._failed_at == -math.inf:
            log.warning("%s failed (%s), so the machine may suspend while jobs run", self._command[0], why)
        self._failed_at = time.monotonic()
