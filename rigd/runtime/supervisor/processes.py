"""Starts ranks, and ends them with everything that they started."""

import os
import signal
import subprocess
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress

from rigd.base import commandline, prctl, procfs
from rigd.runtime import jobfiles
from rigd.runtime.supervisor.ctrlc import CtrlC

UNKILLABLE_AFTER_S = 30
_INTERACTIVE_SHELLS = (*commandline.SHELLS, "fish", "tcsh", "csh", "busybox")


def start_rank(
    launch: jobfiles.Launch, rank: jobfiles.RankLaunch, stdin: int | None = None
) -> "subprocess.Popen[bytes]":
    """Starts a rank. A terminal as its standard input takes its output too."""
    is_on_terminal = stdin is not None and os.isatty(stdin)
    cpus = os.sched_getaffinity(0).intersection(rank["cpus"])

    def prepare() -> None:
        # Without its supervisor a rank would hold a card that the daemon takes for free.
        prctl.die_with_parent()
        # A daemon started with nohup or & ignores these, and a job should not inherit that.
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        if cpus:
            os.sched_setaffinity(0, cpus)
        if is_on_terminal:
            os.close(os.open(os.ttyname(0), os.O_RDWR))  # That makes it the controlling one.

    return subprocess.Popen(
        [*rank["wrapper"], *launch["command"]],
        env={**launch["env"], **rank["env"]},
        cwd=launch["cwd"],
        umask=launch["umask"],
        stdin=subprocess.DEVNULL if stdin is None else stdin,
        stdout=stdin if is_on_terminal else subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=prepare,
    )


def interrupt(rank_pids: Iterable[int]) -> None:
    for pid in rank_pids:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGINT)


def hang_up_on_shell(pid: int) -> None:
    """A shell on a terminal ignores SIGTERM, and passes SIGHUP on to what it runs."""
    if os.path.basename(procfs.executable(pid)) in _INTERACTIVE_SHELLS:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGHUP)


def reap() -> Iterator[tuple[int, int]]:
    """Yields the pid and return code of each child that has ended. A signal gives a negative code."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def any_child() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


class Shutdown:
    """Ends a job: SIGTERM from the top down, and SIGKILL for whatever is left at the deadline.

    A process gets its SIGTERM once its parent has ended: a rank that is saving a checkpoint would be
    cut short by the death of its loader workers.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._asked: set[procfs.Process] = set()
        self._may_go_on: Callable[[], bool] = lambda: True

    def begin_with_ctrl_c(self, rank_pids: list[int]) -> None:
        """Interrupts the job's scripts, and holds SIGTERM back until they have ended."""
        self._may_go_on = CtrlC(rank_pids).is_over

    def begin_once(self, may_go_on: Callable[[], bool]) -> None:
        self._may_go_on = may_go_on

    def should_give_up(self, now: float) -> bool:
        """Returns True when it is time to give up. A process that is stuck in the driver may never end."""
        return now >= self._deadline + UNKILLABLE_AFTER_S

    def advance(self, now: float, spared: Container[int | None]) -> None:
        if now < self._deadline and not self._may_go_on():
            return
        for process in procfs.descendants(os.getpid()):
            if process.pid in spared:
                continue
            with suppress(ProcessLookupError, PermissionError):
                if now >= self._deadline:
                    os.kill(process.pid, signal.SIGKILL)
                elif process.parent_pid == os.getpid() and process not in self._asked:
                    self._asked.add(process)
                    os.kill(process.pid, signal.SIGTERM)
