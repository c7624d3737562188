"""One rig of a job, as the leading rigctl sees it: a connection to the agent there."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rigd import errors
from rigd.cli.hosts import ssh
from rigd.cli.hosts.agent import ANSWER_PREFIX, Facts
from rigd.errors import BadInput, NoDaemon, RigError

if TYPE_CHECKING:
    from rigd.client import records

AGENT_VERB = "--agent"
# This takes the current folder off the path, since there a file might bear the name of a module.
_START = "import sys; del sys.path[0]; from rigd.cli.main import main; main()"
THIS_RIG = "localhost"


def _shield() -> None:
    """Ignores Ctrl-C and a closed terminal, since the leader needs the connection to deal with them."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


class Remote:
    facts: Facts  # The first `connect` sets it.
    job: "records.JobAnswer"  # `submit` sets it, and each later answer replaces it.

    def __init__(self, name: str, gpus: str | None, arguments: list[str]) -> None:
        self.name = name
        self.submitted = False
        self._greeting = {"arguments": arguments, "gpus": gpus, "env": dict(os.environ)}
        self._process: subprocess.Popen[bytes] | None = None
        self._said = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the program)

    def connect(self) -> None:
        self.close()
        self._said.seek(0)
        self._said.truncate()
        if self.name == THIS_RIG:
            words = [sys.executable, "-c", _START, AGENT_VERB]
        else:
            words = ssh.command(self.name, ssh.script([AGENT_VERB], in_same_folder=True))
        self._process = subprocess.Popen(
            words,
            bufsize=-1,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._said,
            preexec_fn=_shield,
        )
        if self.submitted:
            self.ask("resume", arguments=self._greeting["arguments"], job_id=self.job["id"])
        else:
            self.facts = self.ask("hello", **self._greeting)

    @property
    def connected(self) -> bool:
        return self._process is not None

    def ask(self, question: str, **arguments: object) -> Any:
        """Calls a method of the agent. Raises NoDaemon where the rig or its daemon is out of reach."""
        if (process := self._process) is None:
            raise ssh.failure(self.name, None)
        assert process.stdin and process.stdout
        with suppress(OSError):
            process.stdin.write(json.dumps([question, arguments]).encode() + b"\n")
            process.stdin.flush()
        for line in process.stdout:
            if line.startswith(ANSWER_PREFIX.encode()) and line.endswith(b"\n"):
                answer = json.loads(line[len(ANSWER_PREFIX) :])
                if "error" not in answer:
                    return answer["result"]
                kind = getattr(errors, answer["error"], RigError)
                raise kind(f"on {self.name}: {answer['cause']}", answer["advice"])
        raise self._failure(process.wait())

    def _failure(self, code: int) -> RigError:
        self.close()
        self._said.seek(0)
        lines = self._said.read().decode(errors="replace").strip().splitlines() or [""]
        if code == BadInput.exit_code and not self.submitted:
            cause = next((line for line in lines if line.startswith("rigctl: ")), lines[-1])
            return BadInput(f"on {self.name}: {cause.removeprefix('rigctl: ')}")
        return ssh.failure(self.name, code, lines[-1].removeprefix("ssh: ")[:200])

    def submit(self, changes: "records.Request") -> None:
        self.job = self.ask("submit", changes=changes)
        self.submitted = True

    def post(self, action: str, **body: object) -> "records.JobAnswer":
        job: records.JobAnswer = self.ask("post", action=action, body=body or None)
        self.job = job
        return job

    def reserve(self, seconds: float) -> "records.Offer | None":
        """Keeps the part in line for so long, and returns its offer once it has cards."""
        reserved: records.Reserved = self.ask("post", action="reserve", body={"seconds": seconds})
        self.job = reserved
        return reserved["offer"]

    def cancel(self, ctrl_c: bool) -> None:
        with suppress(NoDaemon):
            if self.submitted and self.job["exit_code"] is None:
                self.post("cancel", ctrl_c=ctrl_c)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError, subprocess.TimeoutExpired):
                process.communicate(timeout=3)
            process.kill()
