"""Says where it stands among the ranks. Its argument picks what happens then."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

SETTLE_S = 0.3  # gloo's threads finish with a collective a moment after it returns, and abort during an exit.

dist.init_process_group("gloo")
rank, size, how = dist.get_rank(), dist.get_world_size(), sys.argv[1]
total = torch.tensor([rank + 1.0])
dist.all_reduce(total)
place = " ".join(os.environ[name] for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"))
print(f"rank {rank} of {size}: {place}, sum {total.item():.0f}, cards {os.environ['CUDA_VISIBLE_DEVICES']}.")
first_attempt = os.environ["RIGD_ATTEMPT"] == "1"
if how == "fail" and first_attempt and rank == size - 1:
    time.sleep(SETTLE_S)
    sys.exit(7)
while how == "last" and first_attempt and not Path("go").exists():
    dist.all_reduce(total)
    time.sleep(0.1)
dist.barrier()
time.sleep(SETTLE_S)
