"""The far end of `--hosts`: it answers the leading rigctl in lines of JSON, as the user that ssh let in."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from rigd.cli.hosts import network
from rigd.cli.jobs import jobargs, preflight, submit
from rigd.client import Client
from rigd.errors import RigError
from rigd.version import VERSION

if TYPE_CHECKING:
    from rigd.client import records

ANSWER_PREFIX = "rigd-agent: "  # It tells answers from what a shell's start-up files print.
# These describe the caller's login or machine, and would mislead on another.
_LOCAL_ONLY = re.compile(r"(SSH|XDG|DBUS)_.*|DISPLAY|RIGD_SOCKET|HOSTNAME|TMPDIR|OLDPWD|.*_SOCKET_IFNAME")


class Facts(TypedDict):
    """What the leader learns of a rig before anything is queued."""

    rigd: str
    torch: str | None
    script_digest: str | None
    identity: str
    interfaces: list[network.Interface]
    warnings: list[str]


class Polled(TypedDict):
    job: "records.JobAnswer"
    frames: "list[records.LogFrame]"


class Agent:
    def __init__(self) -> None:
        self._client = Client()
        self._request: records.Request = {}
        self._job_id: int | None = None

    def resume(self, arguments: list[str], job_id: int) -> None:
        options = jobargs.own_options(jobargs.parser_for("run", "", ""), arguments)
        self._client, self._job_id = Client(options.socket), job_id

    def hello(self, arguments: list[str], gpus: str | None, env: dict[str, str]) -> Facts:
        """Checks all that `run` would check on this rig."""
        for name in ("RIGD_ACCUM", "RIGD_FAST"):  # All parts have to sync alike, whatever each login sets.
            os.environ[name] = env.get(name, "")
        asked = jobargs.parse(jobargs.parser_for("run", "", ""), arguments)
        self._client = Client(asked.options.socket)
        asked.request["gpus"] = gpus or asked.request["gpus"]
        status: records.Status = self._client.call("GET", "status")
        warnings = submit.check(asked, lambda: submit.hardware_of(status)) if asked.request["command"] else []
        carried = {name: value for name, value in env.items() if not _LOCAL_ONLY.fullmatch(name)}
        self._request = submit.in_context(asked)
        self._request["env"] = carried | self._request["env"]
        python, folder = asked.request["python"] or "", os.path.dirname(asked.request["script"] or "")
        socket_file = os.stat(self._client.socket_path)
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return {
            "rigd": VERSION,
            "torch": preflight.require_torch(python, folder) if asked.request["command"] else None,
            "script_digest": asked.request["script_digest"],
            "identity": f"{boot_id} {socket_file.st_dev} {socket_file.st_ino}",
            "interfaces": network.interfaces(),
            "warnings": warnings,
        }

    def offer(self, hosts: list[str]) -> Any:
        return self._client.call("POST", "plan/offer", {**self._request, "hosts": hosts})

    def plan(self, seat: "records.Seat") -> Any:
        return self._client.call("POST", "plan/team", {"request": self._request, "seat": seat})

    def submit(self, changes: "records.Request") -> Any:
        job: records.JobAnswer = self._client.call("POST", "jobs", self._request | changes)
        self._job_id = job["id"]
        return job

    def post(self, action: str, body: dict[str, object] | None = None) -> Any:
        return self._client.call("POST", f"jobs/{self._job_id}/{action}", body)

    def poll(self, attempt: int, offset: int) -> Polled:
        """Returns the job and its new output. The job is read first, so an ended one has its whole log."""
        job: records.JobAnswer = self._client.call("GET", f"jobs/{self._job_id}")
        return {"job": job, "frames": list(self._client.frames(job["id"], attempt=attempt, offset=offset))}

    def withdraw(self) -> None:
        """Cancels a part that has not started, which cannot start without its leader. Others run on."""
        with suppress(RigError):
            job: records.JobAnswer = self._client.call("GET", f"jobs/{self._job_id}")
            if job["state"] == "queued" and not job["earlier"]:
                self.post("cancel")

    send_test_data = staticmethod(network.send_test_data)
    measure_rate = staticmethod(network.measure_rate_gb_per_s)
    free_port = staticmethod(network.free_port)


def main() -> int:
    agent = Agent()
    try:
        for line in sys.stdin:
            name, arguments = json.loads(line)
            try:
                answer = {"result": getattr(agent, name)(**arguments)}
            except RigError as error:
                answer = {"error": type(error).__name__, "cause": error.cause, "advice": error.advice}
            except OSError as error:
                answer = {"error": "RigError", "cause": f"{error}.", "advice": "Mend that on that rig."}
            print(f"\n{ANSWER_PREFIX}{json.dumps(answer)}", flush=True)
    finally:
        agent.withdraw()
    return 0
