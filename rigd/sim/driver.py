"""Stands in for CUDA's start in the driver's library."""

import ctypes
import os
from typing import Any

from rigd.runtime.unedited.patching import patch
from rigd.sim.hardware import FOLDER_VARIABLE, Hardware

UNKNOWN_ERROR = 999


class Library:
    def cuInit(self, _flags: int) -> int:
        return UNKNOWN_ERROR if Hardware(os.environ[FOLDER_VARIABLE]).host.is_cuda_dead else 0

    def cuGetErrorName(self, _code: int, name: Any) -> int:
        name.contents.value = b"CUDA_ERROR_UNKNOWN"
        return 0


def attach(_probe: object) -> None:
    patch(
        ctypes,
        "CDLL",
        lambda load, name, *args, **how: Library() if name == "libcuda.so.1" else load(name, *args, **how),
    )
