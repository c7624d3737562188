"""An ordinary DDP script that knows nothing of rigd: rigctl run examples/ddp.py --gpus all --accum auto"""

import os
import time

import torch
import torch.distributed as dist

on_cards = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_cards else torch.device("cpu")
if on_cards:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_cards else "gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(120):
    inputs = torch.randn(64, 64, device=device)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

if dist.get_rank() == 0:
    print(f"loss {loss.item():.6f}, over {dist.get_backend()}")
dist.barrier()
time.sleep(0.3)  # gloo's threads finish with a collective a moment after it returns
dist.destroy_process_group()
