"""What a probe is told, and how it answers. rigd/host/probe.py has the answers' fields."""

import json
import os
from typing import Literal, TypedDict

ProbeProgram = Literal["copies", "allreduce", "pulse", "driver"]


class Target(TypedDict):
    cpus: list[int]
    # Each link from the root down: the address of its lower end, and the speed to wait for.
    links: list[tuple[str, int | None]]
    devices: list[str]  # The addresses of the devices that may count errors for this card.


class Task(TypedDict):
    kind: ProbeProgram
    cards: list[Target]
    uplinks: dict[str, list[int]]
    sysfs_root: str
    seconds: float
    driver_version: str | None
    with_host_buffer: bool  # True to time the all-reduce through shared host memory too.


def report(kind: str, **fields: object) -> None:
    # It is one write on a line of its own, since other ranks and the libraries share this pipe.
    os.write(1, f"\n{json.dumps({'type': kind, **fields})}\n".encode())


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
