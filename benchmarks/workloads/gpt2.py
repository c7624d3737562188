"""GPT-2 124M from scratch, on the bytes of Python's standard library, with all ranks on the first card."""

import os
import runpy
from pathlib import Path

import common

# isort: split
import torch
from transformers import GPT2Config, GPT2LMHeadModel

STEPS, BATCH, CONTEXT = 40, 4, 1024
EXAMPLE = runpy.run_path(str(Path(__file__).absolute().parents[2] / "examples" / "train.py"))
TRAINING, VALIDATION = EXAMPLE["load_pieces"](None, CONTEXT)


def loss_of(model: torch.nn.Module, order: torch.Generator, training: bool) -> torch.Tensor:
    data = TRAINING if training else VALIDATION
    tokens = data[torch.randint(len(data), (BATCH,), generator=order), :CONTEXT].cuda().long()
    with torch.autocast("cuda", torch.bfloat16):
        loss: torch.Tensor = model(tokens, labels=tokens).loss
    return loss


if __name__ == "__main__":
    # NCCL lets ranks share a card only if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    options = common.parse_options(STEPS)
    torch.manual_seed(options.seed)
    with torch.device("cuda"):
        net: torch.nn.Module = GPT2LMHeadModel(GPT2Config(use_cache=False))
    optimizer = torch.optim.AdamW(net.parameters(), lr=options.lr, betas=(0.9, 0.95), fused=True)
    common.train(net, optimizer, options, loss_of)
