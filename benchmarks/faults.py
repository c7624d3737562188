"""How soon each fault is blamed on the right card of the simulated rack26, and what a flooded log costs.

.venv/bin/python benchmarks/faults.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rigd.client import Client
from rigd.errors import NoDaemon
from rigd.sim.hardware import Hardware

CARD = "0000:43:00.0"
GIVE_UP_S = 30
FLOOD_S = 30
# The fault, its value, and the check that has to name it.
OF_CARD = (
    ("link", "gen4 x1", "link"),
    ("link", "gen1 x4", "link"),
    ("aer", "5", "aer"),
    ("aer-log", "5", "aer"),
    ("replays", "5", "replays"),
    ("aer-fatal", None, "aer"),
    ("xid", "79", "fatal_xid"),
    ("lost", None, "lost"),
    ("unknown", None, "lost"),
    ("hung", None, "unresponsive"),
    ("missing", None, "missing"),
    ("bar", None, "bar"),
    ("thermal", None, "thermal"),
    ("brake", None, "power_brake"),
    ("given-up", None, "given_up"),
    ("dpc", None, "given_up"),
    ("iommu", None, "iommu"),
    ("open-module", None, "driver"),
    ("stuck", None, "clock"),
)
OF_HOST = (
    ("mismatch", None, "driver"),
    ("shm", None, "shm"),
    ("reboot", None, "reboot"),
    ("stall", None, "driver"),
)


@contextmanager
def daemon() -> Iterator[tuple[Client, psutil.Process, Hardware]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rigd.toml").write_text("[bench]\nauto = false\n")
        options = ["--sim", "rack26", "--config", "rigd.toml", "--state-dir", "state", "--socket", "socket"]
        command = [sys.executable, "-m", "rigd.daemon", *options]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
            try:
                client, status = Client(f"{folder}/socket"), None
                while status is None and process.poll() is None:
                    time.sleep(0.1)
                    with suppress(NoDaemon):
                        status = client.call("GET", "status")
                yield client, psutil.Process(process.pid), Hardware(f"{folder}/state/sim")
            finally:
                process.terminate()


def time_to_blame(fault: str, value: str | None, check: str, gpus: list[str]) -> str:
    with daemon() as (client, process, hardware):
        hardware.attach(next(board for board in hardware.boards if board.bus_id == CARD), process.pid, 8000)
        started = time.monotonic()
        client.call("POST", "sim", {"fault": fault, "gpus": ",".join(gpus) or None, "value": value})
        while (took_s := time.monotonic() - started) < GIVE_UP_S:
            found = [f for f in client.call("GET", "health")["findings"] if f["severity"] != "info"]
            if [(finding["check"], finding["gpus"]) for finding in found] == [(check, gpus)]:
                return f"{took_s:4.1f} s"
            time.sleep(0.05)
    return "MISSED"


def flood() -> None:
    with daemon() as (client, process, _):
        for name in ("quiet", "flooded", "flooded, later"):
            if name == "flooded":
                client.call("POST", "sim", {"fault": "aer", "gpus": CARD, "value": "10000"})
            cpu_s, until, times_ms = sum(process.cpu_times()[:2]), time.monotonic() + FLOOD_S, []
            while (started := time.monotonic()) < until:
                client.call("GET", "status")
                times_ms.append((time.monotonic() - started) * 1000)
                time.sleep(0.23)
            events = len(client.call("GET", "events")["events"])
            print(
                f"{name:15} status {statistics.median(times_ms):.0f} ms, at worst {max(times_ms):.0f} ms; "
                f"{(sum(process.cpu_times()[:2]) - cpu_s) / FLOOD_S:.0%} of a core; "
                f"{process.memory_info().rss / 1e6:.1f} MB; {events} events"
            )


if __name__ == "__main__":
    print("SIMULATED")
    for cases, cards in ((OF_CARD, [CARD]), (OF_HOST, [])):
        for fault, value, check in cases:
            print(f"{fault} {value or ''}".ljust(15), time_to_blame(fault, value, check, cards), flush=True)
    flood()
