"""The main job from start to end, typed as a user would, on a simulated rig in a temporary folder."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rigd.cli import attach, power, run, status
from rigd.client import Client
from rigd.errors import NoDaemon, RigError
from rigd.options import Parser

EXAMPLE = Path(__file__).parent.parent / "data" / "train.py"
START_DEADLINE_S = 30
TRAINING = ["--steps", "20", "--log-every", "2"]


def main(arguments: list[str]) -> int:
    description = (
        "Caps four simulated cards and trains a small language model on them. It leaves nothing behind."
    )
    Parser("rigctl demo", description).parse_args(arguments)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))  # and so clean up
    # A socket's path is short, and TMPDIR need not be.
    parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="rigd-demo-", dir=parent) as folder,
        _daemon(Path(folder)) as socket,
    ):
        shutil.copy(EXAMPLE, folder)
        os.chdir(folder)
        os.environ.pop("RIGD_ACCUM", None)
        print(
            "A SIMULATED rig: four RTX 3090s on x4 risers. The daemon and the job are real. The job runs on"
        )
        print("the CPU, and the links are slowed to match, so every figure below is simulated.")
        hidden = ["--socket", socket]
        for verb, words, extra in (
            (status, [], hidden),
            (power, ["set", "240"], hidden),
            (run, ["train.py", "--gpus", "all", "--", *TRAINING], [*hidden, "--python", sys.executable]),
        ):
            print(f"\n$ rigctl {shlex.join([verb.__name__.rpartition('.')[2], *words])}", flush=True)
            code = int(verb.main([*extra, *words]))
            sys.stdout.flush()
            if code:
                return code
    print("\nThe simulated rig is gone again. The README has the steps for a real one.")
    return 0


@contextmanager
def _daemon(folder: Path) -> Iterator[str]:
    socket, log_file, config_file = str(folder / "rigd.sock"), folder / "rigd.log", folder / "rigd.toml"
    config_file.write_text("[jobs]\ncancel_grace_s = 5\n[bench]\nauto = false\n")
    options = [
        "--sim",
        "demo",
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
            for job in client.call("GET", "jobs", ended=0)["jobs"]:
                attach.until_ended(client, client.call("POST", f"jobs/{job['id']}/cancel"))
        daemon.terminate()
        daemon.wait()


def _answers(client: Client) -> bool:
    with suppress(NoDaemon):
        return bool(client.call("GET", "status"))
    return False
