"""The process tree from /proc, for the code that has to do without psutil."""

import os
from contextlib import suppress
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent_pid: int
    start_ticks: int  # It tells a process from a later one with the same pid.
    group: int


def read(pid: int) -> Process | None:
    """Returns the process, or None once it has exited, even if nobody has reaped it yet."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            # The name in brackets may itself hold spaces and brackets.
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    # A main thread that ended ahead of the others also reads as a zombie.
    if not fields or (fields[0] == b"Z" and int(fields[17]) <= 1):
        return None
    return Process(pid, int(fields[1]), int(fields[19]), int(fields[2]))


def descendants(pid: int) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (process := read(int(name))):
            children.setdefault(process.parent_pid, []).append(process)
    found = children.pop(pid, [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def contents(pid: int, name: str) -> bytes:
    """Returns one of the process's files, which is empty once it has gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def command(pid: int) -> list[str]:
    return [os.fsdecode(word) for word in contents(pid, "cmdline").split(b"\0")[:-1]]


def executable(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
    except OSError:
        return ""


def has_signal(pid: int, mask: str, number: int) -> bool:
    """Looks in SigCgt for a signal that the process catches, or in SigIgn for one that it ignores."""
    digits = contents(pid, "status").partition(f"\n{mask}:".encode())[2].split()[:1]
    return bool(digits and int(digits[0], 16) >> (number - 1) & 1)


def send_signals(pid: int, *numbers: int) -> None:
    """Ignores a process that has ended, or that belongs to another user."""
    with suppress(ProcessLookupError, PermissionError):
        for number in numbers:
            os.kill(pid, number)
