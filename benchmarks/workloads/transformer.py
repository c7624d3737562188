"""The example's transformer, trained from scratch with AdamW on the bytes of Python's standard library."""

import runpy
from pathlib import Path

import common

# isort: split
import torch

STEPS, BATCH, CONTEXT, VALIDATION_BATCH = 240, 12, 64, 64
EXAMPLE = runpy.run_path(str(Path(__file__).absolute().parents[2] / "examples" / "train.py"))
TRAINING, VALIDATION = EXAMPLE["load_pieces"](None, CONTEXT)


def build(lr: float) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    net = EXAMPLE["ByteGPT"](128, 2, CONTEXT)
    return net, torch.optim.AdamW(net.parameters(), lr=lr, betas=(0.9, 0.95))


def loss_of(
    model: torch.nn.Module, order: torch.Generator, training: bool, batch: int = BATCH
) -> torch.Tensor:
    data, count = (TRAINING, batch) if training else (VALIDATION, VALIDATION_BATCH)
    pieces = data[torch.randint(len(data), (count,), generator=order)].long()
    return torch.nn.functional.cross_entropy(model(pieces[:, :-1]).flatten(0, 1), pieces[:, 1:].flatten())


if __name__ == "__main__":
    options = common.parse_options(STEPS)
    torch.manual_seed(options.seed)
    common.train(*build(options.lr), options, loss_of)
