"""The ways to compress a gradient sync. rigctl's parser reads this file, so it imports next to nothing.

A new method takes one entry here, and one function of the same name in rigd/runtime/ddp/hooks.py.
"""

import os
from typing import TYPE_CHECKING, Literal

from rigd.errors import BadInput

# Each method sends this many bytes for a value, with its scales and the values that it sends exactly.
SENT_BYTES = {"bf16": 2, "fp16": 2, "int8": 1.06, "int4": 0.56}
AUTO = "auto"
# `auto` chooses among these, from the gentlest on. fp16 is left out, since large gradients overflow it.
LADDER = (None, "bf16", "int8", "int4")

if TYPE_CHECKING:
    Method = str
    Compress = str
else:  # The daemon checks requests and reports against these types.
    Method = Literal[tuple(SENT_BYTES)]
    Compress = Literal[(AUTO, *SENT_BYTES)]


def is_fast_by_default() -> bool:
    given = os.environ.get("RIGD_FAST", "")
    word = given.strip().lower()
    if word not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise BadInput(f"RIGD_FAST cannot be {given!r}.", "Set it to 1 or 0.")
    return word in ("1", "true", "yes", "on")


def sent_share(method: Method | None, value_bytes: float) -> float:
    """Returns the part of the gradients' bytes that the method sends."""
    return min(1, SENT_BYTES[method] / value_bytes) if method else 1


def candidates(asked: Compress | None, value_bytes: float) -> list[Method | None]:
    """Returns the methods that --compress leaves to choose from."""
    if asked != AUTO:
        return [asked]
    return [method for method in LADDER if not method or sent_share(method, value_bytes) < 1]


def has_codec(method: Method | None) -> bool:
    """Returns True for a method whose codes cannot be added up by an ordinary all-reduce."""
    return bool(method and SENT_BYTES[method] < 2)
