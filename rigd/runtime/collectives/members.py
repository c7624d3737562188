"""The ranks of a process group, and the small exchanges with which they set up the collectives."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

MESSAGE_BYTES = 2048


class Members:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.size: int = group.size()
        self.rank: int = group.rank()
        # Launchers number a job's machines in GROUP_RANK, which also separates containers on one kernel.
        machine = Path("/proc/sys/kernel/random/boot_id").read_text() + os.environ.get("GROUP_RANK", "")
        self.machines: list[str] = self.exchange(machine)  # by rank

    def exchange(self, value: Any) -> list[Any]:
        """Returns every rank's value, which must be short as JSON. torch's own version needs NumPy."""
        text = json.dumps(value).encode().ljust(MESSAGE_BYTES)
        own = torch.tensor(list(text), dtype=torch.uint8, device=self.device)
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(everyone, own, self.group)
        return [json.loads(bytes(row)) for row in torch.stack(everyone).tolist()]

    def first_problem(self, problem: str | None) -> str | None:
        """Returns the problem of the lowest rank that has one, so that all ranks act alike."""
        return next(filter(None, self.exchange(problem and problem[: MESSAGE_BYTES // 6])), None)
