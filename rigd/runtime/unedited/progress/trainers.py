"""Reads the step and the total from transformers' and Lightning's Trainer."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from rigd.runtime.reports import TotalSource


class Place(NamedTuple):
    step: int
    total: int | None
    source: TotalSource | None


Reader = Callable[[Any], Place | None]  # It is called in a step, and returns None for a trainer at rest.


def read_transformers(trainer: Any) -> Place | None:
    if not getattr(trainer, "is_in_train", False):
        return None
    return Place(trainer.state.global_step + 1, trainer.state.max_steps, "Trainer")


def read_lightning(trainer: Any) -> Place | None:
    if not trainer.training:
        return None
    # A module that steps its optimizers itself has each of them counted in global_step.
    is_automatic = trainer.lightning_module.automatic_optimization
    finished = trainer.global_step if is_automatic else trainer.fit_loop.total_batch_idx
    total = trainer.estimated_stepping_batches
    return Place(finished + 1, int(total) if 0 < total < math.inf else None, "Lightning")


class Trainers:
    """A script may make several, as for tuning or for an evaluation."""

    def __init__(self) -> None:
        self._known: list[tuple[weakref.ref[Any], Reader]] = []

    def add(self, trainer: Any, read: Reader) -> None:
        self._known = [(weakref.ref(trainer), read), *(each for each in self._known if each[0]() is not None)]

    def find_place(self) -> Place | None:
        for reference, read in self._known:
            if (trainer := reference()) is not None and (place := read(trainer)):
                return place
        return None
