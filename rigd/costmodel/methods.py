"""The ways to compress a gradient sync. rigctl's parser reads this file, so it imports next to nothing.

A new method takes one entry here, and one function of the same name in rigd/runtime/ddp/hooks.py.
"""

from typing import TYPE_CHECKING, Literal

# Each method sends this share of the bytes of 32-bit gradients.
SENT_SHARES = {"bf16": 0.5, "fp16": 0.5}

if TYPE_CHECKING:
    Method = str
else:
    Method = Literal[tuple(SENT_SHARES)]  # The daemon checks a request against this type.


def sent_share(method: Method | None) -> float:
    return SENT_SHARES[method] if method else 1
