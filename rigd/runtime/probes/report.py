"""What a probe is told, and how it answers. rigd/host/probe.py has the answers' fields."""

import json
import os
from typing import Literal, TypedDict

ProbeProgram = Literal["copies", "allreduce", "pulse"]


class Target(TypedDict):
    cpus: list[int]
    links: list[
        tuple[str, int | None]
    ]  # from the root down: each link's lower end, and the speed to wait for
    devices: list[str]  # that may count errors for it


class Task(TypedDict):
    kind: ProbeProgram
    cards: list[Target]
    uplinks: dict[str, list[int]]
    sysfs_root: str
    seconds: float
    driver_version: str | None


def report(kind: str, **fields: object) -> None:
    # One write, on a line of its own: other ranks and the libraries share this pipe.
    os.write(1, f"\n{json.dumps({'type': kind, **fields})}\n".encode())


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
