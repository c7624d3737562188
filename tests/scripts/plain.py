"""A DDP script as people write them, with cuda and nccl hard-coded. Its argument picks a variation."""

import os
import sys
import time

assert sys.argv[1] != "hang" or "torch" not in sys.modules  # That case is never a preloaded fork.

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

how, rank = sys.argv[1], int(os.environ["LOCAL_RANK"])


class Slow(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0.04 if rank else 0.02)
        if how == "hang" and step == 8:
            while rank and not os.path.exists("go"):
                time.sleep(0.1)  # stuck here
            raise ValueError("from the model")
        return super().forward(inputs)


assert torch.cuda.is_available()
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
model = Slow(256, 256).to(rank)
if how == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
elif how != "copies":
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(12):  # noqa: B007
    model(torch.randn(4, 256, device="cuda") + torch.ones(256).cuda(non_blocking=True)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.cuda.synchronize()
dist.barrier(device_ids=[rank])
print("finished", *sys.argv[2:])
dist.destroy_process_group()
