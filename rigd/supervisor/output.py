"""Each rank's own log, and the job's log that joins them.

When one rank dies, its peers die of the broken connection, each with a traceback of its own. So a
traceback is held back from the job's log for a moment, until it is known whose failure came first.
"""

import os
import re
from contextlib import suppress

TRACEBACK = b"Traceback (most recent call last):"
LOST_PEER = re.compile(rb"gloo/transport/|Connection closed by peer|DistNetworkError|ncclRemoteError")
HOLD_S = 2  # a rank that lives on after a traceback has only logged it
HOLD_LOST_PEER_S = 15
PARTIAL_LINE_S = 0.2  # progress bars never end their line
BUFFER_LIMIT_BYTES = 2**20
TAIL_BYTES = 2**14


class LogFile:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, data: bytes) -> None:
        with suppress(OSError):  # a full disk costs lines of log, not a week of training
            os.write(self._descriptor, data)


class JobLog:
    """Rank 0 writes as it likes. The lines of the others start with their rank."""

    def __init__(self, path: str) -> None:
        self._file = LogFile(path)
        self._unfinished: int | None = None  # the rank whose line is still open

    def write(self, rank: int, data: bytes) -> None:
        if not data:
            return
        if rank:
            # torch already starts the lines of a traceback like this.
            prefix = b"[rank%d]: " % rank
            data = data.replace(b"\n" + prefix, b"\n")
            data = data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
            if self._unfinished != rank:
                data = prefix + data.removeprefix(prefix)
        self._file.write(data if self._unfinished in (None, rank) else b"\n" + data)
        self._unfinished = None if data.endswith(b"\n") else rank


class RankOutput:
    def __init__(self, rank: int, path: str, job_log: JobLog, has_peers: bool) -> None:
        self.traceback_at: float | None = None
        self._rank = rank
        self._file = LogFile(path)
        self._job_log: JobLog | None = job_log
        self._has_peers = has_peers
        self._buffer = b""
        self._buffered_at = 0.0
        self._holding = False
        self._tail = b""

    def feed(self, data: bytes, now: float) -> None:
        self._file.write(data)
        self._tail = (self._tail + data)[-TAIL_BYTES:]
        if not self._buffer:
            self._buffered_at = now
        self._buffer += data
        if self._has_peers and not self._holding and (found := self._buffer.find(TRACEBACK)) >= 0:
            self._pass_on(self._buffer.rfind(b"\n", 0, found) + 1)
            self._holding, self._buffered_at, self.traceback_at = True, now, now
        if not self._holding and (whole_lines := self._buffer.rfind(b"\n") + 1):
            self._pass_on(whole_lines)
            self._buffered_at = now
        if len(self._buffer) > BUFFER_LIMIT_BYTES:
            self.release()

    def release_if_due(self, now: float) -> None:
        hold_s = HOLD_LOST_PEER_S if LOST_PEER.search(self._buffer) else HOLD_S
        if now - self._buffered_at >= (hold_s if self._holding else PARTIAL_LINE_S):
            self.release()

    def release(self) -> None:
        self._pass_on(len(self._buffer))
        self._holding = False

    def mute(self) -> None:
        """From here on, and for a traceback in hand, only the rank's own log is written."""
        if not self._holding:
            self.release()
        self._job_log = None

    def lost_peer(self) -> bool:
        return bool(LOST_PEER.search(self._tail[max(0, self._tail.rfind(TRACEBACK)) :]))

    def exception(self) -> str | None:
        """The line that names the error in the last traceback."""
        _, found, rest = self._tail.rpartition(TRACEBACK)
        lines = (re.sub(rb"^\[rank\d+\]: ", b"", line) for line in rest.splitlines()[1:] if found)
        named = next((line for line in lines if line[:1].strip()), None)
        return named.decode(errors="replace")[:300] if named else None

    def _pass_on(self, length: int) -> None:
        if self._job_log:
            self._job_log.write(self._rank, self._buffer[:length])
        self._buffer = self._buffer[length:]
