"""Predicted against measured step time on two rigs, over gloo on a cable that the kernel slows down.

.venv-integrations/bin/python benchmarks/across_rigs.py
"""

import json
import sys
from pathlib import Path

from support.tworigs import Lab, lab

WORKLOAD = Path(__file__).absolute().parent.parent / "tests" / "scripts" / "workload.py"
JOB = ("--hosts", "a,b", "--gpus", "all", "--json", "--max-accum", 64, "--efficiency", 0.9)


def step_s(rigs: Lab, *options: object) -> tuple[int, float, float]:
    """Returns k, the predicted step time, and the step time that the script itself measured."""
    if "{accum}" in options:
        rigs.rigctl("plan", WORKLOAD, "--measure", *JOB, *options)
    done = rigs.rigctl("run", WORKLOAD, *JOB, *options)
    if done.returncode:
        sys.exit(done.stderr)
    *_, seen = (json.loads(line) for line in done.stderr.splitlines() if line.startswith("{"))
    plan = json.loads(done.stdout)["plan"]
    return plan["accum"], plan["step_s"], seen["step_s"]


def main() -> None:
    sized = {
        "--accum auto": ("--accum", "auto", "--", "--updates", 4),
        "{accum}, by --measure": ("--", "--updates", 10, "--sync", "last", "--passes", "{accum}"),
        "--params and --step-ms": (
            "--accum",
            "auto",
            "--params",
            "1M",
            "--step-ms",
            60,
            "--",
            "--updates",
            4,
        ),
    }
    with lab(cards_a=2, cards_b=1) as rigs:
        for mbit_per_s in (200, 1000):
            rigs.shape(mbit_per_s * 1e6 / 8)
            for how, options in sized.items():
                accum, predicted_s, measured_s = step_s(rigs, *options)
                print(
                    f"{mbit_per_s} Mbit/s, {how}: k = {accum}, {predicted_s * 1000:.0f} ms predicted, "
                    f"{measured_s * 1000:.0f} measured ({predicted_s / measured_s - 1:+.1%})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
