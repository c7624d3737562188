"""A simulated rig in a temporary folder, with its own daemon, that leaves nothing behind."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rigd.base import paths
from rigd.cli.jobs import attach
from rigd.client import Client
from rigd.errors import NoDaemon, RigError

if TYPE_CHECKING:
    from rigd.client import records

EXAMPLE = Path(paths.PACKAGE, "data", "train.py")
START_DEADLINE_S = 30


@contextmanager
def throwaway_rig(name: str, config: str = "") -> Iterator[str]:
    """Yields the socket, and makes the rig's folder the current one. The example is there as train.py."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))  # Exiting this way cleans up.
    # A socket's path is short, and TMPDIR need not be.
    parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="rigd-demo-", dir=parent) as folder,
        _daemon(Path(folder), name, config) as socket,
    ):
        shutil.copy(EXAMPLE, folder)
        os.chdir(folder)
        os.environ.pop("RIGD_ACCUM", None)
        yield socket


@contextmanager
def _daemon(folder: Path, name: str, config: str) -> Iterator[str]:
    socket, log_file, config_file = str(folder / "rigd.sock"), folder / "rigd.log", folder / "rigd.toml"
    config_file.write_text(f"{config}\n[jobs]\ncancel_grace_s = 5\n[bench]\nauto = false\n")
    options = [
        "--sim",
        name,
        "--config",
        str(config_file),
        "--state-dir",
        str(folder / "state"),
        "--socket",
        socket,
    ]
    with log_file.open("wb") as log:
        # In a session of its own, Ctrl-C reaches the job through rigctl and not the daemon.
        daemon = subprocess.Popen(
            [sys.executable, "-m", "rigd.daemon", *options],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    client = Client(socket)
    try:
        deadline = time.monotonic() + START_DEADLINE_S
        while not _answers(client):
            if daemon.poll() is not None or time.monotonic() > deadline:
                raise RigError(
                    "the demo's daemon did not start.", " ".join(log_file.read_text().splitlines()[-2:])
                )
            time.sleep(0.05)
        yield socket
    finally:
        with suppress(NoDaemon):
            listed: records.JobList = client.call("GET", "jobs", ended=0)
            # The waiting ones are cancelled first, or they would start.
            jobs = sorted(listed["jobs"], key=lambda job: job["state"] == "running")
            for job in [client.call("POST", f"jobs/{job['id']}/cancel") for job in jobs]:
                attach.until_ended(client, job)
        daemon.terminate()
        daemon.wait()


def _answers(client: Client) -> bool:
    with suppress(NoDaemon):
        return bool(client.call("GET", "status"))
    return False
