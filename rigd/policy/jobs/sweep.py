"""One request for each combination of a sweep's values."""

import itertools
import math
import os
from collections import Counter

from msgspec.structs import replace

from rigd.base import placeholders, text
from rigd.errors import BadInput
from rigd.model.jobs import Request

MOST_JOBS = 1000
MOST_BYTES = 2**26


def name_of(request: Request) -> str:
    return request.name or os.path.basename(request.script or request.command[0])


def expand(request: Request) -> list[Request]:
    if not request.sweep:
        return [request]
    places = Counter(placeholders.names(request.command))
    for name, values in request.sweep.items():
        if name in ("accum", "world_size"):
            raise BadInput(f"--sweep {name}: rigd itself fills in {{{name}}}.", "Choose another name.")
        if name not in places and any(f"${{{name}}}" in word for word in request.command):
            raise BadInput(
                f"--sweep {name}: ${{{name}}} is a variable of the shell, which rigd leaves alone.",
                f"Write {{{name}}} where the value goes.",
            )
        if name not in places:
            raise BadInput(
                f"--sweep {name}: the command has no {{{name}}}, so every job would be the same.",
                f"Put it where the value goes, as in: -- --{name} {{{name}}}",
            )
        if not values or any("\0" in value for value in values):
            raise BadInput(f"--sweep {name} has no usable values.", f"Write it like --sweep {name}=1,2,3.")
    if (count := math.prod(map(len, request.sweep.values()))) > MOST_JOBS:
        raise BadInput(f"a sweep may have {MOST_JOBS:,} jobs, and this one has more.", "Submit it in parts.")
    filled_bytes = sum(places[name] * max(map(len, values)) for name, values in request.sweep.items())
    if count * (request.size_bytes + filled_bytes) > MOST_BYTES:
        raise BadInput(
            f"its commands and variables come to more than {text.gib(MOST_BYTES)}.", "Submit it in parts."
        )
    if request.tune:
        raise BadInput("a tuned cap is kept for each script, not for each sweep.", "Tune it once.")
    combinations = itertools.product(*request.sweep.values())
    return [_with(request, dict(zip(request.sweep, values, strict=True))) for values in combinations]


def _with(request: Request, values: dict[str, str]) -> Request:
    def fill(word: str) -> str:
        return placeholders.fill(word, values)

    name = name_of(request)[:200]
    full_name = fill(name)
    if full_name == name:
        full_name = " ".join((name, *(f"{key}={value}" for key, value in values.items())))
    command = tuple(map(fill, request.command))
    return replace(request, command=command, name=name or None, full_name=full_name[:200], sweep={})
