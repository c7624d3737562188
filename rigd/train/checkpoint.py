"""Writes and reads a checkpoint. Its file is either whole or absent."""

import os
from pathlib import Path
from typing import Any

import torch

from rigd.errors import BadInput


def write(path: str | os.PathLike[str], states: dict[str, Any]) -> None:
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{target.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            torch.save(states, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def restore(path: str | os.PathLike[str], parts: dict[str, Any]) -> None:
    # It goes through the CPU, or every rank would load rank 0's tensors onto card 0.
    states = torch.load(path, map_location="cpu", weights_only=True)
    if missing := [name for name in parts if name not in states]:
        raise BadInput(f"{path} holds no {missing[0]!r}.", "Load the same parts that Loop.save was given.")
    for name, part in parts.items():
        part.load_state_dict(states[name])
