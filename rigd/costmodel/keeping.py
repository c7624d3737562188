"""Which parts of a sharded model to keep in a card's spare memory, so that they cross the link less often."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

# The memory that stays free has two parts: a share of the script's own peak, and a share of the card. The
# first pair applies when blocks are taken. They are given back only once the second no longer holds.
TAKING_MARGIN = 0.25, 0.1
GIVING_MARGIN = 0.15, 0.05


@dataclass(frozen=True)
class Candidate(Generic[T]):
    part: T
    size_bytes: int
    saved_bytes: float  # traffic in an iteration


def spare_bytes(capacity_bytes: float, own_peak_bytes: float, margin: tuple[float, float]) -> float:
    """Returns what rigd may keep. `own_peak_bytes` is the script's peak without anything that rigd keeps."""
    return max(0, capacity_bytes * (1 - margin[1]) - own_peak_bytes * (1 + margin[0]))


def choose(candidates: Sequence[Candidate[T]], room_bytes: float) -> list[Candidate[T]]:
    """Returns those that fit, from the most traffic saved for each byte of memory to the least."""
    chosen = []
    useful = [each for each in candidates if each.saved_bytes > 0]
    for each in sorted(useful, key=lambda each: -each.saved_bytes / each.size_bytes):
        if each.size_bytes <= room_bytes:
            chosen.append(each)
            room_bytes -= each.size_bytes
    return chosen
