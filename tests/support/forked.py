"""Starts `rigd` by forking a process that has imported it already, which takes half the time."""

import multiprocessing
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["rigd.daemon.main"])


def _become_rigd(
    arguments: list[str], cwd: Path, env: dict[str, str], log: Path, date_moved_s: float
) -> None:
    from rigd.daemon.main import main

    if date_moved_s:
        true_time = time.time
        time.time = lambda: true_time() + date_moved_s
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.argv = ["rigd", *arguments]
    main()


class Daemon:
    """A forked daemon, with as much of Popen's interface as its users need."""

    def __init__(
        self,
        arguments: Sequence[object],
        cwd: Path,
        env: Mapping[str, str],
        log: Path,
        date_moved_s: float = 0,
    ) -> None:
        process = _context.Process(
            target=_become_rigd, args=(list(map(str, arguments)), cwd, dict(env), log, date_moved_s)
        )
        process.start()
        self._process, self.pid = process, process.pid
        self.terminate, self.kill = process.terminate, process.kill

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout_s: float) -> int:
        self._process.join(timeout_s)
        if (code := self.poll()) is None:
            raise TimeoutError(f"rigd is still running after {timeout_s} s")
        return code
