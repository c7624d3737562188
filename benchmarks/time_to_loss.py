"""How soon the example's model reaches a validation loss: under torchrun, and under rigd with larger batches.

    .venv/bin/python benchmarks/time_to_loss.py

Two ranks train for real on the CPU, with the learning rate unchanged, over a link on which an all-reduce
takes three times a micro-batch. The clock runs from the first step, and stops for validation.
"""

import itertools
import json
import os
import runpy
import sys
import time
from pathlib import Path

import shaped

HERE = Path(__file__).absolute()
RANKS, SEEDS, ACCUMS = 2, (0, 1, 2), (2, 4, 8, 16)
TARGET_LOSSES = (2.6, 2.3)
GIVE_UP_S = 45
VALIDATE_EVERY = 3  # The updates between two validations.


def train(task: str) -> None:
    os.environ.pop("RIGD_SIM_DIR", None)
    import torch
    import torch.distributed as dist

    example = runpy.run_path(str(HERE.parent.parent / "examples/train.py"))
    settings = example["ON_CPU"]
    training, validation = example["load_pieces"](None, settings["context"])
    dist.init_process_group("gloo")

    def loss(model: torch.nn.Module, pieces: torch.Tensor) -> torch.Tensor:
        logits = model(pieces[:, :-1].long())
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), pieces[:, 1:].long().flatten())

    for seed in SEEDS:
        torch.manual_seed(seed)
        net = example["ByteGPT"](settings["width"], settings["layers"], settings["context"])
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.AdamW(net.parameters(), lr=settings["lr"], betas=(0.9, 0.95))
        order = torch.Generator().manual_seed(seed * RANKS + dist.get_rank())
        updates, started = 0, time.perf_counter()
        reached_s: list[float] = []
        for step in itertools.count(1):
            loss(
                model, training[torch.randint(len(training), (settings["micro_batch"],), generator=order)]
            ).backward()
            updated = net.head.weight.grad is not None
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            updates += updated
            seconds = time.perf_counter() - started
            if task == "pace" and step == 20:
                break
            if task != "pace" and updated and updates % VALIDATE_EVERY == 0:
                with torch.no_grad():
                    now = float(loss(net, validation[::2]))
                reached_s += [seconds for target in TARGET_LOSSES[len(reached_s) :] if now <= target]
                done = torch.tensor(float(len(reached_s) == len(TARGET_LOSSES) or seconds > GIVE_UP_S))
                dist.broadcast(done, 0)
                if done:
                    break
                started = time.perf_counter() - seconds
        if dist.get_rank() == 0:
            size_bytes = sum(4 * parameter.numel() for parameter in net.parameters())
            print(
                json.dumps(
                    {"seconds": seconds, "updates": updates, "bytes": size_bytes, "reached_s": reached_s}
                ),
                flush=True,
            )
    dist.barrier()
    time.sleep(0.3)


def main() -> None:
    pace = shaped.torchrun(HERE, RANKS, "pace")[-1]
    micro_s = pace["seconds"] / pace["updates"]
    shaped.shape(2 * (RANKS - 1) * pace["bytes"] / (3 * micro_s))
    print(f"A micro-batch takes {micro_s * 1000:.0f} ms. Seconds to each of {TARGET_LOSSES}, by seed:")
    for accum in (1, *ACCUMS):
        runs = (
            shaped.rigctl(HERE, RANKS, "run", f"--accum {accum}")[0]
            if accum > 1
            else shaped.torchrun(HERE, RANKS, "run")
        )
        each = ", ".join(" / ".join(f"{each_s:.1f}" for each_s in run["reached_s"]) for run in runs)
        print(f"{f'--accum {accum}' if accum > 1 else 'torchrun'}: {each}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1])
    else:
        with shaped.rig():
            main()
