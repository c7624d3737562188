"""How soon an unedited script reaches a loss with CUDA and NCCL, under torchrun and with --fast.

    .venv/bin/python benchmarks/on_one_card.py [--seeds N]

It needs a running daemon with one idle card. Two ranks share that card, and NCCL's sockets over the loopback
device are their slow link. The clock is that of time_to_loss.py.
"""

import argparse

import shaped
from time_to_loss import RANKS, Run, Workload, report

WORKLOAD = Workload("shared_card", 240, 1e-3, 12, 1)


def with_fast(seed: int) -> Run:
    command = ["torchrun", f"--nproc-per-node={RANKS}", str(WORKLOAD.script)]
    (run,), job = shaped.run_job(
        "--gpus", "1", "--fast", "--", *command, *WORKLOAD.arguments(seed, "").split()
    )
    print(*job["plan"]["reasons"][-1:], *job["advice"], sep="\n", flush=True)
    return {**run, "plan": job["plan"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=3)
    trials = [
        {"torchrun": WORKLOAD.under_torchrun(seed), "--fast": with_fast(seed)}
        for seed in range(parser.parse_args().seeds)
    ]
    report(WORKLOAD, trials, "torchrun", "torchrun")


if __name__ == "__main__":
    main()
