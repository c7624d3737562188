"""Puts the global random generators back after a trial, and makes them alike for the data order."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class _State:
    """A snapshot of Python's, NumPy's and torch's generators on the CPU."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._torch = torch.get_rng_state()
        self._numpy: Any = sys.modules["numpy"].random.get_state() if "numpy" in sys.modules else None

    def restore(self) -> None:
        random.setstate(self._python)
        torch.set_rng_state(self._torch)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    state = _State()
    on_card = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        yield
    finally:
        state.restore()
        if on_card is not None:
            torch.cuda.set_rng_state(on_card, device)


class Stream:
    """A private set of generators, which stand in for the global ones inside `active()`."""

    def __init__(self, seed: int) -> None:
        with preserved(torch.device("cpu")):
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if "numpy" in sys.modules:
                sys.modules["numpy"].random.seed(seed % 2**32)
            self._state = _State()

    @contextmanager
    def active(self) -> Iterator[None]:
        with preserved(torch.device("cpu")):
            self._state.restore()
            yield
            self._state = _State()
