"""Passes a Ctrl-C on to a job, so that each of its scripts gets it once and has the time to save.

A script is the topmost Python below a rank. As under torchrun, it gets SIGINT with its process group.
What stands above it gets none: uv would pass it on a second time, and conda would close the script's output.
"""

import os
import signal
from collections.abc import Iterable

from rigd.base import commandline, procfs
from rigd.runtime import jobfiles

_LOADER_WORKER = "pt_data_worker"  # Its rank may need batches until it has saved, and ends it afterwards.


class CtrlC:
    def __init__(self, rank_pids: Iterable[int]) -> None:
        self._winding_down: list[procfs.Process] = []
        self._paused: list[procfs.Process] = []
        for rank in filter(None, map(procfs.read, rank_pids)):
            family = [rank, *procfs.descendants(rank.pid)]
            if not self._find_scripts(rank, family, []) and not any(map(_catches_sigterm, family)):
                self._interrupt(rank, family)

    def is_over(self) -> bool:
        """Returns True once the scripts have ended, and then ends the shells that waited for them."""
        if any(
            (now := procfs.read(each.pid)) and now.start_ticks == each.start_ticks
            for each in self._winding_down
        ):
            return False
        while self._paused:
            procfs.send_signals(self._paused.pop().pid, signal.SIGTERM, signal.SIGCONT)
        return True

    def _find_scripts(
        self, process: procfs.Process, family: list[procfs.Process], shells: list[procfs.Process]
    ) -> bool:
        if not _is_script(process):
            above = [*shells, process] if commandline.is_shell(procfs.executable(process.pid)) else shells
            found = [
                self._find_scripts(each, family, above) for each in family if each.parent_pid == process.pid
            ]
            return any(found)
        # A shell would go on to its next command, or clean up under a script that is saving.
        for shell in set(shells).difference(self._paused):
            self._paused.append(shell)
            procfs.send_signals(shell.pid, signal.SIGSTOP)
        # Without the patches, nothing inside can turn the SIGINT into the SIGTERM that the script may want.
        wants_sigterm = _catches_sigterm(process) and not procfs.has_signal(
            process.pid, "SigCgt", jobfiles.PATCHED_SIGNAL
        )
        if wants_sigterm or procfs.has_signal(process.pid, "SigIgn", signal.SIGINT):
            self._winding_down.append(process)
            procfs.send_signals(process.pid, signal.SIGTERM)
        else:
            self._interrupt(process, [process, *procfs.descendants(process.pid)])
        return True

    def _interrupt(self, leader: procfs.Process, family: list[procfs.Process]) -> None:
        for process in family:
            is_worker = (
                procfs.contents(process.pid, "comm").decode(errors="replace").strip() == _LOADER_WORKER
            )
            ignores = procfs.has_signal(process.pid, "SigIgn", signal.SIGINT)
            if process.group == leader.group and not (is_worker or ignores):
                self._winding_down.append(process)
                procfs.send_signals(process.pid, signal.SIGINT)


def _is_script(process: procfs.Process) -> bool:
    names = map(os.path.basename, procfs.command(process.pid)[:2])
    is_manager = any(name in commandline.ENVIRONMENT_MANAGERS for name in names)
    return commandline.is_python(procfs.executable(process.pid)) and not is_manager


def _catches_sigterm(process: procfs.Process) -> bool:
    return procfs.has_signal(process.pid, "SigCgt", signal.SIGTERM)
