"""The gain that --fast reports, against the script's own clock under torchrun and under rigd.

    .venv/bin/python benchmarks/reported_gain.py [two-models | SEED ...]

Two ranks train over gloo on a link that the kernel slows down. A seed is that of a generated test loop.
"""

import sys
from pathlib import Path

import shaped

SCRIPT = Path(__file__).absolute().parent / "workloads" / "odd_loop.py"
RATE_BYTES_PER_S = 30e6
ITERATIONS, CLOCKED = 60, 40  # The clock covers the last iterations, which are whole epochs of any loop.


def compare(loop: str) -> None:
    arguments = f"{loop} {ITERATIONS}"
    (plain,) = shaped.torchrun(SCRIPT, 2, arguments)
    (fast,), job = shaped.rigctl(SCRIPT, 2, arguments, "--fast")
    plain_s, fast_s = (run["ticks"][-1] - run["ticks"][-1 - CLOCKED] for run in (plain, fast))
    whole = (plain["ticks"][-1] - plain["ticks"][0]) / (fast["ticks"][-1] - fast["ticks"][0])
    reported, clocked = job["fast_speedup"], plain_s / fast_s
    claim = f"{reported:.2f} ({reported / clocked - 1:+.1%})" if reported else "nothing"
    print(f"{loop}: clocked {clocked:.2f}, reported {claim}; the whole run {whole:.2f}", flush=True)


if __name__ == "__main__":
    with shaped.rig():
        shaped.shape(RATE_BYTES_PER_S)
        for name in sys.argv[1:] or ["two-models", *map(str, range(10))]:
            compare(name)
