"""What the command line and the script ask for, and which of them wins."""

import os
from dataclasses import asdict
from typing import Any

from rigd.costmodel import methods
from rigd.costmodel.accum import parse_accum
from rigd.costmodel.batchplan import Sizing
from rigd.errors import BadInput
from rigd.runtime import job


def micro_batch(default: int) -> int:
    """Returns the value of rigctl's --micro-batch, for a script that lets it set the loader's batch size."""
    brief = job.read_brief()
    return int((brief["sizing"].get("micro_batch") if brief else None) or default)


def is_fast() -> bool:
    brief = job.read_brief()
    return brief["fast"] if brief else methods.is_fast_by_default()


def compression(in_script: str | None) -> str | None:
    """Returns --compress, or else the script's argument, or else `auto` for --fast."""
    if in_script not in (None, *methods.CHOICES):
        raise BadInput(f"compress cannot be {in_script!r}.", f"Give one of {', '.join(methods.CHOICES)}.")
    brief = job.read_brief()
    return methods.resolve((brief["compress"] if brief else None) or in_script, is_fast())


def sizing(in_script: Sizing) -> Sizing:
    """Merges the command line into the script's settings.

    The command line wins, setting by setting, but its `auto` overrides no fixed choice.
    """
    brief = job.read_brief()
    outside: dict[str, Any]
    if brief is None:
        accum = parse_accum(os.environ.get("RIGD_ACCUM") or "auto")
        outside = {"accum": accum} if accum else {}
    elif brief["filled_accum"]:
        # The script was handed k and does with it what it likes.
        return in_script if in_script.fixed else Sizing(accum=1, micro_batch=in_script.micro_batch)
    else:
        outside = brief["sizing"]
    replaced = {"accum": None, "global_batch": None} if Sizing(**outside).fixed else {}
    return Sizing(**{**asdict(in_script), **replaced, **outside})
