"""How near `rigctl power tune` comes to the least energy, on simulated cards with 2% noise.

    .venv/bin/python benchmarks/tune_accuracy.py [RUNS]

Real commands, a real daemon and a real torch script, with the default settings. Each run takes about two
minutes, and needs a core to itself.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rigd.sim import curves

BIN = Path(sys.executable).parent
STEP_S = 0.1  # at the default limit
CARD = '[[card]]\nbus_id = "01:00.0"\nmodel = "RTX 3090"\nlink = "gen4 x4"\nnoise = 0.02\ncurve = "{}"\n'


def train() -> None:
    import torch

    weights = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.001)
    while True:
        until = time.thread_time() + STEP_S
        while time.thread_time() < until:
            pass
        weights.sum().backward()
        optimizer.step()


def tune(curve: str, folder: Path) -> str:
    (folder / "rig.toml").write_text(CARD.format(curve))
    (folder / "rigd.toml").write_text("[bench]\nauto = false\n")
    socket = ["--socket", str(folder / "socket")]
    options = ["--sim", "rig.toml", "--config", "rigd.toml", "--state-dir", "state", *socket]
    with subprocess.Popen([BIN / "rigd", *options], cwd=folder, stderr=subprocess.PIPE) as daemon:
        try:
            assert daemon.stderr and b"serving" in daemon.stderr.readline()
            command = [str(BIN / "rigctl"), "power", "tune", __file__, "--json", "--python", sys.executable]
            result = subprocess.run([*command, *socket, "--", "train"], capture_output=True, check=True)
        finally:
            daemon.terminate()
    job = json.loads(result.stdout)
    best_w, lowest_w = (job["tuning"][key]["limit_w"] for key in ("least_energy", "lowest_within_slowdown"))

    def step_j(limit_w: float) -> float:
        return limit_w / curves.speed(curve, limit_w / curves.DEFAULT_W)

    excess = step_j(best_w) / min(map(step_j, range(100, 351))) - 1
    slowdown = 1 / curves.speed(curve, lowest_w / curves.DEFAULT_W) - 1
    return (
        f"SIMULATED {curve:4}: least energy at {best_w:g} W, {excess:.1%} above the best; "
        f"within 5% at {lowest_w:g} W, truly {slowdown:.1%} slower; "
        f"{len(job['tuning']['points'])} points in {job['ended_unix_s'] - job['started_unix_s']:.0f} s"
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        train()
    for name in [*curves.STEP_MS] * int(sys.argv[1] if sys.argv[1:] else 3):
        with tempfile.TemporaryDirectory() as temporary:
            print(tune(name, Path(temporary)), flush=True)
