"""FSDP2 through the real Trainer on a card: its step, its loss and its peak memory, with and without --fast.

    .venv/bin/python benchmarks/sharded_on_one_card.py

Two ranks share the card, as in on_one_card.py.
"""

from pathlib import Path

import shaped
from on_one_card import mps

SCRIPT = Path(__file__).absolute().parent / "workloads" / "sharded_trainer.py"
WAYS = ("torchrun", "--fast --compress off", "--fast", "--fast --keep-gathered 0")


def main() -> None:
    with shaped.daemon():
        for way in WAYS:
            with mps():
                if way == "torchrun":
                    (plain,), reasons = shaped.torchrun(SCRIPT, 2), []
                    run = plain
                else:
                    command = ("torchrun", "--nproc-per-node=2", str(SCRIPT))
                    (run,), job = shaped.run_job("--gpus", "1", *way.split(), "--", *command)
                    reasons = [*job["plan"]["reasons"], *job["advice"]]
            print(
                f"{way}: a step {run['step_s'] * 1000:.0f} ms ({plain['step_s'] / run['step_s']:.2f} x), "
                f"mean loss {run['loss']:.4f}, peak memory {run['peak_bytes'] / 2**30:.2f} GiB",
                *reasons,
                sep="\n    ",
                flush=True,
            )


if __name__ == "__main__":
    main()
