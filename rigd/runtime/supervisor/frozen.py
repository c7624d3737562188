"""Has a rank whose heartbeat has stopped write its stack. unedited/observe/heartbeat.py is the other half."""

import os
from collections.abc import Container
from contextlib import suppress

from rigd.base import procfs
from rigd.runtime import jobfiles

LOOK_EVERY_S = 1
SILENT_S = 4.5  # more than two beats


class FrozenRanks:
    def __init__(self) -> None:
        self._due_at = 0.0
        self._beats: dict[
            str, tuple[int, float]
        ] = {}  # each file's latest beat, and when that was first seen

    def look(self, now: float, own_pids: Container[int]) -> None:
        if now < self._due_at:
            return
        self._due_at = now + LOOK_EVERY_S
        with suppress(OSError):
            for name in filter(jobfiles.is_heartbeat, os.listdir()):
                beat = os.stat(name).st_mtime_ns
                if name not in self._beats or self._beats[name][0] != beat:
                    self._beats[name] = beat, now
                elif now - self._beats[name][1] >= SILENT_S:
                    self._beats[name] = beat, now
                    _ask_for_stack(name, own_pids)


def _ask_for_stack(name: str, own_pids: Container[int]) -> None:
    with open(name, "rb") as file:
        content = file.read(32).strip()
    if not content.isdigit():  # The rank has ended, or has written its stack already.
        return
    thread = int(content)
    status = procfs.contents(thread, "status")
    # In a container the id is that of another namespace. A thread that waits for the disk is not frozen.
    pid = status.partition(b"\nTgid:")[2].split()[:1]
    is_waiting = bool(pid) and int(pid[0]) in own_pids and b"\nState:\tS" in status
    if is_waiting and procfs.has_signal(thread, "SigCgt", jobfiles.STACK_SIGNAL):
        procfs.send_signals(thread, jobfiles.STACK_SIGNAL)  # Linux prefers the thread whose id it is given.
