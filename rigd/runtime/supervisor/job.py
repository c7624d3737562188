"""Runs one job from its start to its outcome. The working directory is the job's folder.

All of rigd's modules are imported at once, since their copy may be deleted while the job runs.
"""

import math
import os
import select
import selectors
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from rigd.base import prctl, sdnotify, source, text
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN, EXIT_TIMED_OUT
from rigd.runtime import jobfiles
from rigd.runtime.supervisor import cause, memory, mps, processes
from rigd.runtime.supervisor.containers import Containers
from rigd.runtime.supervisor.family import Family
from rigd.runtime.supervisor.frozen import FrozenRanks
from rigd.runtime.supervisor.home import Home
from rigd.runtime.supervisor.logfile import LogFile
from rigd.runtime.supervisor.output import JobLog, RankOutput, Sink
from rigd.runtime.supervisor.rank import RankProcess, first_failure
from rigd.runtime.supervisor.sidecar import Sidecar
from rigd.runtime.supervisor.terminal import Terminal

POLL_S = 0.1
READER_POLL_S = 0.01
MEMORY_EVERY_S = 1
CLEANUP_GRACE_S = 5  # How long the peers of a failed rank, and what a finished job leaves behind, get to end.
READ_BYTES = 2**16
_HALT_ENDINGS: dict[jobfiles.Halt, tuple[int, str]] = {
    "measured": (0, ""),
    "refused": (EXIT_NOT_RUN, "a rank refused to go on"),
    "own_ranks": (EXIT_NOT_RUN, "it starts ranks of its own"),
}


