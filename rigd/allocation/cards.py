"""The cards that this node may use."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from rigd import text
from rigd.allocation import schedulers
from rigd.allocation.schedulers import Allocation, Env
from rigd.errors import BadInput

_COUNT = "import torch; print(torch.cuda.device_count())"


def _from_slurm(env: Env) -> list[str] | None:
    folder = os.path.dirname(env.get("SLURM_CONF") or "/etc/slurm/slurm.conf")
    with suppress(OSError):
        return schedulers.slurm_uuids(env, Path(folder, "gres.conf").read_text(errors="replace"))
    return None


def _visible(python: str) -> list[str]:
    said = subprocess.run([python, "-c", _COUNT], cwd="/", capture_output=True, text=True, errors="replace")
    count = said.stdout.split()[-1:]
    return list(map(str, range(int(count[0])))) if count and count[0].isdecimal() else []


def choose(allocation: Allocation, env: Env, gpus: str, python: str) -> list[str]:
    """Empty where it was given none."""
    cards = schedulers.given_cards(env)
    if allocation.scheduler == "Slurm" and cards and (uuids := _from_slurm(env)) and len(uuids) == len(cards):
        cards = uuids
    if cards is None:
        # Slurm and HTCondor name the cards that they give. Any others belong to someone else.
        cards = [] if allocation.scheduler in ("Slurm", "HTCondor") else _visible(python)
    if cards and allocation.shares_machine:
        if not (each := len(cards) // allocation.nodes):
            raise BadInput(
                f"{allocation.nodes} tasks on this machine have only {text.counted(len(cards), 'card')}.",
                "Lower num_parallel.",
            )
        cards = cards[allocation.position * each :][:each]
    if gpus.strip().lower() == "all":
        return cards
    if not (gpus.strip().isdecimal() and len(gpus) < 9 and 1 <= int(gpus) <= len(cards)):
        raise BadInput(
            f"--gpus cannot be {gpus} here: this node was given {text.counted(len(cards), 'card')}.",
            "Give a count up to that, or leave it out.",
        )
    return cards[: int(gpus)]
