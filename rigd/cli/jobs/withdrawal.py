"""Takes back a submission that was interrupted before the daemon had answered."""

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from rigd.cli.common import note
from rigd.cli.jobs import attach
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records

PATIENCE_S = 1
_NO_JOB, _CANCELLED, _NO_ANSWER = range(3)
_WORDS = {
    _NO_JOB: "interrupted; no job was made.",
    _CANCELLED: "interrupted; the job had been made, and is cancelled.",
    _NO_ANSWER: "interrupted while the daemon does not answer. If it has made the job, that is cancelled as "
    "soon as it does; `rigctl jobs` will show.",
}


def withdraw(client: Client, token: str) -> None:
    """Asks from a process of its own, which stays until the daemon answers, so that rigctl can end."""
    if not (pid := os.fork()):
        os._exit(_ask(client, token))
    deadline = time.monotonic() + PATIENCE_S
    while not (ended := os.waitpid(pid, os.WNOHANG))[0] and time.monotonic() < deadline:
        time.sleep(0.02)
    note(_WORDS.get(os.waitstatus_to_exitcode(ended[1]) if ended[0] else _NO_ANSWER, _WORDS[_NO_ANSWER]))


def _ask(client: Client, token: str) -> int:
    with suppress(BaseException):
        os.setsid()
        for stream in range(3):  # Whoever reads rigctl's output must not wait for this process.
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        answer: records.JobList = attach.retry_until_back(
            lambda: client.call("POST", "jobs/withdraw", {"token": token})
        )
        return _CANCELLED if answer["jobs"] else _NO_JOB
    return _NO_ANSWER
