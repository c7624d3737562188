"""The life of one job."""

import os
import selectors
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from rigd import jobfiles, text
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN
from rigd.supervisor import processes
from rigd.supervisor.output import JobLog, RankOutput

POLL_S = 0.1
CLEANUP_GRACE_S = 5  # for the peers of a failed rank, and for what a finished job leaves behind
VERDICT_WAIT_S = 5  # for a rank that failed earlier but is slower to exit
TRACEBACK_RECENT_S = 30
READ_BYTES = 2**16


@dataclass
class Rank:
    number: int
    process: "subprocess.Popen[bytes]"
    output: RankOutput
    exited_at: float | None = None

    def trouble_since(self, now: float) -> float | None:
        """The time of a recent traceback, or else of a failing exit."""
        printed_at = self.output.traceback_at
        if printed_at is not None and now - printed_at < TRACEBACK_RECENT_S:
            return printed_at
        return self.exited_at if self.process.returncode else None


class Supervisor:
    def __init__(self, launch: jobfiles.Launch, folder: str, control: int) -> None:
        self._launch = launch
        self._folder = folder
        self._control = control
        self._ranks: list[Rank] = []
        self._selector = selectors.DefaultSelector()
        self._cancel_asked = False
        self._result: tuple[int, str] | None = None  # the exit code and why
        self._cancelled = False
        self._shutdown: processes.Shutdown | None = None

    def run(self) -> jobfiles.Outcome:
        self._listen()
        self._start_ranks()
        while processes.any_child():
            self._read(POLL_S)
            self._reap()
            now = time.monotonic()
            if self._result is None:
                self._decide(now)
            if self._shutdown:
                self._shutdown.advance(now)
        self._drain()
        for rank in self._ranks:
            if self._cancelled and rank.output.lost_peer():
                rank.output.mute()
            rank.output.release()
        assert self._result
        exit_code, reason = self._result
        return jobfiles.Outcome(
            exit_code=exit_code,
            cancelled=self._cancelled,
            reason=text.printable(reason),
            ended_unix_s=time.time(),
        )

    def _listen(self) -> None:
        wake_reader, wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_cancel_asked", True))
        self._selector.register(wake_reader, selectors.EVENT_READ)
        self._selector.register(self._control, selectors.EVENT_READ)
        processes.adopt_orphans()

    def _start_ranks(self) -> None:
        job_log = JobLog(os.path.join(self._folder, jobfiles.JOB_LOG))
        job_log.write(0, "".join(line + "\n" for line in self._launch["banner"]).encode())
        has_peers = len(self._launch["ranks"]) > 1
        for number, spec in enumerate(self._launch["ranks"]):
            try:
                output = RankOutput(
                    number, os.path.join(self._folder, jobfiles.rank_log(number)), job_log, has_peers
                )
                process = processes.start_rank(self._launch, spec)
            except (OSError, ValueError, subprocess.SubprocessError) as error:
                self._end(EXIT_NOT_RUN, f"could not start: {error}", grace_s=0)
                return
            assert process.stdout
            self._selector.register(process.stdout.fileno(), selectors.EVENT_READ, output)
            self._ranks.append(Rank(number, process, output))

    def _read(self, timeout_s: float) -> bool:
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            data = os.read(key.fd, READ_BYTES)
            if key.fd == self._control:
                self._cancel_asked = True
            elif not data:
                self._selector.unregister(key.fd)
            elif key.data:
                key.data.feed(data, time.monotonic())
        return bool(ready)

    def _drain(self) -> None:
        for _ in range(32):  # enough for any pipe's content, and bounded against a rank that writes on
            if not self._read(0):
                return

    def _reap(self) -> None:
        ended = dict(processes.reap())
        if ended:
            self._drain()  # their last words
        now = time.monotonic()
        for rank in self._ranks:
            if rank.exited_at is None and rank.process.pid in ended:
                rank.process.returncode, rank.exited_at = ended[rank.process.pid], now
        # While a failure awaits its verdict, every traceback stays held.
        if self._result or not any(rank.process.returncode for rank in self._ranks):
            for rank in self._ranks:
                rank.output.release_if_due(now)

    def _decide(self, now: float) -> None:
        if any(rank.process.returncode for rank in self._ranks):
            if first := self._first_failure(now):
                self._fail(first)
        elif all(rank.exited_at is not None for rank in self._ranks):
            self._end(0, "", CLEANUP_GRACE_S)
        elif self._cancel_asked:
            self._cancelled = True
            self._end(EXIT_CANCELLED, "cancelled", self._launch["cancel_grace_s"])

    def _first_failure(self, now: float) -> Rank | None:
        """None while a rank that is still running may turn out to be the cause."""

        def blame(rank: Rank) -> tuple[bool, float]:
            return rank.output.lost_peer(), rank.trouble_since(now) or now

        failed = [rank for rank in self._ranks if rank.process.returncode]
        first = min(failed, key=blame)
        suspects = any(blame(rank) < blame(first) for rank in self._ranks if rank.exited_at is None)
        waited_s = now - min(rank.exited_at or now for rank in failed)
        return None if suspects and waited_s < VERDICT_WAIT_S else first

    def _fail(self, first: Rank) -> None:
        for rank in self._ranks:
            if rank is not first:
                rank.output.mute()
        first.output.release()
        code = first.process.returncode
        who = f"rank {first.number}" if len(self._ranks) > 1 else "the command"
        if code < 0:
            self._end(128 - code, f"{who} was killed by {_signal_name(-code)}", CLEANUP_GRACE_S)
            return
        reason = f"{who} exited with code {code}"
        quitter = next((rank for rank in self._ranks if rank.process.returncode == 0), None)
        if quitter and first.output.lost_peer():
            reason += f" after rank {quitter.number} had ended early"
        elif exception := first.output.exception():
            reason += f": {exception}"
        self._end(code, reason, CLEANUP_GRACE_S)

    def _end(self, exit_code: int, reason: str, grace_s: float) -> None:
        self._result = exit_code, reason
        self._shutdown = processes.Shutdown(time.monotonic() + grace_s)


def _signal_name(number: int) -> str:
    with suppress(ValueError):
        name = signal.Signals(number).name
        return name + " (perhaps the host ran out of memory)" * (number == signal.SIGKILL)
    return f"signal {number}"
