"""The far end of `--hosts`: it answers the leading rigctl in lines of JSON, as the user that ssh let in."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from rigd.cli.hosts import network
from rigd.cli.jobs import jobargs, preflight, submit
from rigd.client import Client
from rigd.client.rows import Record
from rigd.errors import RigError
from rigd.version import VERSION

MARK = "rigd-agent: "  # a shell's start-up files may print too
# These describe the caller's login or machine, and would mislead on another.
_LOCAL_ONLY = re.compile(r"(SSH|XDG|DBUS)_.*|DISPLAY|RIGD_SOCKET|HOSTNAME|TMPDIR|OLDPWD|.*_SOCKET_IFNAME")


class Agent:
    def __init__(self) -> None:
        self._client = Client()
        self._request: Record = {}
        self._job_id: int | None = None

    def resume(self, arguments: list[str], job_id: int) -> None:
        options = jobargs.own_options(jobargs.parser_for("run", "", ""), arguments)
        self._client, self._job_id = Client(options.socket), job_id

    def hello(self, arguments: list[str], gpus: str | None, env: dict[str, str]) -> Record:
        """Checks all that `run` would check on this rig."""
        asked = jobargs.parse(jobargs.parser_for("run", "", ""), arguments)
        self._client = Client(asked.options.socket)
        asked.request["gpus"] = gpus or asked.request["gpus"]
        status = self._client.call("GET", "status")
        warnings = submit.check(asked, lambda: status) if asked.request["command"] else []
        carried = {name: value for name, value in env.items() if not _LOCAL_ONLY.fullmatch(name)}
        self._request = submit.in_context(asked)
        self._request["env"] = carried | self._request["env"]
        python, folder = asked.request["python"], os.path.dirname(asked.request["script"] or "")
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

    def offer(self) -> Any:
        return self._client.call("POST", "plan/offer", self._request)

    def plan(self, seat: Record) -> Any:
        return self._client.call("POST", "plan/team", {"request": self._request, "seat": seat})

    def submit(self, hosts: list[str]) -> Any:
        job = self._client.call("POST", "jobs", {**self._request, "hosts": hosts})
        self._job_id = job["id"]
        return job

    def post(self, action: str, body: Record | None = None) -> Any:
        return self._client.call("POST", f"jobs/{self._job_id}/{action}", body)

    def poll(self, attempt: int, offset: int) -> Record:
        """The job is read first, so that its log is whole if it has ended."""
        job = self._client.call("GET", f"jobs/{self._job_id}")
        return {"job": job, "frames": list(self._client.frames(job["id"], attempt=attempt, offset=offset))}

    def withdraw(self) -> None:
        """A part that has started runs on without its leader. One that has not, never could."""
        with suppress(RigError):
            job = self._client.call("GET", f"jobs/{self._job_id}")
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
            print(f"\n{MARK}{json.dumps(answer)}", flush=True)
    finally:
        agent.withdraw()
    return 0
