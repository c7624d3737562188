"""What every probe needs of CUDA."""

import sys

import torch

from rigd.base import cudafit
from rigd.runtime.probes.report import Task


def require(task: Task) -> None:
    """Raises unless CUDA shows all the task's cards. It starts CUDA, so no fork may follow."""
    if not torch.cuda.is_available():
        build = cudafit.Build(sys.executable, torch.__version__, torch.version.cuda)
        raise RuntimeError(
            "torch sees no CUDA: {}. {}".format(*cudafit.why_no_cuda(build, task["driver_version"]))
        )
    # One card that CUDA cannot use would renumber the rest. torch.cuda.device_count asks NVML instead.
    if (usable := torch._C._cuda_getDeviceCount()) != (count := len(task["cards"])):
        raise RuntimeError(f"CUDA shows {usable} of the {count} cards")


def mark(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def seconds(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    """Waits for the work between two events, and returns how long it took."""
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
