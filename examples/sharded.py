"""A model that is sharded with FSDP2, with four micro-batches in a step. It knows nothing of rigd.

    rigctl run sharded.py --gpus all
    rigctl run sharded.py --gpus all --fast
    torchrun --nproc-per-node 2 sharded.py

It learns to copy random tokens. Without cards it runs on the CPU, as a much smaller model.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

STEPS, PASSES, VOCABULARY = 40, 4, 256
on_cards = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_cards else "cpu")
width, layers, context = (1024, 16, 512) if on_cards else (128, 2, 32)
if on_cards:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_cards else "gloo")

torch.manual_seed(0)
blocks = [
    nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0, batch_first=True, norm_first=True)
    for _ in range(layers)
]
model = nn.Sequential(
    nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY), nn.LogSoftmax(-1)
)
mesh = init_device_mesh(device.type, (dist.get_world_size(),))
precision = MixedPrecisionPolicy(torch.bfloat16 if on_cards else None, reduce_dtype=torch.float32)
for module in (*blocks, model):  # Each block is gathered by itself, and the root takes what is left.
    fully_shard(module, mesh=mesh, mp_policy=precision)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

torch.manual_seed(1 + dist.get_rank())
for step in range(1, STEPS + 1):
    for _ in range(PASSES):
        tokens = torch.randint(VOCABULARY, (4, context), device=device)
        loss = nn.functional.nll_loss(model(tokens).float().flatten(0, 1), tokens.flatten())
        (loss / PASSES).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step}  loss {loss.item():.3f}")
dist.barrier()
dist.destroy_process_group()
