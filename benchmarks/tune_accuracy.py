"""How near `rigctl power tune` comes to the least energy and to the slowdown asked, on simulated cards.

    .venv/bin/python benchmarks/tune_accuracy.py [RUNS]
    .venv/bin/python benchmarks/tune_accuracy.py synthetic

The first uses real commands, a real daemon and a real torch script, with the default settings and 2% noise.
Each run takes about two minutes, and needs a core to itself. The second feeds drawn step times to the same
sweep and picks, which is fast enough to count how often a pick is too slow.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from rigd.model.tuning import Point
from rigd.policy.power.energy import Span
from rigd.policy.power.tune import picks, sweep, window
from rigd.sim import curves

BIN = Path(sys.executable).parent
STEP_S = 0.1  # at the default limit
CARD = '[[card]]\nbus_id = "01:00.0"\nmodel = "RTX 3090"\nlink = "gen4 x4"\nnoise = 0.02\ncurve = "{}"\n'
SYNTHETIC_RUNS = 200
# Each has the slowdown asked, the noise of a step, and the steps at each cap.
CONDITIONS = ((0.05, 0.02, 50), (0.05, 0.02, 8), (0.05, 0.05, 50), (0.02, 0.02, 50), (0.15, 0.02, 50))
SHAPES: dict[str, Callable[[float], float]] = {  # the time of a step at each cap
    "amp": lambda limit_w: 1 / curves.speed("amp", limit_w / curves.DEFAULT_W),
    "fp32": lambda limit_w: 1 / curves.speed("fp32", limit_w / curves.DEFAULT_W),
    "knee": lambda limit_w: max(1, 240 / limit_w) ** 2,
    "gentle": lambda limit_w: limit_w**-0.4,
}
SWEEPS = (("amp", 350), ("amp", 480), ("fp32", 350), ("fp32", 480), ("knee", 350), ("gentle", 350))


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
    reported = job["tuning"]["lowest_within_slowdown"]["slowdown"]
    return (
        f"SIMULATED {curve:4}: least energy at {best_w:g} W, {excess:.1%} above the best; "
        f"within 5% at {lowest_w:g} W, reported {reported:.1%} and truly {slowdown:.1%} slower; "
        f"{len(job['tuning']['points'])} points in {job['ended_unix_s'] - job['started_unix_s']:.0f} s"
    )


def synthetic(shape: str, top_w: float, max_slowdown: float, noise: float, steps: int) -> str:
    time_s, generator = SHAPES[shape], random.Random(f"{shape} {top_w}")

    def measure(limit_w: float) -> Point:
        times_s = [time_s(limit_w) * generator.gauss(1, noise) for _ in range(steps)]
        draw_w = limit_w * fmean(generator.gauss(1, noise) for _ in range(4))
        spans = [Span(0, sum(times_s), draw_w * sum(times_s), None, None)]
        point = window.measure(limit_w, list(enumerate(accumulate(times_s, initial=0.0))), [spans], 0)
        assert point
        return point

    slowdowns, reported = [], []
    for _ in range(SYNTHETIC_RUNS):
        points = [measure(top_w)]
        while len(points) < len(caps_w := sweep.caps_w(points, 100, max_slowdown)):
            points.append(measure(caps_w[len(points)]))
        found = picks.choose(points, max_slowdown)
        assert found
        slowdowns.append(time_s(found[1].limit_w) / time_s(top_w) - 1)
        reported.append(found[1].slowdown)
    return (
        f"SIMULATED {max_slowdown:3.0%} asked, {noise:.0%} noise, {steps:2} steps, {shape:6} from {top_w} W: "
        f"{fmean(slowdown <= max_slowdown for slowdown in slowdowns):6.1%} within; "
        f"truly {fmean(slowdowns):.1%} slower on average and {max(slowdowns):.1%} at worst; "
        f"reported {fmean(reported):.1%}"
    )


def main() -> None:
    if sys.argv[1:] == ["train"]:
        train()
    elif sys.argv[1:] == ["synthetic"]:
        for condition in CONDITIONS:
            for shape, top_w in SWEEPS:
                print(synthetic(shape, top_w, *condition), flush=True)
    else:
        for name in [*curves.STEP_MS] * int(sys.argv[1] if sys.argv[1:] else 3):
            with tempfile.TemporaryDirectory() as temporary:
                print(tune(name, Path(temporary)), flush=True)


if __name__ == "__main__":
    main()
