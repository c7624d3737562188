"""GPT-2 124M from scratch, on the bytes of Python's standard library, with all ranks on the first card."""

import os
import runpy
from pathlib import Path

import common

# isort: split
import torch
from torch import Tensor, nn

STEPS, BATCH = 40, 4
VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 50257, 1024, 768, 12, 12
EXAMPLE = runpy.run_path(str(Path(__file__).absolute().parents[2] / "examples" / "train.py"))
TRAINING, VALIDATION = EXAMPLE["load_pieces"](None, CONTEXT)


class GPT2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT).cuda()
        for matrix in (each for each in self.parameters() if each.dim() == 2):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return nn.functional.linear(self.norm(hidden), self.tokens.weight)


def loss_of(model: nn.Module, order: torch.Generator, training: bool) -> Tensor:
    data = TRAINING if training else VALIDATION
    pieces = data[torch.randint(len(data), (BATCH,), generator=order)].cuda().long()
    with torch.autocast("cuda", torch.bfloat16):
        return nn.functional.cross_entropy(model(pieces[:, :-1]).flatten(0, 1), pieces[:, 1:].flatten())


if __name__ == "__main__":
    # NCCL lets ranks share a card only if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    options = common.parse_options(STEPS)
    torch.manual_seed(options.seed)
    with torch.device("cuda"):
        net = GPT2()
    optimizer = torch.optim.AdamW(net.parameters(), lr=options.lr, betas=(0.9, 0.95), fused=True)
    common.train(net, optimizer, options, loss_of)
