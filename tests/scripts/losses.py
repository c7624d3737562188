"""Trains for 12 steps in the way that its argument names, and prints the last step's true mean loss."""

import sys
import time

import torch
import torch.distributed as dist
from tqdm import tqdm

STEPS, PASSES = 12, 4
style = sys.argv[1]
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-30, enabled=style == "scaled")
bar = tqdm(total=STEPS * PASSES, mininterval=0, disable=dist.get_rank() > 0)
for _ in range(STEPS):
    total = torch.zeros(())
    for _ in range(PASSES):
        loss = model(torch.randn(8)).square().sum() + 5
        total += loss.detach()
        scaler.scale(loss if style == "undivided" else loss / PASSES).backward()
        bar.update()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    time.sleep(float(sys.argv[2]) if sys.argv[2:] else 0)
dist.all_reduce(total)
print(f"\ntrue loss {total.item() / PASSES / dist.get_world_size()} at scale {scaler.get_scale()}")
