"""How much of a card's memory the script leaves spare. It resets no figure that a script can read."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import torch

from rigd.costmodel import keeping


def read_card(device: torch.device) -> tuple[float, float]:
    """Returns the bytes that torch's allocator can reach, as under --share, and its peak so far."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    allowed_bytes = torch.cuda.get_per_process_memory_fraction(device) * total_bytes
    capacity_bytes = min(free_bytes + torch.cuda.memory_reserved(device), allowed_bytes)
    return capacity_bytes, torch.cuda.max_memory_allocated(device)


def read_host(_: torch.device) -> tuple[float, float]:
    free_bytes = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    peak_bytes = int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 2**10
    return peak_bytes + free_bytes / int(os.environ.get("LOCAL_WORLD_SIZE") or 1), peak_bytes


GAUGES: dict[str, Callable[[torch.device], tuple[float, float]]] = {"cuda": read_card, "cpu": read_host}


class MemoryWatch:
    def __init__(self, device: torch.device, limit_bytes: int | None) -> None:
        self.limit_bytes = math.inf if limit_bytes is None else limit_bytes  # --keep-gathered
        self._device = device
        self._peak_bytes = self._own_peak_bytes = 0.0
        self._kept_bytes = 0

    def spare_bytes(self, kept_bytes: int, margin: tuple[float, float]) -> float:
        """Returns what rigd may keep in all. Call it in each pass."""
        capacity_bytes, peak_bytes = GAUGES[self._device.type](self._device)
        if peak_bytes != self._peak_bytes:  # The peak is new, so rigd's part of it is known.
            own_bytes = peak_bytes - min(kept_bytes, self._kept_bytes)
            self._own_peak_bytes = max(self._own_peak_bytes, own_bytes)
        self._peak_bytes, self._kept_bytes = peak_bytes, kept_bytes
        return min(self.limit_bytes, keeping.spare_bytes(capacity_bytes, self._own_peak_bytes, margin))

    def note_taken(self, kept_bytes: int) -> None:
        """Follows `spare_bytes` at once, so that the memory which rigd has just taken is not the script's."""
        self._kept_bytes = kept_bytes
