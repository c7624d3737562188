"""Finds the processes that a test has started and left running."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rigd.base import prctl, procfs
from support import forked

PATIENCE_S = 20  # A process that has been told to end gets this long, on a machine that may be busy.


def _running() -> set[tuple[int, int]]:
    return {
        (each.pid, each.start_ticks)
        for each in procfs.descendants(os.getpid())
        if each.pid not in forked.server_pids
    }


@contextmanager
def forbidden(patience_s: float = PATIENCE_S) -> Iterator[None]:
    """Kills the processes that begin in this block and outlast it, and then fails with their commands."""
    prctl.adopt_orphans()  # Even a process that detaches itself then stays a descendant.
    before = _running()
    yield
    deadline = time.monotonic() + patience_s
    while (left := _running() - before) and time.monotonic() < deadline:
        time.sleep(0.05)
    commands = [" ".join(procfs.command(pid))[:200] for pid, _ in sorted(left)]
    for pid, _ in left:
        procfs.send_signals(pid, signal.SIGKILL)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    assert not commands, f"These processes were left running: {commands}"
