"""What /proc says of a process on a card."""

import asyncio
import os
import re
import shlex
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from rigd.base import procfs, text

COMMANDS_DEADLINE_S = 1
MOST_CHARACTERS = 4096
_CONTAINER_GROUPS = (
    ("docker", r"/(?:docker[-/]|moby/)([0-9a-f]{12})[0-9a-f]{52}"),
    ("podman", r"/libpod-(?:payload-)?([0-9a-f]{12})[0-9a-f]{52}"),
    ("container", r"/(?:cri-containerd-|crio-|nerdctl-|kubepods.*/)([0-9a-f]{12})[0-9a-f]{52}"),
    ("lxc", r"/lxc(?:\.payload\.|/)([^/\n]{1,64})"),
)


class Details(NamedTuple):
    uid: int
    age_s: float
    start_ticks: int
    container: str | None


def read_details(pid: int) -> Details | None:
    process, uid = procfs.read(pid), re.search(rb"\nUid:\s*(\d+)", procfs.contents(pid, "status"))
    if not (process and uid):
        return None
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - process.start_ticks / os.sysconf("SC_CLK_TCK")
    container = container_in(procfs.contents(pid, "cgroup").decode(errors="replace"))
    return Details(int(uid[1]), round(max(0, age_s), 1), process.start_ticks, container)


def container_in(control_groups: str) -> str | None:
    found = ((engine, re.search(pattern, control_groups)) for engine, pattern in _CONTAINER_GROUPS)
    return next((f"{engine} {match[1]}" for engine, match in found if match), None)


class CommandReader:
    """Reads command lines in a thread, since that blocks for as long as a process is stuck in the driver."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)

    async def read(self, pids: Collection[int]) -> dict[int, str]:
        """Returns the command lines that could be read in time."""
        found: dict[int, str] = {}

        def read_all() -> None:
            for pid in pids:
                if words := procfs.command(pid):
                    found[pid] = text.unicode(shlex.join(words))[:MOST_CHARACTERS]

        if pids:
            reading: Future[None] = self._thread.submit(read_all)
            await asyncio.wait([asyncio.wrap_future(reading)], timeout=COMMANDS_DEADLINE_S)
            reading.cancel()
        return dict(found)
