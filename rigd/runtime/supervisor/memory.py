"""How much host memory a job holds, and whether the kernel has killed it for that."""

import os
from collections.abc import Container
from contextlib import suppress

from rigd.base import procfs
from rigd.runtime.jobfiles import Shortage

CGROUPS = "/sys/fs/cgroup"
OOM_RECENT_S = 90


def _total(path: str, *keys: bytes) -> int:
    with suppress(OSError), open(path, "rb") as file:
        return sum(int(line.split()[1]) for line in file if line.startswith(keys))
    return 0


def exceeds(limit_bytes: int, spared: Container[int | None]) -> bool:
    """Returns True if the job's processes use more than the limit.

    Files that are only mapped do not count, and pages that loader workers share count once.
    """
    pids = [process.pid for process in procfs.descendants(os.getpid()) if process.pid not in spared]
    # The exact figure walks every page table, so it is read only where the quick one is over.
    return all(
        1024 * sum(_total(f"/proc/{pid}/{name}", *keys) for pid in pids) > limit_bytes
        for name, keys in (
            ("status", (b"RssAnon:", b"RssShmem:")),
            ("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")),
        )
    )


class OomKills:
    """Follows the count of processes that the kernel has killed in this cgroup for lack of memory."""

    def __init__(self) -> None:
        cgroup = (b"\n" + procfs.contents(os.getpid(), "cgroup")).partition(b"\n0::")[2].partition(b"\n")[0]
        self._is_jobs_own = os.path.basename(cgroup).startswith(b"rigd-job-")
        self._path = f"{CGROUPS}{os.fsdecode(cgroup)}/memory.events"
        self._counts = self._read()
        self._latest: tuple[float, Shortage] | None = None

    def _read(self) -> tuple[int, int]:
        """`oom` counts the times that the cgroup has met its own limit."""
        return _total(self._path, b"oom_kill "), _total(self._path, b"oom ")

    def update(self, now: float) -> None:
        before, self._counts = self._counts, self._read()
        if self._counts[0] > before[0]:
            self._latest = now, "limit" if self._counts[1] else "host"

    def recent(self, now: float, was_killed: bool) -> Shortage | None:
        """In a cgroup that others share, the victim may be theirs, unless the job has died of SIGKILL too."""
        self.update(now)
        is_recent = self._latest and now - self._latest[0] < OOM_RECENT_S
        return self._latest[1] if self._latest and is_recent and (self._is_jobs_own or was_killed) else None
