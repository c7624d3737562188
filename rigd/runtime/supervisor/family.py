"""Remembers a job's processes, so that a pid in the kernel log can be traced to it after they have ended."""

import os

from rigd.base import procfs

REMEMBERED_S = 90
SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 2


class Family:
    def __init__(self, now: float) -> None:
        self._started_at = self._due_at = now
        self._known: set[int] = set()  # every pid on the host at the last look
        self._ranks: dict[int, int | None] = {}  # each living process, with its rank if it is one
        self._ended: dict[int, tuple[int | None, float]] = {}

    def __contains__(self, pid: object) -> bool:
        return pid in self._ranks

    def add(self, pid: int, rank: int | None) -> None:
        self._ranks[pid] = rank

    def update(self, now: float) -> None:
        """Reads only the processes that are new, and looks less often as the job gets older."""
        if now < self._due_at:
            return
        self._due_at = now + min(max(SHORTEST_PAUSE_S, (now - self._started_at) / 20), LONGEST_PAUSE_S)
        living = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        new = filter(None, map(procfs.read, living - self._known))
        for process in sorted(new, key=lambda each: (each.start_ticks, each.pid)):
            if process.pid not in self and (process.parent_pid == os.getpid() or process.parent_pid in self):
                self.add(process.pid, self._rank_of(process))
        self._known = living
        self._ended = {pid: each for pid, each in self._ended.items() if now - each[1] < REMEMBERED_S}
        self._ended |= {pid: (self._ranks.pop(pid), now) for pid in self._ranks.keys() - living}

    def recent(self) -> dict[int, int | None]:
        return {pid: rank for pid, (rank, _) in self._ended.items()} | self._ranks

    def _rank_of(self, process: procfs.Process) -> int | None:
        """A rank's loader workers inherit its variables, and do not count as ranks."""
        number = _rank_variable(process.pid)
        return int(number) if number.isdigit() and number != _rank_variable(process.parent_pid) else None


def _rank_variable(pid: int) -> bytes:
    return (b"\0" + procfs.contents(pid, "environ")).partition(b"\0RANK=")[2].partition(b"\0")[0][:9]
