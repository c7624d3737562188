"""Turns blocks of values into 4 or 8 bits each and back, in plain operations that never wait for a card.

A message holds its blocks' codes, and then each block's step as a bfloat16. A code stands for
(code - middle) * step. A block of zeros has a step of 0, and one with Inf or NaN a step that is not finite.
"""

import random

import torch
from torch import Tensor

BLOCK = 64
STEP_BYTES = 2
ROTATED = 32  # So many values are mixed with each other.
ROTATIONS = 1021
TINY = torch.finfo(torch.float32).tiny


def block_bytes(bits: int) -> int:
    return BLOCK * bits // 8 + STEP_BYTES


def _middle(bits: int) -> float:
    return float(2**bits - 1) / 2


def encode(blocks: Tensor, bits: int) -> Tensor:
    """Returns the message for float32 values of the shape (blocks, BLOCK)."""
    scratch = blocks.abs()
    # bfloat16 rounds a step down by under 1/256, so the largest value stays within half a step of its code.
    steps = scratch.amax(1, keepdim=True).div_(_middle(bits)).bfloat16()
    torch.div(blocks, steps.float().clamp_(min=TINY), out=scratch)
    # The cast cuts off the fraction, which with the added half rounds to the nearest code.
    codes = scratch.add_(_middle(bits) + 0.5).to(torch.int16).to(torch.uint8).view(-1)
    if bits == 4:
        pairs = codes.view(torch.int16)
        codes = (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)
    return torch.cat([codes, steps.view(-1).view(torch.uint8)])


def decode(messages: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Returns the levels and the steps of a message, or of one in each row. Their product is the values."""
    split = messages.shape[-1] // block_bytes(bits) * (block_bytes(bits) - STEP_BYTES)
    codes, steps = messages[..., :split], messages[..., split:].view(torch.bfloat16)
    if bits == 4:
        pairs = codes.to(torch.int16)
        codes = (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.uint8)
    return codes.float().sub_(_middle(bits)).reshape(-1, BLOCK), steps.float().reshape(-1, 1)


class Rotations:
    """Hadamard matrices with random signs, in the same order on every rank.

    One spreads a block's outliers over the values near them. A new one each time keeps rounding errors from
    repeating, so they average out with no memory of them. Its entries are 1 and -1, so its product with
    levels is exact on any card, in TF32 too.
    """

    def __init__(self, device: torch.device) -> None:
        draw = random.Random(0)  # The script's own random numbers stay as they are.
        places = range(ROTATED)
        hadamard = [[(-1) ** (row & column).bit_count() for column in places] for row in places]
        self._hadamard = torch.tensor(hadamard, dtype=torch.float32, device=device)
        octets = torch.tensor(list(draw.randbytes(ROTATIONS * ROTATED)), device=device)
        self._signs = (octets % 2 * 2 - 1).float().view(ROTATIONS, ROTATED, 1)
        self._drawn = 0

    def draw(self) -> Tensor:
        self._drawn += 1
        return self._signs[self._drawn % ROTATIONS] * self._hadamard
