"""The example's transformer at its size for cards, with all ranks on the first card."""

import os
import runpy
from pathlib import Path

import common

# isort: split
import torch

STEPS, VALIDATION_BATCH = 240, 128
EXAMPLE = runpy.run_path(str(Path(__file__).absolute().parents[2] / "examples" / "train.py"))
SIZES = EXAMPLE["ON_CARDS"]
TRAINING, VALIDATION = EXAMPLE["load_pieces"](None, SIZES["context"])


def loss_of(model: torch.nn.Module, order: torch.Generator, training: bool) -> torch.Tensor:
    data, count = (TRAINING, SIZES["micro_batch"]) if training else (VALIDATION, VALIDATION_BATCH)
    pieces = data[torch.randint(len(data), (count,), generator=order)].cuda().long()
    with torch.autocast("cuda", torch.bfloat16):
        logits = model(pieces[:, :-1])
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), pieces[:, 1:].flatten())


if __name__ == "__main__":
    # NCCL lets ranks share a card only if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    options = common.parse_options(STEPS)
    torch.manual_seed(options.seed)
    net = EXAMPLE["ByteGPT"](SIZES["width"], SIZES["layers"], SIZES["context"]).cuda()
    common.train(net, torch.optim.AdamW(net.parameters(), lr=options.lr, betas=(0.9, 0.95)), options, loss_of)
