"""Each rank's own log, and the job's log that joins them.

When one rank dies, its peers die of the broken connection, each with a traceback of its own. So a
traceback is held back from the job's log for a moment, until it is known whose failure came first.
"""

import math
import re
from typing import Protocol

from rigd.runtime import errortext
from rigd.runtime.supervisor.lines import Lines
from rigd.runtime.supervisor.logfile import LogFile
from rigd.runtime.supervisor.terminal import Terminal

TRACEBACK = errortext.TRACEBACK.encode()
LOST_PEER = re.compile(errortext.LOST_PEER.pattern.encode())
# The words of torch.distributed, of Python's os.environ and of the shells for a variable that is not set.
NO_RANK = re.compile(
    rb"(environment variable|KeyError:) '?(LOCAL_)?(RANK|WORLD_SIZE)\b"
    rb"|\b(LOCAL_)?(RANK|WORLD_SIZE): (unbound variable|parameter (null or )?not set)"
)
HOLD_S = 2  # a rank that lives on after a traceback has only logged it
HOLD_LOST_PEER_S = 15
BUFFER_LIMIT_BYTES = 2**20
TAIL_BYTES = 2**16  # enough for the tracebacks of several ranks and of two launchers above them


def _marked(rank: int, data: bytes) -> bytes:
    if not (rank and data):
        return data
    prefix = b"[rank%d]: " % rank  # torch already starts the lines of a traceback like this
    data = data.removeprefix(prefix).replace(b"\n" + prefix, b"\n")
    return prefix + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]


class Sink(Protocol):
    def write(self, lines: bytes, open_line: bytes) -> None: ...


class JobLog:
    """The joined log of all ranks.

    Lines of ranks other than 0 start with their rank. Of several unfinished lines, it shows the lowest
    rank's.
    """

    def __init__(self, file: Sink, terminal: Terminal | None = None, keeps_output: bool = True) -> None:
        self.keeps_output = keeps_output  # If False, only the terminal gets what the job prints.
        self.terminal = terminal  # It gets rank 0's output as that comes, and all else as the log does.
        self._file = file
        self._open_lines: dict[int, bytes] = {}
        if not keeps_output:
            file.write(b"[rigd: a shell's screen is stored only with `rigctl shell --log`]\n", b"")

    def remark(self, lines: list[str]) -> None:
        said = "".join(f"{line}\n" for line in lines).encode()
        self.write(0, said, self._open_lines.get(0, b""))
        if self.terminal:
            self.terminal.show_lines(said)

    def write(self, rank: int, lines: bytes, open_line: bytes) -> None:
        self._open_lines[rank] = open_line
        shown = min((other for other, line in self._open_lines.items() if line), default=rank)
        self._file.write(_marked(rank, lines), _marked(shown, self._open_lines[shown]))
        if self.terminal and rank and lines:
            self.terminal.show_lines(_marked(rank, lines))


class RankOutput:
    def __init__(self, rank: int, file: LogFile, job_log: JobLog, has_peers: bool) -> None:
        self.traceback_at: float | None = None
        self._rank = rank
        self._file = file
        self._job_log: JobLog | None = job_log
        self._keeps_output = job_log.keeps_output
        self.has_peers = has_peers
        self._lines = Lines()
        self._held = b""
        self._tail = b""

    def feed(self, data: bytes, now: float) -> None:
        if self._rank == 0 and self._job_log and self._job_log.terminal:
            self._job_log.terminal.show(data)
        if not self._keeps_output:
            return
        self._tail = (self._tail + data)[-TAIL_BYTES:]
        if lines := self._lines.feed(data, now):
            self._write(lines, now)

    def redraw(self, now: float) -> None:
        self._write(self._lines.settle(now), now)

    def release_if_due(self, now: float) -> None:
        if self._held and self.traceback_at is not None:
            hold_s = HOLD_LOST_PEER_S if LOST_PEER.search(self._held) else HOLD_S
            if now - self.traceback_at >= hold_s:
                self.release()

    def release(self) -> None:
        held, self._held = self._held, b""
        self._pass_on(held, b"")

    def mute(self) -> None:
        """Keeps all further output, and any traceback that is held back, out of the job's log."""
        self._end_line()
        self._job_log = None

    def close(self) -> None:
        self.redraw(math.inf)
        self.release()
        self._end_line()

    def lost_peer(self) -> bool:
        return bool(LOST_PEER.search(self._tail[max(0, self._tail.rfind(TRACEBACK)) :]))

    def lacked_rank(self) -> bool:
        return bool(NO_RANK.search(self._tail))

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def _write(self, lines: bytes, now: float) -> None:
        open_line = self._lines.open_line(now)
        self._file.write(lines, open_line)
        if self._held:
            self._held += lines
        elif self.has_peers and (found := lines.find(TRACEBACK)) >= 0:
            start = lines.rfind(b"\n", 0, found) + 1
            self._pass_on(lines[:start], b"")
            self._held, self.traceback_at = lines[start:], now
        else:
            self._pass_on(lines, open_line)
        if len(self._held) > BUFFER_LIMIT_BYTES:
            self.release()

    def _end_line(self) -> None:
        """Passes the unfinished line to the job's log, with a newline if another rank's may follow."""
        line = b"" if self._held else self._lines.open_line(math.inf)
        self._pass_on(*((line + b"\n", b"") if line and self.has_peers else (b"", line)))

    def _pass_on(self, lines: bytes, open_line: bytes) -> None:
        if self._job_log:
            self._job_log.write(self._rank, lines, open_line)
