"""Stays with a job: waits for it and relays its output, across a restart of the daemon."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from rigd.base import text
from rigd.cli.common import note
from rigd.client import Client
from rigd.errors import EXIT_NOT_RUN, HungUp, NoDaemon, TooMany

if TYPE_CHECKING:
    from rigd.client import records

T = TypeVar("T")

RECONNECT_S = 120
POLL_S = 0.5  # Where the daemon has no room for one more request that waits, rigctl asks this often.
# Colours and what progress bars need pass. Other control codes could retitle the window, write to the
# clipboard or make the terminal type an answer, so they are spelt out.
_CONTROL = re.compile(r"\x1b\[[0-9;]*[mKA]|\x1b\[\?25[hl]|([\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f])")
_PASTE_MODE = re.compile(r"\x1b\[\?2004[hl]")  # A shell switches it at each prompt.
_UNFINISHED_ESCAPE = re.compile(r"\x1b(\[\??[0-9;]{0,40})?\Z")


def has_ended(job: "records.Job") -> bool:
    return job["exit_code"] is not None


def exit_code(job: "records.Job") -> int:
    """Returns the job's exit code, or that of a job that was not run if it has none yet."""
    return EXIT_NOT_RUN if job["exit_code"] is None else job["exit_code"]


def retry_until_back(attempt: Callable[[], T]) -> T:
    """Repeats a request through a restart of the daemon, which jobs outlive."""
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


def retry_if_cut_off(request: Callable[[], T]) -> T:
    """Sends a repeatable request, and again if it is cut off. With no daemon at all it fails at once."""
    try:
        return request()
    except HungUp:
        return retry_until_back(request)


def wait_for(client: Client, job_id: int, until: str, timeout_s: float = 30) -> "records.JobAnswer":
    def ask() -> Any:
        try:
            return client.call("GET", f"jobs/{job_id}/wait", until=until, timeout_s=timeout_s)
        except TooMany:
            time.sleep(POLL_S)
            return client.call("GET", f"jobs/{job_id}")

    job: records.JobAnswer = retry_until_back(ask)
    return job


def until_ended(client: Client, job: "records.JobAnswer") -> "records.JobAnswer":
    while not has_ended(job):
        job = wait_for(client, job["id"], "ended")
    return job


class Screen:
    """A terminal or a pipe that takes finished lines, and one open line that is drawn over."""

    def __init__(self, out: TextIO) -> None:
        self._out = out
        self._drawn = ""  # This much of the open line is on the screen.

    def show(self, lines: str, open_line: str) -> None:
        self._draw(_harmless(lines), _harmless(_UNFINISHED_ESCAPE.sub("", open_line)))

    def write(self, lines: bytes, open_line: bytes) -> None:
        """Shows a supervisor's output. A reader that has gone is no reason to stop a job."""
        with suppress(OSError):
            self.show(lines.decode(errors="backslashreplace"), open_line.decode(errors="ignore"))

    def finish(self, more_follows: bool = False) -> None:
        if self._drawn and (more_follows or self._out.isatty()):
            self._draw(self._drawn + "\n", "")

    def _draw(self, lines: str, open_line: str) -> None:
        new, back = lines + open_line, "\r\x1b[K" if self._out.isatty() else "\r"
        self._out.write(new[len(self._drawn) :] if new.startswith(self._drawn) else back + new)
        self._out.flush()
        self._drawn = open_line


class Relay(Screen):
    """Copies a job's log to a terminal or a pipe, and knows how far it has got."""

    def __init__(
        self,
        client: Client,
        job_id: int,
        out: TextIO,
        attempt: int,
        rank: int | None = None,
        is_attached: bool = False,
    ) -> None:
        super().__init__(out)
        self.has_gap = False  # True once some output was gone from the log before it could be copied.
        self._client = client
        self._job_id = job_id
        self._attempt = attempt
        self._rank = rank
        self._offset = 0
        self._is_attached = is_attached

    def copy(self, follow: bool = False) -> None:
        query = {"rank": self._rank, "attempt": self._attempt, "offset": self._offset, "follow": int(follow)}
        frames: Iterator[records.LogFrame] = self._client.frames(
            self._job_id, **query, attached=1 if self._is_attached else None
        )
        for frame in frames:
            self._offset = frame["offset"]
            self.has_gap |= bool(frame.get("skipped_bytes"))
            self.show(frame["lines"], frame["open_line"])

    def follow(self) -> "records.JobAnswer":
        """Returns the job once it has ended or is held, and all of its output is out."""
        while True:
            job = wait_for(self._client, self._job_id, "ended", timeout_s=0)
            try:
                retry_until_back(lambda: self.copy(follow=True))
            except TooMany:
                retry_until_back(self.copy)
            if job["attempt"] > self._attempt:
                self.finish(more_follows=True)
                why = next(
                    (run["reason"] for run in job["earlier"] if run["attempt"] == self._attempt), "it ended"
                )
                self._attempt, self._offset = self._attempt + 1, 0
                note(f"job {job['id']}: {why}. Attempt {self._attempt} follows.")
            elif has_ended(job) or job["state"] == "held":
                self.finish()
                return job


def _harmless(output: str) -> str:
    return _CONTROL.sub(
        lambda match: text.printable(match[1]) if match[1] else match[0], _PASTE_MODE.sub("", output)
    )