class Supervisor:
    def __init__(
        self,
        launch: jobfiles.Launch,
        control: int,
        out: Sink | None = None,
        rendezvous: Sidecar | None = None,
        home: Home | None = None,
    ) -> None:
        """Prepares to run a job.

        `out` takes the place of the job's log, and `rendezvous` is a sidecar that has been started already.
        """
        self._launch = launch
        self._control = control
        self._home = home
        self._out = out
        self._rendezvous = rendezvous
        self._sidecars = [rendezvous] if rendezvous else []
        self._log: JobLog | None = None
        self._log_file: LogFile | None = None
        self._terminal: Terminal | None = None
        self._containers: Containers | None = None
        self._ranks: list[RankProcess] = []
        # The kernel passes a terminal's output on with a delay. poll waits for that, and epoll would miss the
        # last output of a job that has just ended.
        self._selector = selectors.PollSelector()
        self._time_up_at = time.monotonic() + (launch["time_limit_s"] or math.inf)
        self._drawn_at = self._memory_checked_at = 0.0
        self._family = Family(time.monotonic())
        self._frozen = FrozenRanks()
        self._oom_kills = memory.OomKills()
        self._ctrl_c = False
        self._halt: jobfiles.Halt | None = None
        self._stop_asked: jobfiles.Stop | None = None
        self._outcome: jobfiles.Outcome | None = None
        self._shutdown: processes.Shutdown | None = None

    def run(self) -> jobfiles.Outcome:
        self._listen()
        sdnotify.send("READY=1")
        while self._outcome is None or processes.any_left():
            if not (self._log or self._outcome):
                self._start(self._start_sidecars)
            if self._log and not (self._ranks or self._outcome) and self._is_ready():
                self._start(self._start_ranks)
            self._mend_home()
            self._read_unless_backed_up()
            self._reap()
            now = time.monotonic()
            self._redraw(now)
            if self._outcome is None:
                self._family.update(now)
                self._frozen.look(now, self._family)
                self._decide(now)
            if self._shutdown:
                if all(rank.exited_at is not None for rank in self._ranks):
                    for sidecar in self._sidecars:
                        sidecar.dismiss(now)
                self._shutdown.advance(now, self._spared(now))
                if self._shutdown.should_give_up(now):
                    break
        self._drain()
        outcome = self._outcome
        assert outcome
        for rank in self._ranks:
            ended_from_outside = (
                outcome["stop"] or self._halt or (self._rendezvous and self._rendezvous.verdict)
            )
            if ended_from_outside and rank.output.lost_peer():
                rank.output.mute()
            rank.output.close()
        stuck = processes.of_job()
        if self._containers:
            self._say(self._containers.end())
        if self._terminal and not self._terminal.close() and not outcome["exit_code"]:
            outcome = jobfiles.outcome(
                EXIT_NOT_RUN, "it finished, but its last output could not be passed on"
            )
        if stuck:
            outcome["reason"] = (
                f"{outcome['reason'] or 'it finished'}, but pid {stuck[0].pid} cannot be killed"
            )
        outcome["ended_unix_s"], outcome["ended_monotonic_s"] = time.time(), time.monotonic()
        outcome["unlogged_bytes"] = self._log_file.unwritten_bytes if self._log_file else 0
        return outcome

    def _mend_home(self) -> None:
        if self._home and self._home.is_gone():
            self._selector.unregister(self._control)
            self._home.move_back()
            self._selector.register(self._control, selectors.EVENT_READ)
            if self._terminal:
                self._terminal.listen_again()

    def _is_ready(self) -> bool:
        if self._terminal and self._terminal.job_side is None:
            self._terminal.accept(POLL_S)
        if self._home and self._home.is_gone():  # The ranks' logs could not be made.
            return False
        if self._terminal:
            return self._terminal.job_side is not None
        return self._rendezvous is None or bool(self._rendezvous.offers)

    def _spared(self, now: float) -> list[int | None]:
        return [sidecar.spared(now) for sidecar in self._sidecars]

    def _listen(self) -> None:
        wake_reader, wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(
            signal.SIGTERM, lambda *_: setattr(self, "_stop_asked", self._stop_asked or "interrupted")
        )
        self._selector.register(wake_reader, selectors.EVENT_READ)
        self._selector.register(self._control, selectors.EVENT_READ)
        prctl.adopt_orphans()

    def _start(self, start: Callable[[], None]) -> None:
        try:
            start()
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            if self._home and self._home.is_gone() and not self._ranks:
                return  # It is tried again once the folder is back.
            is_folder = isinstance(error, OSError) and error.filename == self._launch["cwd"]
            reason = "could not start" + (", since its folder cannot be entered" if is_folder else "")
            self._end(EXIT_NOT_RUN, reason, grace_s=0, error=str(error)[:300])

    def _start_sidecars(self) -> None:
        launch = self._launch
        # Where systemd cannot confine a unit, as in an unprivileged LXC, it runs it without saying so.
        if any(os.access(node, os.R_OK | os.W_OK) for node in launch.get("other_cards", ())):
            launch["env"] |= launch["unconfined_env"]
        if self._out is None:
            self._out = self._log_file = LogFile(
                jobfiles.JOB_LOG, launch["log_limit_bytes"] // 2, may_have_reader=True
            )
        if launch.get("interactive"):
            self._terminal = Terminal()
        if launch.get("may_start_containers"):
            self._containers = Containers(launch)
        self._log = JobLog(self._out, self._terminal, launch.get("keeps_output", True))
        setting = launch["python"] or "python3", launch["env"], launch["cwd"], launch["umask"]
        if launch["meeting"] and not self._rendezvous:
            self._rendezvous = Sidecar("rendezvous", launch["meeting"], *setting)
            self._sidecars.append(self._rendezvous)
        if launch["tracking"]:
            try:
                self._sidecars.append(Sidecar("trackers", launch["tracking"], *setting))
            except OSError as error:
                launch["banner"].append(f"No tracker is recording: {error.strerror}.")
        for sidecar in self._sidecars:
            self._selector.register(sidecar.fileno(), selectors.EVENT_READ, sidecar)

    def _start_ranks(self) -> None:
        launch, ranks = self._launch, len(self._launch["ranks"])
        launch["env"] |= (for_mps := mps.variables(launch["mps"]))
        if "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT" in for_mps:
            launch["banner"].append("It shares through NVIDIA MPS.")
        assert self._log
        self._say([*launch["banner"], *self._compare_source()])
        if self._log.keeps_output:
            with suppress(OSError):
                os.close(os.open(jobfiles.UNCAUGHT, os.O_WRONLY | os.O_CREAT, 0o600))
        specs = dict(enumerate(launch["ranks"], launch["first_rank"]))
        limit_bytes = launch["log_limit_bytes"] // 2 // ranks
        files = [LogFile(jobfiles.rank_log(number), limit_bytes) for number in specs]
        for (number, spec), file in zip(specs.items(), files, strict=True):
            output = RankOutput(number, file, self._log, has_peers=ranks > 1 or bool(self._rendezvous))
            terminal = None if number else self._terminal
            process = processes.start_rank(launch, spec, terminal.job_side if terminal else None)
            descriptor = process.stdout.fileno() if process.stdout else terminal and terminal.screen
            assert descriptor
            self._selector.register(descriptor, selectors.EVENT_READ, output)
            self._ranks.append(RankProcess(number, process, output))
            self._family.add(process.pid, number if output.has_peers else None)
        if self._terminal:  # As under torchrun, Ctrl-C reaches every rank.
            peers = self._ranks[1:]
            self._terminal.pass_input(
                lambda: processes.interrupt(rank.process.pid for rank in peers if rank.exited_at is None)
            )

    def _compare_source(self) -> list[str]:
        launch = self._launch
        if not (submitted := launch.get("source")):
            return []
        started = source.take(launch.get("source_file"), launch["cwd"], launch["env"])
        with suppress(OSError):
            jobfiles.write_json(jobfiles.SOURCE, started, durable=False)
        return list(filter(None, [source.difference(submitted, started)]))

    def _say(self, lines: list[str]) -> None:
        if self._log and lines:
            self._log.remark([self._launch["prefix"] + line for line in lines])

    def _read_unless_backed_up(self) -> None:
        """Lets the ranks wait for an attached reader, as they would for the reader of a pipe."""
        if self._terminal and self._terminal.wait_if_backed_up(self._control, POLL_S):
            wait_s = 0.0
        elif self._log_file and self._log_file.is_backed_up(READ_BYTES * len(self._ranks)):
            wait_s = READER_POLL_S
        else:
            self._read(0 if self._terminal and not (self._ranks or self._outcome) else POLL_S)
            return
        if select.select([self._control], [], [], wait_s)[0]:
            self._take_control_bytes(os.read(self._control, READ_BYTES))

    def _read(self, timeout_s: float) -> bool:
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            data = os.read(key.fd, READ_BYTES)
            if isinstance(sidecar := key.data, Sidecar):
                sidecar.feed(data)
                self._say(sidecar.remarks)
                sidecar.remarks = []
            elif key.fd == self._control:
                self._take_control_bytes(data)
            elif key.data and data:
                key.data.feed(data, time.monotonic())
            if not data:
                self._selector.unregister(key.fd)
        return bool(ready)

    def _take_control_bytes(self, data: bytes) -> None:
        for order in (bytes([byte]) for byte in data):
            if halt := next((name for name, its in jobfiles.HALTS.items() if its == order), None):
                self._halt = self._halt or halt
            else:
                self._stop_asked = "cancelled"
                self._ctrl_c |= order == jobfiles.CTRL_C

    def _drain(self) -> None:
        # That is enough for any pipe's content, and a rank that writes on cannot stall it.
        for _ in range(32):
            if not self._read(0):
                return

    def _reap(self) -> None:
        ended = dict(processes.reap())
        if ended:
            self._drain()  # Their last output may hold the traceback.
        now = time.monotonic()
        for rank in self._ranks:
            if rank.exited_at is None and rank.process.pid in ended:
                rank.process.returncode, rank.exited_at = ended[rank.process.pid], now

    def _redraw(self, now: float) -> None:
        if now - self._drawn_at < POLL_S:
            return
        self._drawn_at = now
        # While a failure awaits its verdict, every traceback stays held.
        awaiting = self._outcome is None and any(rank.process.returncode for rank in self._ranks)
        for rank in self._ranks:
            rank.output.redraw(now)
            if not awaiting:
                rank.output.release_if_due(now)

    def _decide(self, now: float) -> None:
        grace_s, limit_bytes = self._launch["cancel_grace_s"], self._launch["memory_bytes"]
        finished = self._ranks and all(rank.process.returncode == 0 for rank in self._ranks)
        verdict = self._rendezvous.verdict if self._rendezvous else None
        if finished and self._rendezvous:  # the job has succeeded only once every part has
            self._rendezvous.tell(jobfiles.outcome(0, ""))
        if self._halt and not self._stop_asked:
            self._kill(self._halt)
        elif any(rank.process.returncode for rank in self._ranks):
            if first := first_failure(self._ranks, now, bool(self._rendezvous and not verdict)):
                self._fail(first, verdict)
        elif finished and not self._rendezvous:
            self._end(0, "", CLEANUP_GRACE_S)
        elif verdict and not (self._stop_asked and verdict["exit_code"]):
            self._follow(verdict)
        elif self._stop_asked == "cancelled":
            self._end(EXIT_CANCELLED, "cancelled", grace_s, "cancelled")
        elif self._stop_asked:
            self._end(
                128 + signal.SIGTERM, "stopped from outside rigd, as at a shutdown", grace_s, "interrupted"
            )
        elif self._terminal and self._terminal.is_lost:
            self._end(EXIT_CANCELLED, "its terminal has gone", grace_s, "cancelled")
        elif now >= self._time_up_at:
            limit = text.duration(self._launch["time_limit_s"] or 0)
            self._end(EXIT_TIMED_OUT, f"it reached its --time-limit of {limit}", grace_s, "timed_out")
        elif now - self._memory_checked_at >= MEMORY_EVERY_S:
            self._memory_checked_at = now
            self._oom_kills.update(now)
            if limit_bytes and memory.exceeds(limit_bytes, self._spared(now)):
                reason = f"killed for using more than its --mem of {text.gib(limit_bytes)}"
                self._end(128 + signal.SIGKILL, reason, grace_s=0)

    def _running_pids(self) -> list[int]:
        return [rank.process.pid for rank in self._ranks if rank.exited_at is None]

    def _kill(self, halt: jobfiles.Halt) -> None:
        """Ends the job at once, as one of its ranks has asked, so that nothing in it goes on or saves."""
        code, reason = _HALT_ENDINGS[halt]
        self._end(code, reason, grace_s=0, halt=halt)

    def _follow(self, verdict: jobfiles.Outcome) -> None:
        """Ends this part for what happened on another machine. After an orderly stop it has time to save."""
        orderly = verdict["stop"] or verdict.get("peer_stopped", False)
        grace_s = self._launch["cancel_grace_s"] if orderly else CLEANUP_GRACE_S
        self._ctrl_c |= verdict.get("ctrl_c", False)
        self._end(verdict["exit_code"], text.printable(verdict["reason"]), grace_s, verdict["stop"])

    def _fail(self, first: RankProcess, verdict: jobfiles.Outcome | None) -> None:
        if (
            self._rendezvous
            and first.output.lost_peer()
            and all(r.process.returncode != 0 for r in self._ranks)
        ):
            self._follow(verdict or jobfiles.outcome(EXIT_NOT_RUN, f"rank {first.number} lost a peer"))
            return
        if self._terminal and first.process.returncode == -signal.SIGINT:
            self._end(EXIT_CANCELLED, "cancelled", self._launch["cancel_grace_s"], "cancelled")
            assert self._shutdown
            self._shutdown.begin_once(lambda: not self._running_pids())  # The others may be saving.
            return
        for rank in self._ranks:
            if rank is not first:
                rank.output.mute()
        first.output.release()
        now, limit_bytes = time.monotonic(), self._launch["memory_bytes"]
        if "RANK" in self._launch["ranks"][0]["env"]:
            code, reason, error, failed_rank = cause.of_rank(first, self._ranks, limit_bytes)
        else:
            code, reason, error, failed_rank = cause.of_command(first, now, limit_bytes)
        self._end(code, reason, CLEANUP_GRACE_S, error=error)
        assert self._outcome
        self._outcome["failed_rank"], self._outcome["lacked_rank"] = failed_rank, first.output.lacked_rank()
        if shortage := self._oom_kills.recent(now, code == 128 + signal.SIGKILL or "SIGKILL" in reason):
            self._outcome["out_of_memory"] = shortage
        with suppress(OSError):
            jobfiles.write_json(jobfiles.PROCESSES, self._family.recent(), durable=False)

    def _end(
        self,
        code: int,
        reason: str,
        grace_s: float,
        stop: jobfiles.Stop | None = None,
        error: str | None = None,
        halt: jobfiles.Halt | None = None,
    ) -> None:
        self._outcome = jobfiles.outcome(code, reason, stop, error and text.printable(error))
        self._outcome["ctrl_c"] = self._ctrl_c
        if halt:
            self._outcome["halt"] = halt
        for sidecar in self._sidecars:
            sidecar.tell(self._outcome)
        if stop and self._log_file:  # A job that is saving its checkpoint waits for no reader.
            self._log_file.stop_waiting()
        if stop and self._terminal:
            self._terminal.stop_waiting()
        has_terminal = bool(self._terminal and self._terminal.screen is not None)
        self._shutdown = processes.Shutdown(time.monotonic() + grace_s, has_terminal)
        if self._ctrl_c:
            self._shutdown.begin_with_ctrl_c(self._running_pids())
