"""rigd.train's prediction against what it measures, over a link that the kernel slows down.

    .venv/bin/python benchmarks/shaped_link.py

Real DDP over gloo in a network namespace of its own, with no simulator. Compute is a sleep, so that
two cores are no bottleneck. Needs unshare, and ip and tc from iproute2.
"""

import itertools
import os
import re
import subprocess
import sys
import time
from typing import Any

RANKS = 2
RATES_MB_PER_S = (200, 50)  # of the loopback device, which all ranks share
PARAMETERS = 1_000_000
FORWARD_S, BACKWARD_S = 0.03, 0.06
MICRO_BATCH = 8
STEPS = 10


def train() -> None:
    import torch

    import rigd.train

    class Work(torch.autograd.Function):
        @staticmethod
        def forward(_context: Any, weights: torch.Tensor) -> torch.Tensor:
            time.sleep(FORWARD_S)
            return weights[0].clone()

        @staticmethod
        def backward(_context: Any, *gradients: torch.Tensor) -> torch.Tensor:
            time.sleep(BACKWARD_S)
            return gradients[0].expand(PARAMETERS)

    model = torch.nn.ParameterList([torch.zeros(PARAMETERS)])
    work: Any = Work.apply
    loop = rigd.train.Loop(model, lambda _batch: work(model[0]), max_accum=64)
    for step in loop.steps(itertools.repeat(torch.zeros(MICRO_BATCH))):
        if step.number == STEPS:
            break


def run(rate_mb_per_s: int, accum: str) -> str:
    bucket = f"tbf rate {rate_mb_per_s}mbps burst 128k latency 1s"
    shape = f"ip link set lo up mtu 9000 && tc qdisc add dev lo root {bucket}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", __file__, "train"]
    result = subprocess.run(
        ["unshare", "-rn", "sh", "-c", f'{shape} && exec "$@"', "sh", *torchrun],
        env={**os.environ, "RIGD_ACCUM": accum, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    found = re.search(r"(k = \d+).*Measured over \d+ steps: (.*)", result.stdout, re.DOTALL)
    if result.returncode or not found:
        sys.exit(result.stdout + result.stderr)
    return f"{rate_mb_per_s:>4} MB/s, {accum:>4}: {found[1]}, {found[2].strip()}"


if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        train()
    else:
        for rate, setting in itertools.product(RATES_MB_PER_S, ("off", "auto")):
            print(run(rate, setting), flush=True)
