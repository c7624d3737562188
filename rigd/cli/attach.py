"""Stays with a job: waits for it and relays its output, across a restart of the daemon."""

import codecs
import re
import time
from collections.abc import Callable
from typing import TextIO, TypeVar

from rigd import text
from rigd.cli.common import note
from rigd.client import Client
from rigd.errors import NoDaemon
from rigd.rows import Record

T = TypeVar("T")

RECONNECT_S = 120
# Colours and what progress bars need pass. Other control codes could retitle the window, write to the
# clipboard or make the terminal type an answer, so they are spelt out.
_CONTROL = re.compile(r"\x1b\[[0-9;]*[mKA]|\x1b\[\?25[hl]|([\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f])")
_UNFINISHED_ESCAPE = re.compile(r"\x1b(\[\??[0-9;]{0,40})?\Z")


def has_ended(job: Record) -> bool:
    return job["exit_code"] is not None


def persist(attempt: Callable[[], T]) -> T:
    """Jobs outlive the daemon, so someone who is waiting for one sits out a restart."""
    deadline: float | None = None
    while True:
        started = time.monotonic()
        try:
            return attempt()
        except NoDaemon:
            if deadline is None or time.monotonic() - started > 1:
                note("the daemon went away; the job is not affected. Waiting for it to come back.")
                deadline = time.monotonic() + RECONNECT_S
            elif time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def wait_for(client: Client, job_id: int, until: str, timeout_s: float = 30) -> Record:
    job: Record = persist(lambda: client.call("GET", f"jobs/{job_id}/wait", until=until, timeout_s=timeout_s))
    return job


def until_ended(client: Client, job: Record) -> Record:
    while not has_ended(job):
        job = wait_for(client, job["id"], "ended")
    return job


class Relay:
    """Copies a job's log to a terminal or a pipe, and knows how far it has got."""

    def __init__(
        self, client: Client, job_id: int, out: TextIO, rank: int | None = None, attempt: int | None = None
    ) -> None:
        self._client = client
        self._job_id = job_id
        self._out = out
        self._which = {"rank": rank, "attempt": attempt}
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held = ""
        self._line_open = False

    def copy(self, follow: bool = False) -> None:
        path = f"jobs/{self._job_id}/log"
        for chunk in self._client.stream(path, **self._which, offset=self._offset, follow=int(follow)):
            self._offset += len(chunk)
            piece = self._held + self._decoder.decode(chunk)
            unfinished = _UNFINISHED_ESCAPE.search(piece, max(0, len(piece) - 64))
            self._held = unfinished[0] if unfinished else ""
            self._write(piece[: len(piece) - len(self._held)])

    def follow(self) -> Record:
        """Returns the job once it has ended or is held, and all of its output is out."""
        while True:
            job = wait_for(self._client, self._job_id, "ended", timeout_s=0)
            persist(lambda: self.copy(follow=True))
            if has_ended(job) or job["state"] == "held":
                self.finish()
                return job

    def finish(self) -> None:
        self._write(self._held + self._decoder.decode(b"", final=True))
        if self._line_open and self._out.isatty():
            self._write("\n")

    def _write(self, piece: str) -> None:
        if piece:
            self._out.write(
                _CONTROL.sub(lambda match: text.printable(match[1]) if match[1] else match[0], piece)
            )
            self._out.flush()
            self._line_open = not piece.endswith("\n")
