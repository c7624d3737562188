"""Starts CUDA through the driver's own library, which takes no torch and opens no context."""

import ctypes

from rigd.runtime.probes.report import Task, report

NO_DEVICE = 100  # The probes' user may simply lack access to the cards, which says nothing about jobs.


def run(_task: Task) -> int:
    cuda = ctypes.CDLL("libcuda.so.1")
    report("Doing", step="open", card=None)
    if not (code := cuda.cuInit(0)) or code == NO_DEVICE:
        return 0
    name = ctypes.c_char_p()
    cuda.cuGetErrorName(code, ctypes.pointer(name))
    report(
        "Failed", card=None, message=f"cuInit returns {code} ({(name.value or b'?').decode()})", started=True
    )
    return 1
