"""The process tree from /proc, for the code that has to do without psutil."""

import os
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent_pid: int
    start_ticks: int  # tells a process from a later one with the same pid


def read(pid: int) -> Process | None:
    """None once the process has exited, even if nobody has reaped it yet."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            # The name in brackets may itself hold spaces and brackets.
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    # A main thread that ended ahead of the others also reads as a zombie.
    if not fields or (fields[0] == b"Z" and int(fields[17]) <= 1):
        return None
    return Process(pid, int(fields[1]), int(fields[19]))


def descendants(pid: int) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (process := read(int(name))):
            children.setdefault(process.parent_pid, []).append(process)
    found = children.pop(pid, [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found
