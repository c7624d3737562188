"""Awkward gradients. Each case returns the shapes and one rank's flat values."""

import math

import torch

ODD = ((67, 129), (1,), (5, 3), (0, 4), (1001, 7), (3, 2001), (33, 17, 3, 3), (1, 70, 65), (), (70_001,))
MATRIX = ((192, 128),)
IN_AN_EXACT_RECORD = 67 * 129 + 3


def noise(shapes):
    return torch.randn(sum(map(math.prod, shapes)))


def shared_noise(shapes):
    """It is the same on every rank."""
    values = torch.randn(
        sum(map(math.prod, shapes)), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    return values.to(torch.empty(0).device)


def rare_rows(width):
    """Most rows are zero on every rank, some are small, and a few are a million times as large."""
    rows = torch.randn(600, width) * (torch.arange(600) % 3 == 0)[:, None]
    rows[::150] *= 1e6
    return ((600, width),), rows.flatten()


def odd_columns():
    matrix = torch.randn(MATRIX[0])
    matrix[:, 5], matrix[:, 9] = 0, matrix[:, 9] * 1e4
    matrix[::40, 9] = 0  # These rows must not set the scales of the other columns.
    return MATRIX, matrix.flatten()


def spoiled(value, place, is_last_rank):
    values = noise(ODD)
    values[place] = value if is_last_rank else 0
    return ODD, values


CASES = {
    "odd sizes": lambda _: (ODD, noise(ODD)),
    "rare rows": lambda _: rare_rows(96),
    "inf": lambda is_last_rank: spoiled(math.inf, [100, IN_AN_EXACT_RECORD], is_last_rank),
    "alike": lambda _: (MATRIX, shared_noise(MATRIX)),
    "half pruned": lambda _: (ODD, noise(ODD) * (shared_noise(ODD) > 0)),
    "few zeros": lambda _: (ODD, noise(ODD) * (shared_noise(ODD) < 2.5)),
    "zeros on one rank": lambda is_last_rank: (MATRIX, noise(MATRIX) * (noise(MATRIX) * is_last_rank <= 0)),
    "short rare rows": lambda _: rare_rows(16),
    "odd columns": lambda _: odd_columns(),
    "zeros": lambda _: (ODD, noise(ODD) * 0),
    "nan": lambda is_last_rank: spoiled(math.nan, [200, -5], is_last_rank),
    "tiny": lambda _: (MATRIX, noise(MATRIX) * 1e-30),
    "huge": lambda _: (MATRIX, noise(MATRIX) * 1e30),
    "bfloat16": lambda _: (ODD, noise(ODD).bfloat16()),
    "float16": lambda _: (ODD, (noise(ODD) * 1e4).half()),
    "float64": lambda _: (MATRIX, noise(MATRIX).double()),
}
