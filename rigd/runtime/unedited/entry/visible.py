"""Keeps a job on its own cards where it sets CUDA_VISIBLE_DEVICES to numbers of its own.

The numbers are mapped as a Python process starts and as it assigns the variable. So they are right by the
time that any library first uses CUDA, and in the programs that the process starts.
"""

import os
from typing import Any

VARIABLE = "CUDA_VISIBLE_DEVICES"
AS_GIVEN = "RIGD_VISIBLE_DEVICES"  # jobfiles.VISIBLE_VARIABLE, which most processes need not import


def attach() -> None:
    environ: Any = type(os.environ)
    assign = environ.__setitem__
    given = os.environ.get(AS_GIVEN, "")

    def assign_mapped(variables: "os._Environ[str]", name: str, value: str) -> None:
        nonlocal given
        if name == VARIABLE and isinstance(value, str) and (mapped := _mapped(value, given)) is not None:
            assign(variables, AS_GIVEN, value := mapped)
            # A launcher may read several back and deal them out. One that counts up sets one at a time.
            given = mapped if "," in mapped else given
        assign(variables, name, value)

    if (inherited := os.environ.get(VARIABLE, given)) != given:
        assign_mapped(os.environ, VARIABLE, inherited)
        given = os.environ.get(AS_GIVEN, "")
    environ.__setitem__ = assign_mapped


def _mapped(asked: str, given: str) -> str | None:
    """Returns the job's cards for these numbers, or None if they are not to be changed."""
    words = [word.strip() for word in asked.strip().rstrip(",").split(",")]
    if not all(word.isdecimal() for word in words) or set(words) <= set(given.split(",")):
        return None  # It hides the cards, names them by UUID, or picks from the numbers that it was given.
    from rigd.runtime import job

    brief = job.read_brief()
    if not brief or (brief["cards"] and not brief["card_numbers"]):  # Another scheduler has numbered them.
        return None
    mapped = ",".join(among(brief["card_numbers"], list(map(int, words))))
    if mapped != ",".join(words):
        outcome = f"Among the job's own cards, that is {mapped}" if mapped else "The job has no cards"
        job.say_once(brief, "visible", f"The script sets {VARIABLE}={asked}. {outcome}.")
    return mapped


def among(cards: list[str], asked: list[int]) -> list[str]:
    """Returns the job's cards for these numbers, which count from its first card and wrap around."""
    chosen = [cards[number % len(cards)] for number in asked if cards]
    return chosen if len(set(chosen)) == len(chosen) else cards[: len(asked)]
