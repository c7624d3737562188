"""Trains two layers that are split as its argument says. STEP:MIB allocates that much from a step on."""

import sys

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel

how = sys.argv[1]
grows_at, more_mib = map(int, (sys.argv[2:] or ["0:0"])[0].split(":"))
dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256), torch.nn.Tanh())
if how in ("fsdp2", "lean"):
    lean = {"reshard_after_forward": False, "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16)}
    for module in (*model[:2], model):
        fsdp.fully_shard(module, mesh=mesh, **lean if how == "lean" else {})
elif how == "fsdp1":
    policy = fsdp.wrap.ModuleWrapPolicy([torch.nn.Linear])
    model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
elif how == "tensor":
    parallel.parallelize_module(
        model, mesh, {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    )
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if how == "zero":
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
for step in range(50 if how == "zero" else 20):  # The tuner may time each of its settings for six steps.
    if step == grows_at:
        ballast = torch.empty(more_mib * 2**20, dtype=torch.uint8)
    for _ in range(2):
        model(torch.randn(64, 256)).float().square().mean().backward()
        for parameter in model.parameters() if how == "manual" else ():
            dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
