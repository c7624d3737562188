"""How much host memory a job holds."""

import os
from collections.abc import Container
from contextlib import suppress

from rigd.base import procfs


def _kib(path: str, *keys: bytes) -> int:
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
        1024 * sum(_kib(f"/proc/{pid}/{name}", *keys) for pid in pids) > limit_bytes
        for name, keys in (
            ("status", (b"RssAnon:", b"RssShmem:")),
            ("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")),
        )
    )
