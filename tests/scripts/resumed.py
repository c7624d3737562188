"""resumed.py loop|plain CHECKPOINT STEPS: trains on noisy data, from the checkpoint if there is one.

The checkpoints in tests/released were written by this script, so its arithmetic must not change.
"""

import json
import os
import sys

import torch
import torch.distributed as dist

kind, path, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.manual_seed(0)
net = torch.nn.Linear(256, 1, bias=False)
data = 1 + 30 * torch.randn(4000, 256)
optimizer = torch.optim.SGD(net.parameters(), lr=0.001, momentum=0.5)
# The releases did not scale the momentum with k. This keeps their arithmetic, to compare the weights.
optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(momentum=0.5, dampening=0))
seen = []


def with_loop():
    from rigd.train import Loop

    loop = Loop(net, lambda batch: net(batch).mean())
    loader = torch.utils.data.DataLoader(data, shuffle=True)
    loop.load(path, optimizer=optimizer)
    for step in loop.steps(loader):
        optimizer.step()
        seen.append([step.number, step.samples, net.weight.sum().item()])
        if len(seen) == steps:
            break
    loop.save(path, optimizer=optimizer)


def with_plain_ddp():
    dist.init_process_group("gloo")
    if os.path.exists(path):
        saved = torch.load(path, weights_only=True)
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    model = torch.nn.parallel.DistributedDataParallel(net)
    for batch in data[dist.get_rank() :: 2][:steps]:
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        seen.append([net.weight.sum().item()])
    if dist.get_rank() == 0:
        torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, path)


(with_loop if kind == "loop" else with_plain_ddp)()
if os.environ["RANK"] == "0":
    with open(f"{path}.json", "w") as file:
        json.dump(seen, file)
