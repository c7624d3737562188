"""Looks for a launcher such as torchrun below ranks that are shell scripts or other wrappers.

rigd's code inside the ranks notices that too, but such a script may have replaced the PYTHONPATH that
carries it.
"""

import os
from collections.abc import Collection

from rigd.base import commandline, procfs
from rigd.runtime.supervisor.ctrlc import is_script


def any_launcher(rank_pids: Collection[int]) -> bool:
    if all(map(is_script, filter(None, map(procfs.read, rank_pids)))):
        return False
    wrappers = set()
    for process in procfs.descendants(os.getpid()):  # Parents come before their children.
        if process.pid in rank_pids or process.parent_pid in wrappers:
            if (program := commandline.program(procfs.command(process.pid))) and program.is_launcher:
                return True
            if not is_script(process):
                wrappers.add(process.pid)
    return False
