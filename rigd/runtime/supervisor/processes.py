"""Starts ranks, and ends them with everything that they started."""

import os
import signal
import subprocess
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress

from rigd.base import commandline, jobenv, prctl, procfs
from rigd.runtime import jobfiles
from rigd.runtime.supervisor.containers import is_pause_process
from rigd.runtime.supervisor.ctrlc import CtrlC

UNKILLABLE_AFTER_S = 30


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
        env=jobenv.with_record(launch["env"] | rank["env"], launch.get("users_env", {})),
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


def _is_passive_shell(pid: int) -> bool:
    """Returns True for a shell that would ignore SIGTERM or die of it, and so has no handler to run."""
    if os.path.basename(procfs.executable(pid)) not in commandline.INTERACTIVE_SHELLS:
        return False
    has_job_control = procfs.has_signal(pid, "SigIgn", signal.SIGTTOU)
    return has_job_control or not procfs.has_signal(pid, "SigCgt", signal.SIGTERM)


def reap() -> Iterator[tuple[int, int]]:
    """Yields the pid and return code of each child that has ended. A signal gives a negative code."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def of_job() -> list[procfs.Process]:
    """Returns the job's processes, each parent before its children."""
    return [each for each in procfs.descendants(os.getpid()) if not is_pause_process(each.pid)]


def any_left() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    found = procfs.descendants(os.getpid())  # It lacks a child that has ended and is yet to be reaped.
    return not (found and all(is_pause_process(each.pid) for each in found))


class Shutdown:
    """Ends a job: SIGTERM from the top down, and SIGKILL for whatever is left at the deadline.

    A process gets its SIGTERM once its parent has ended: a rank that is saving a checkpoint would be
    cut short by the death of its loader workers.

    On a terminal, the end of a shell would send SIGHUP to a script that is saving. So there a shell is
    paused while its children get their SIGTERM, and is hung up on once they have ended.
    """

    def __init__(self, deadline: float, has_terminal: bool) -> None:
        self._has_terminal = has_terminal
        self._paused_shells: set[int] = set()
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
        processes = [each for each in of_job() if each.pid not in spared]
        if now >= self._deadline:
            for process in processes:
                procfs.send_signals(process.pid, signal.SIGKILL)
        elif self._may_go_on():
            self._paused_shells &= {process.pid for process in processes}
            for process in processes:
                if process.parent_pid == os.getpid() or process.parent_pid in self._paused_shells:
                    self._ask(process, any(each.parent_pid == process.pid for each in processes))

    def _ask(self, process: procfs.Process, has_children: bool) -> None:
        if process in self._asked:
            return
        if not (self._has_terminal and _is_passive_shell(process.pid)):
            self._asked.add(process)
            procfs.send_signals(process.pid, signal.SIGTERM, signal.SIGCONT)  # Ctrl-Z may have stopped it.
        elif has_children:
            self._paused_shells.add(process.pid)
            procfs.send_signals(process.pid, signal.SIGSTOP)
        else:
            self._asked.add(process)
            procfs.send_signals(process.pid, signal.SIGHUP, signal.SIGCONT)
