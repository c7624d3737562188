"""A network namespace whose loopback device the kernel slows down, and a daemon and torchrun in it.

The cards are simulated, but the scripts cut themselves off from that, so every delay is the kernel's.
Needs unshare, and ip and tc from iproute2.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BIN = Path(sys.executable).parent
CARDS = 8  # Several jobs of two ranks take turns.
INSIDE = "RIGD_BENCHMARK_NAMESPACE"


def shape(rate_bytes_per_s: float | None) -> None:
    """Limits the loopback device's rate, which all ranks share in both directions. None lifts the limit."""
    bucket = (
        f"tbf rate {rate_bytes_per_s:.0f}bps burst 32k latency 1s"
        if rate_bytes_per_s
        else "pfifo limit 10000"
    )
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *bucket.split()], check=True)


@contextmanager
def rig() -> Iterator[None]:
    """Its cards have no NUMA node, so that no job is pinned to a part of the CPUs."""
    if INSIDE not in os.environ:
        os.execvpe("unshare", ["unshare", "-rn", sys.executable, *sys.argv], {**os.environ, INSIDE: "1"})
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "9000"], check=True)
    card = '[[card]]\nbus_id = "0{}:00.0"\nmodel = "RTX 3090"\nlink = "gen4 x4"\n'
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        print(*(card.format(number + 1) for number in range(CARDS)), file=file, flush=True)
        with daemon("--sim", file.name):
            yield


@contextmanager
def daemon(*rig_options: str) -> Iterator[None]:
    """Runs a daemon of its own in a temporary folder, and points rigctl at it. It changes no card's limit."""
    with tempfile.TemporaryDirectory(prefix="rigd-shaped-") as folder:
        os.chdir(folder)
        os.environ.update(
            RIGD_SOCKET=f"{folder}/sock", GLOO_SOCKET_IFNAME="lo", PATH=f"{BIN}:{os.environ['PATH']}"
        )
        Path("rigd.toml").write_text("[bench]\nauto = false\n")
        options = [*rig_options, "--config", "rigd.toml", "--state-dir", "state", "--socket", "sock"]
        with subprocess.Popen(["rigd", *options], stderr=subprocess.DEVNULL) as process:
            try:
                while subprocess.run(["rigctl", "status"], capture_output=True).returncode:
                    time.sleep(0.2)
                yield
            finally:
                process.terminate()


def _printed(done: "subprocess.CompletedProcess[str]", output: str) -> list[Any]:
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"')]


def torchrun(script: Path, ranks: int, arguments: str = "") -> list[Any]:
    """Runs a script under torchrun, and returns the lines of JSON that rank 0 printed."""
    command = ["torchrun", f"--nproc-per-node={ranks}", str(script), *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    return _printed(done, done.stdout)


def rigctl(script: Path, ranks: int, arguments: str = "", options: str = "") -> tuple[list[Any], Any]:
    """Runs a script under rigd, and returns the lines of JSON that rank 0 printed and the job's record."""
    return run_job(str(script), "--gpus", str(ranks), *options.split(), "--", *arguments.split())


def run_job(*words: str) -> tuple[list[Any], Any]:
    done = subprocess.run(["rigctl", "run", "--json", *words], capture_output=True, text=True)
    return _printed(done, done.stderr), json.loads(done.stdout)


def plan(script: Path, ranks: int, arguments: str, options: str) -> Any:
    command = ["rigctl", "plan", str(script), "--gpus", str(ranks), "--json", *options.split(), "--"]
    return json.loads(subprocess.run([*command, *arguments.split()], capture_output=True, check=True).stdout)
