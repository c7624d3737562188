"""A small GPT that learns to predict bytes: a starting point for your own training script.

    rigctl run train.py --gpus all
    rigctl run train.py --gpus all -- --data book.txt --steps 5000 --checkpoint book.pt
    torchrun --nproc-per-node 2 train.py
    python train.py

It trains with CUDA and NCCL where there are cards, and a much smaller model on the CPU elsewhere.
Without --data it reads the source of Python's standard library, so nothing is downloaded.
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import rigd.train

ON_CARDS = {"width": 512, "layers": 8, "context": 256, "micro_batch": 32, "lr": 1e-3, "steps": 500}
ON_CPU = {"width": 64, "layers": 1, "context": 64, "micro_batch": 32, "lr": 1e-2, "steps": 20}
HEAD_WIDTH = 32
VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        query, key, value = self.to_qkv(x).view(batch, length, 3, -1, HEAD_WIDTH).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(heads.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class ByteGPT(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(VOCABULARY, width)
        self.places = nn.Embedding(context, width)
        self.body = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.body(self.bytes(tokens) + self.places.weight[: tokens.shape[1]]))
        return logits


def parse_arguments(on_cards: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in (ON_CARDS if on_cards else ON_CPU).items():
        # rigctl's own --micro-batch sets the default of this script's.
        value = rigd.train.micro_batch(int(default)) if name == "micro_batch" else default
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=type(value), default=value, help=f"default: {value}"
        )
    parser.add_argument("--data", type=Path, help="any file of text")
    parser.add_argument(
        "--checkpoint", type=Path, help="resumed if it exists (default: a new one in checkpoints/)"
    )
    parser.add_argument("--save-every", type=int, default=200, help="steps between checkpoints")
    parser.add_argument("--log-every", type=int, default=10 if on_cards else 1, help="steps between lines")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.width % HEAD_WIDTH:
        parser.error(f"--width has to be a multiple of {HEAD_WIDTH}")
    if arguments.data and not arguments.data.is_file():
        parser.error(f"there is no file {arguments.data}")
    return arguments


def load_pieces(file: Path | None, context: int) -> tuple[Tensor, Tensor]:
    """Pieces for training and for validation, each one byte longer than the context."""
    files = [file] if file else sorted(Path(os.__file__).parent.glob("*.py"))
    data = bytearray().join(path.read_bytes() for path in files)
    if len(data) < 20 * (context + 1):
        sys.exit(f"{len(data)} bytes are too few to train on. Give a longer text with --data.")
    pieces = torch.frombuffer(data, dtype=torch.uint8).unfold(0, context + 1, context)
    held_out = torch.zeros(len(pieces), dtype=torch.bool)
    held_out[:: max(20, len(pieces) // 256)] = True
    return pieces[~held_out], pieces[held_out]


def main() -> None:
    device = rigd.train.device()
    arguments = parse_arguments(on_cards=device.type == "cuda")
    torch.manual_seed(arguments.seed)
    training, validation = load_pieces(arguments.data, arguments.context)
    loader = DataLoader(TensorDataset(training), batch_size=arguments.micro_batch, shuffle=True)
    model = ByteGPT(arguments.width, arguments.layers, arguments.context)
    fast_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)

    def loss_fn(batch: list[Tensor]) -> Tensor:
        pieces = batch[0].long()
        with torch.autocast(device.type, torch.bfloat16, enabled=fast_bf16):
            logits = model(pieces[:, :-1])
        return functional.cross_entropy(logits.float().flatten(0, 1), pieces[:, 1:].flatten())

    def lr_share(step: int) -> float:
        """A short warm-up, then a cosine down to a tenth."""
        warm_up = min(1.0, (step + 1) / (1 + arguments.steps // 20))
        return float(warm_up * (0.55 + 0.45 * math.cos(math.pi * min(1, step / max(1, arguments.steps)))))

    loop = rigd.train.Loop(model, loss_fn, total_steps=arguments.steps)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_share)
    file = arguments.checkpoint or Path("checkpoints", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.pt")
    if loop.load(file, optimizer=optimizer, schedule=schedule):
        loop.print(f"resumed {file} after step {loop.step}")

    def save() -> None:
        loop.save(file, optimizer=optimizer, schedule=schedule)
        loop.print(f"saved step {loop.step}; to resume, add --checkpoint {file}")

    loop.on_stop(save)
    while loop.step < arguments.steps:
        for step in loop.steps(loader):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            if step.number == 1 or step.number % arguments.log_every == 0:
                loop.print(f"step {step.number:>4}/{arguments.steps}  loss {step.loss:.3f}")
            if step.number == arguments.steps:
                break
            if step.number % arguments.save_every == 0:
                save()
    save()

    if loop.is_main:
        with torch.no_grad():
            parts = validation.split(arguments.micro_batch)
            total = sum(loss_fn([part.to(device)]).item() * len(part) for part in parts)
        print(f"validation loss {total / len(validation):.3f}")


if __name__ == "__main__":
    main()
