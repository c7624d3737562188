"""What the command line and the script ask for, and which of them wins."""

import json
import os
from dataclasses import asdict
from typing import Any

from rigd.costmodel.accum import parse_accum
from rigd.costmodel.steptime import Sizing
from rigd.runtime import jobfiles

in_use = False  # a Loop has been made, so the hooks leave the accumulating to it


def brief() -> jobfiles.Brief | None:
    """From the daemon; None under torchrun or plain python."""
    given = os.environ.get(jobfiles.BRIEF_VARIABLE)
    return json.loads(given) if given else None


def micro_batch(default: int) -> int:
    """The value of rigctl's --micro-batch, for a script that lets it set the loader's batch size."""
    given = brief()
    return int((given["sizing"].get("micro_batch") if given else None) or default)


def compresses() -> bool:
    given = brief()
    return bool(given and given["compress"])


def kept() -> tuple[int, int | None] | None:
    given = brief()
    return given["kept"] if given else None


def sizing(in_script: Sizing) -> Sizing:
    """The command line wins over the script, setting by setting. `auto` overrides no fixed choice."""
    given = brief()
    outside: dict[str, Any]
    if given is None:
        accum = parse_accum(os.environ.get("RIGD_ACCUM") or "auto")
        outside = {"accum": accum} if accum else {}
    elif given["filled_accum"]:
        # The script was handed k and does with it what it likes.
        return in_script if in_script.fixed else Sizing(accum=1, micro_batch=in_script.micro_batch)
    else:
        outside = given["sizing"]
    replaced = {"accum": None, "global_batch": None} if Sizing(**outside).fixed else {}
    return Sizing(**{**asdict(in_script), **replaced, **outside})
