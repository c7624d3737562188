"""A real daemon on 28 simulated cards, for the benchmarks of speed."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from rigd.client import Client
from rigd.errors import NoDaemon

BIN = Path(sys.executable).parent
CARDS = 28
_CARD = '[[card]]\nbus_id = "{:02x}:00.0"\nmodel = "RTX 4090"\nlink = "gen4 x4"\n'
_CONFIG = "[power]\nlimit = 240\n[bench]\nauto = false\n"
_CIRCUIT = '[[circuit]]\nname = "wall-{}"\nvolts = 230\namps = 16\ngpus = {}\n'


@dataclass
class Rack:
    folder: Path
    client: Client
    pid: int

    @property
    def env(self) -> dict[str, str]:
        return {**os.environ, "RIGD_SOCKET": self.client.socket_path}

    def peer(self, module: str, *arguments: str) -> list[str]:
        """Returns the command that runs another tool on the same cards."""
        return [sys.executable, "-m", "rigd.sim", str(self.folder / "state" / "sim"), module, *arguments]

    def submit(self, command: list[str], count: int = 1, **fields: object) -> int:
        sweep = {"n": list(map(str, range(count)))} if count > 1 else {}
        job = {"command": command, "launcher": "none", "cwd": str(self.folder), "env": dict(os.environ)}
        return int(self.client.call("POST", "jobs", {**job, "sweep": sweep, **fields})["id"])


@contextmanager
def rack(more_config: str = "", state_dir: Path | None = None) -> Iterator[Rack]:
    with tempfile.TemporaryDirectory(prefix="rigd-bench-") as name:
        folder, buses = Path(name), range(1, CARDS + 1)
        (folder / "rig.toml").write_text("".join(map(_CARD.format, buses)))
        circuits = (_CIRCUIT.format(n, [f"{bus:02x}:00.0" for bus in buses[n::4]]) for n in range(4))
        (folder / "rigd.toml").write_text(_CONFIG + more_config + "".join(circuits))
        options = [
            "--sim",
            "rig.toml",
            "--config",
            "rigd.toml",
            "--state-dir",
            str(state_dir or "state"),
            "--socket",
            "rigd.sock",
        ]
        client = Client(str(folder / "rigd.sock"))
        with (
            open(folder / "rigd.log", "w") as log,
            Popen([BIN / "rigd", *options], cwd=folder, stderr=log) as daemon,
        ):
            try:
                while daemon.poll() is None and not _answers(client):
                    time.sleep(0.05)
                yield Rack(folder, client, daemon.pid)
            finally:
                with suppress(NoDaemon):
                    jobs = client.call("GET", "jobs", ended=0)["jobs"]
                    client.call("POST", "jobs/cancel", {"ids": [job["id"] for job in jobs]})
                    for job in jobs:
                        client.call("GET", f"jobs/{job['id']}/wait")
                daemon.terminate()


def _answers(client: Client) -> bool:
    with suppress(NoDaemon):
        return bool(client.call("GET", "status"))
    return False
