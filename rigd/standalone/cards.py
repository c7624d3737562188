"""The cards that this node may use."""

import os
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from rigd.base import text
from rigd.errors import BadInput
from rigd.standalone.schedulers import Allocation, Env, expand_nodelist

_COUNT = "import torch; print(torch.cuda.device_count())"
_NO_CARD = ("", "-1", "10000", "NoDevFiles")


def _given(env: Env) -> list[str] | None:
    """Returns the cards that the environment names, or None if it says nothing about them."""
    listed = env.get("CUDA_VISIBLE_DEVICES", env.get("_CONDOR_AssignedGPUs"))
    if listed is None:
        return None
    items = (re.sub(r"^CUDA(?=[0-9]+$)", "", item) for item in re.split(r"[\s,]+", listed))
    return [item for item in items if item not in _NO_CARD]


def _slurm_uuids(env: Env, gres_conf: str) -> list[str] | None:
    """Returns the UUIDs of the job's cards, from the comments that `rigctl export slurm` wrote.

    Slurm numbers cards by their line in gres.conf, and CUDA by their place on the bus. Those differ once
    a sick card has been left out.
    """
    node = env.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    uuids = []
    for line in gres_conf.splitlines():
        setting, _, comment = line.partition("#")
        words = dict(word.lower().partition("=")[::2] for word in setting.split())
        if words.get("name") == "gpu" and node.lower() in expand_nodelist(
            words.get("nodename", node.lower())
        ):
            if not (uuid := re.search(r"GPU-[0-9a-f-]{36}", comment)):
                return None
            uuids.append(uuid[0])
    ids = (env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS") or "").split(",")
    known = all(each.isdecimal() and int(each) < len(uuids) for each in ids)
    return [uuids[int(each)] for each in ids] if known else None


def _from_slurm(env: Env) -> list[str] | None:
    folder = os.path.dirname(env.get("SLURM_CONF") or "/etc/slurm/slurm.conf")
    with suppress(OSError):
        return _slurm_uuids(env, Path(folder, "gres.conf").read_text(errors="replace"))
    return None


def _visible(python: str) -> list[str]:
    said = subprocess.run([python, "-c", _COUNT], cwd="/", capture_output=True, text=True, errors="replace")
    count = said.stdout.split()[-1:]
    return list(map(str, range(int(count[0])))) if count and count[0].isdecimal() else []


def choose(allocation: Allocation, env: Env, gpus: str, python: str) -> list[str]:
    """Returns the cards to use, which is none if the node was given none."""
    cards = _given(env)
    if "SLURM_JOB_ID" in env and cards and (uuids := _from_slurm(env)) and len(uuids) == len(cards):
        cards = uuids
    if cards is None:
        # Slurm and HTCondor name the cards that they give. Any others belong to someone else.
        cards = (
            [] if env.keys() & {"SLURM_JOB_ID", "_CONDOR_SCRATCH_DIR", "_CONDOR_PROCNO"} else _visible(python)
        )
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
