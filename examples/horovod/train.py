"""Horovod on cards that rigd gives, with rigd's k:

rigctl run --gpus 2 --params 350M --step-ms 120 -- \\
    horovodrun -np {world_size} --gloo python examples/horovod/train.py {accum}
"""

import sys

import horovod.torch as hvd
import torch

accum = int(sys.argv[1])
hvd.init()
device = torch.device("cuda", hvd.local_rank()) if torch.cuda.is_available() else torch.device("cpu")
model = torch.nn.Linear(16, 1).to(device)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.1),
    named_parameters=model.named_parameters(),
    backward_passes_per_step=accum,
)

torch.manual_seed(hvd.rank())
for _ in range(40):
    for _ in range(accum):
        inputs = torch.randn(32, 16, device=device)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        (loss / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
weights = model.weight.sum().item()
print(f"rank {hvd.rank()} of {hvd.size()}, k = {accum}: loss {loss.item():.4f}, weights {weights:.6f}")
