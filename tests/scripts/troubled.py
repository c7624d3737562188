"""A DDP loop of 30 steps that meets the trouble named by its argument, mostly in rank 1 at step 13."""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, BAD_STEP = 30, 13
trouble, checkpoint = sys.argv[1], Path("checkpoint")


def read_shard():
    time.sleep(600)


def decode_image():
    ctypes.PyDLL(None).sleep(600)  # PyDLL keeps the GIL.


def prepare_data():
    time.sleep(600)


def be_killed_for_memory():
    time.sleep(1)
    sizes = "total-vm:41000000kB, anon-rss:30000000kB, file-rss:4kB, shmem-rss:1457280kB"
    with open(os.environ["KERNEL_LOG"], "a") as log:
        log.write(f"[ 9.5] Out of memory: Killed process {os.getpid()} (python) {sizes}, UID:0\n")
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_card_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


TROUBLES = {
    "hang": read_shard,
    "freeze": decode_image,
    "raise": run_out_of_card_memory,
    "exit": lambda: sys.exit(3),
    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "host-oom": be_killed_for_memory,
}


def main(*spawned):
    place = {"rank": spawned[0], "world_size": 2} if spawned else {}
    dist.init_process_group(
        "gloo", timeout=timedelta(seconds=int(os.environ.get("TIMEOUT_S", "600"))), **place
    )
    rank, model = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if trouble == "prepare":
        rank or prepare_data()
        dist.barrier()
    first = int(checkpoint.read_text()) if checkpoint.exists() else 0
    for step in range(first + 1, STEPS + 1):
        is_bad = rank == 1 and step == BAD_STEP and not first
        if is_bad and trouble in TROUBLES:
            TROUBLES[trouble]()
        if is_bad and trouble.startswith("uneven"):
            break
        loss = model(torch.ones(8)).square().sum() * (torch.nan if is_bad and trouble == "nan" else 1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 10 and rank == 0:
            checkpoint.write_text("10")
    if trouble == "uneven-waits":
        dist.new_group()
    print("finished from step", first, flush=True)


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2) if "spawn" in sys.argv else main()
