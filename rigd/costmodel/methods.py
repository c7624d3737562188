"""The ways to send a gradient sync. rigctl's parser reads this file, so it imports next to nothing.

None is DDP's own all-reduce. Every other method goes through rigd/runtime/collectives, and so through shared
host memory where that is in use.
"""

import os
from typing import TYPE_CHECKING, Literal

from rigd.errors import BadInput

# Each method sends this many bytes for a value, with its scales and the values that it sends exactly.
SENT_BYTES = {"bf16": 2, "fp16": 2, "int8": 1.06, "int4": 0.56}
EXACT = "exact"  # the method that rounds nothing, and gains only from shared host memory
AUTO, OFF = "auto", "off"
CHOICES = (AUTO, OFF, *SENT_BYTES)  # of --compress
# `auto` chooses among these, from the gentlest on. fp16 is left out, since large gradients overflow it.
LADDER = (None, EXACT, "bf16", "int8", "int4")

if TYPE_CHECKING:
    Method = str
    Compress = str
else:  # The daemon checks requests and reports against these types.
    Method = Literal[tuple(SENT_BYTES)]
    Compress = Literal[CHOICES]


def is_fast_by_default() -> bool:
    given = os.environ.get("RIGD_FAST", "")
    word = given.strip().lower()
    if word not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise BadInput(f"RIGD_FAST cannot be {given!r}.", "Set it to 1 or 0.")
    return word in ("1", "true", "yes", "on")


def resolve(compress: Compress | None, fast: bool) -> Compress | None:
    """Returns what --compress and --fast ask for together, or None if the sync is to be left alone."""
    if fast:
        return compress or AUTO
    return None if compress == OFF else compress


def may_use_host_buffer(compress: Compress | None, fast: bool) -> bool:
    """Timings choose the transport, so a named method without --fast keeps to NCCL and is reproducible."""
    return fast or compress == AUTO


def sent_share(method: Method | None, value_bytes: float, host_share: float | None = None) -> float:
    """Returns the time that the method spends on the link, as a share of the plain all-reduce's."""
    if not method:
        return 1
    return min(1, SENT_BYTES.get(method, value_bytes) / value_bytes) * min(1, host_share or 1)


def candidates(
    asked: Compress | None, value_bytes: float, host_share: float | None = None, allows_int4: bool = True
) -> list[Method | None]:
    """Returns the methods that --compress leaves to choose from."""
    exact = EXACT if sent_share(EXACT, value_bytes, host_share) < 1 else None
    if asked != AUTO:
        return [exact if asked == OFF else asked]
    return [
        method
        for method in LADDER
        if method in (None, exact)
        or (sent_share(method, value_bytes) < 1 and (allows_int4 or method != "int4"))
    ]


def is_quantized(method: Method | None) -> bool:
    return method in ("int8", "int4")
