"""A small DDP script that prints its weights. `main` is also what the scripts that spawn their ranks call."""

import os
import sys
import time

import torch
import torch.distributed as dist


def train():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    k = int(os.environ.get("BY_HAND", 1))
    for step in range(1, 13):
        ((model(torch.randn(4, 8)) - 1).square().mean() / k).backward()
        if step % k == 0:
            optimizer.step()
            optimizer.zero_grad()
    sys.stdout.write(f"rank {dist.get_rank()} of {dist.get_world_size()}: {model.module.weight.sum():.5f}\n")
    dist.barrier()
    time.sleep(0.3)  # gloo's threads finish with a collective a moment after it returns


def main(rank=-1, size=-1):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    train()


if __name__ == "__main__":
    main()
