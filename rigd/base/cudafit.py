"""Checks that a build of torch can use this machine's driver, and names the fix if it cannot."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ALLOW_CPU_VARIABLE = "RIGD_ALLOW_CPU"
ON_PURPOSE = f"To train on the CPU on purpose, set {ALLOW_CPU_VARIABLE}=1."
# By NVIDIA's minor version compatibility, these drivers run every release of a major version of CUDA.
OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}
TORCH_FOR_CUDA_12 = "torch<2.11"  # From 2.11 on, PyPI's torch is built for CUDA 13.


class Build(NamedTuple):
    python: str
    torch: str
    cuda: str | None  # None in a build for the CPU alone.


def read_driver_version(root: Path = Path("/")) -> str | None:
    """Returns the version of the kernel's module, or None where that is not loaded."""
    with suppress(OSError):
        first_line = (root / "proc/driver/nvidia/version").read_text(errors="replace").partition("\n")[0]
        if found := re.search(r"\s([0-9]{3,}(\.[0-9]+)+)\s", first_line + " "):
            return found[1]
    return None


def newest_cuda(driver_version: str | None) -> int | None:
    """Returns the newest major version of CUDA that a driver runs, or None if it is unknown or runs any."""
    series = _major(driver_version)
    if series is None or series >= max(OLDEST_DRIVERS.values()):
        return None
    return max((cuda for cuda, oldest in OLDEST_DRIVERS.items() if series >= oldest), default=10)


def too_old(
    build: Build, driver_version: str | None, driver_cuda: str | None = None
) -> tuple[str, str] | None:
    """Returns the cause and the fix if the driver is too old for this build.

    `driver_cuda` is the version of CUDA that libcuda itself reports, which settles it where it is known.
    """
    needed, runs = _major(build.cuda), _major(driver_cuda) or newest_cuda(driver_version)
    if needed is None or runs is None or needed <= runs:
        return None
    needs = f"driver {OLDEST_DRIVERS[needed]} or newer" if needed in OLDEST_DRIVERS else "a newer driver"
    has = f"driver {driver_version}" if driver_version else "a driver"
    has += f" for CUDA {driver_cuda}" if driver_cuda else ""
    cause = f"torch {build.torch} is built for CUDA {build.cuda}, which needs {needs}, and this rig has {has}"
    if runs != 12:
        return cause, f"Install {needs}, and reboot."
    return cause, f"Run `{_pip(build)} {shlex.quote(TORCH_FOR_CUDA_12)}`, or install {needs}."


def why_no_cuda(build: Build, driver_version: str | None, warnings: Sequence[str] = ()) -> tuple[str, str]:
    """Returns the cause and the fix for a torch that sees no card."""
    if found := too_old(build, driver_version):
        return found
    if build.cuda is None:
        wanted = shlex.quote(TORCH_FOR_CUDA_12 if newest_cuda(driver_version) else "torch")
        return (
            f"torch {build.torch} is built without CUDA",
            f"Run `{_pip(build)} --force-reinstall {wanted}`.",
        )
    said = "".join(f" ({' '.join(warning.split())[:200]})" for warning in warnings[:1])
    return (
        f"torch {build.torch} cannot open the cards{said}",
        "`rigctl health` shows the state of the driver.",
    )


def crashes_on(build: Build, models: Sequence[str]) -> str | None:
    """Warns of the NCCL 2.26.2 in torch 2.7, whose larger collectives crash on the RTX 50 series."""
    if build.torch.startswith("2.7.") and build.cuda and any(re.search(r"RTX 50[5-9]0", m) for m in models):
        return (
            f"torch {build.torch} comes with NCCL 2.26.2, which crashes on RTX 50 cards. Unless you have "
            f"replaced that, run `{_pip(build)} --upgrade nvidia-nccl-cu12`."
        )
    return None


def _pip(build: Build) -> str:
    return f"{shlex.quote(build.python)} -m pip install"


def _major(version: str | None) -> int | None:
    digits = (version or "").partition(".")[0]
    return int(digits) if digits.isdecimal() else None
