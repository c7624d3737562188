"""Looks at the job's interpreter before anything is queued."""

import functools
import json
import os
import subprocess
from collections.abc import Callable
from typing import Any

from rigd.base import cudafit
from rigd.errors import BadInput

# Importing torch takes seconds, so this finds it and reads its version file instead. It has to parse
# in any Python, and it answers on its last line. Asking libcuda for its version does not start CUDA.
_PROBE = """
import ctypes, importlib.util, json, os, runpy, sys
sys.path[0] = sys.argv[1]
spec, facts, driver = importlib.util.find_spec("torch"), None, ctypes.c_int(0)
if spec is not None and spec.origin:
    try:
        found = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
    except Exception:
        found = {"cuda": "unknown"}
    facts = {"torch": str(found.get("__version__")), "cuda": found.get("cuda"), "libcuda": False}
    if facts["cuda"]:
        try:
            library, facts["libcuda"] = ctypes.CDLL("libcuda.so.1"), True
            library.cuDriverGetVersion(ctypes.byref(driver))
        except (OSError, AttributeError):
            pass
    facts["driver_cuda"] = "%d.%d" % divmod(driver.value // 10, 100) if driver.value else None
print("\\n" + json.dumps(facts))
"""
Hardware = tuple[str | None, list[str]]  # These are the driver's version and the cards' models.
_ADVICE = "Activate the environment that has torch, give --python, or use --launcher none."


def require_torch(python: str, script_dir: str) -> str:
    """Returns the version of this Python's torch, and refuses a Python that has none."""
    if (facts := _ask(python, script_dir)) is None:
        raise BadInput(f"{python} has no torch.", _ADVICE)
    return str(facts["torch"])


def too_old(python: str, script_dir: str, driver_version: str | None) -> tuple[str, str] | None:
    """Returns the cause and the mend where the driver is too old for this Python's torch."""
    if (facts := _ask(python, script_dir)) is None:
        return None
    build = cudafit.Build(python, facts["torch"], facts["cuda"])
    return cudafit.too_old(build, driver_version, facts["driver_cuda"])


def check_cuda(
    python: str, script_dir: str, trains: bool, several_cards: bool, read_hardware: Callable[[], Hardware]
) -> str | None:
    """Refuses to train with a torch that the driver is too old for. Returns a warning for lesser trouble."""
    try:
        facts = _ask(python, script_dir)
    except BadInput:  # A command may run any Python.
        return None
    if facts is None or not (trains or facts["cuda"]):
        return None
    build = cudafit.Build(python, facts["torch"], facts["cuda"])
    driver_version, card_models = read_hardware()
    if found := too_old(python, script_dir, driver_version):
        cause, mend = found
        if trains and os.environ.get(cudafit.ALLOW_CPU_VARIABLE) != "1":
            raise BadInput(f"{cause}, so the job would train on the CPU.", mend)
        return f"{cause}, so it can use only the CPU. {mend}"
    if not trains:
        return None
    release = tuple(int(part) for part in facts["torch"].split(".")[:2] if part.isdecimal())
    if len(release) == 2 and release < (2, 4):
        return (
            f"torch {facts['torch']} is older than the 2.4 that rigd needs, so the job may fail. Upgrade it."
        )
    if not build.cuda:
        return "{}, so it can use only the CPU. {}".format(*cudafit.why_no_cuda(build, driver_version))
    if not facts["libcuda"]:
        return "this torch sees no CUDA (libcuda.so.1 does not load), so it can use only the CPU."
    return cudafit.crashes_on(build, card_models) if several_cards else None


@functools.cache
def _ask(python: str, script_dir: str) -> Any:
    try:
        probe = subprocess.run(
            [python, "-c", _PROBE, script_dir], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
        return json.loads(probe.stdout.rstrip().rpartition(b"\n")[2])
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"{python} does not run: {getattr(error, 'strerror', 'it hangs')}.", _ADVICE) from None
    except ValueError:
        raise BadInput(
            f"{python} does not work as Python 3 (exit code {probe.returncode}).", _ADVICE
        ) from None
