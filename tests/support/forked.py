"""Starts Python programs as forks of a process that has imported their libraries. See forkserver.py."""

import atexit
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

_TORCH = "import torch, torch._dynamo, torch.distributed.run"  # Every optimizer imports torch._dynamo.
PRELOADS = {
    None: "",
    "torch": _TORCH,
    "accelerate": f"{_TORCH}, accelerate",
    "transformers": f"{_TORCH}; from transformers import Trainer",
    "lightning": f"{_TORCH}, lightning",
}
_RIGD = Path(sys.executable).with_name("rigd")
_MOVE_DATE = """import time
true_time = time.time
time.time = lambda: true_time() + {}
from rigd.daemon.main import main
main()"""

preload: str | None = None  # A key of PRELOADS. The `preload` mark sets it for one test.
server_pids: set[int] = set()


@functools.cache
def _server(preloaded: str | None) -> socket.socket:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RIGD_", "PYTHONPATH"))}
    # CUDA does not survive a fork, and aiohttp would load the system's certificates.
    env |= {"CUDA_VISIBLE_DEVICES": "", "SSL_CERT_FILE": os.devnull}
    imports = f"import rigd.daemon.main, rigd.host.nvml, rigd.sim.nvml; {PRELOADS[preloaded]}"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-u", Path(__file__).with_name("forkserver.py"), str(theirs.fileno()), imports],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    server_pids.add(process.pid)
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


class Process:
    """A forked program, with as much of Popen's interface as its users need."""

    def __init__(
        self, command: Sequence[object], cwd: object, env: Mapping[str, str], out: IO[str], err: IO[str]
    ) -> None:
        request = json.dumps({"args": list(map(str, command)), "cwd": str(cwd), "env": dict(env)})
        status, theirs = os.pipe()
        socket.send_fds(_server(preload), [request.encode()], [out.fileno(), err.fileno(), theirs])
        os.close(theirs)
        self._status = open(status, "rb", buffering=0)  # noqa: SIM115 (it is closed when the program ends)
        self._code: int | None = None
        self.pid = int(self._status.readline())

    def poll(self, timeout_s: float = 0) -> int | None:
        if self._code is None and select.select([self._status], [], [], timeout_s)[0]:
            with self._status:
                self._code = int(self._status.readline())
        return self._code

    def wait(self, timeout_s: float) -> int:
        if (code := self.poll(timeout_s)) is None:
            raise TimeoutError(f"process {self.pid} is still running after {timeout_s} s")
        return code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


class Daemon(Process):
    def __init__(
        self,
        arguments: Sequence[object],
        cwd: Path,
        env: Mapping[str, str],
        log: Path,
        date_moved_s: float = 0,
    ) -> None:
        program = [sys.executable, "-c", _MOVE_DATE.format(date_moved_s)] if date_moved_s else [_RIGD]
        with log.open("a") as file:
            super().__init__([*program, *arguments], cwd, env, file, file)


def run(
    command: Sequence[object], cwd: object, env: Mapping[str, str], timeout_s: float
) -> "subprocess.CompletedProcess[str]":
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = Process(command, cwd, env, out, err)
        try:
            code = process.wait(timeout_s)
        finally:
            process.kill()
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(list(map(str, command)), code, out.read(), err.read())
