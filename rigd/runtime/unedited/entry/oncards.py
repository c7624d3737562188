"""Stops a job that would hold its cards and train on the CPU, because its torch cannot use them."""

import os
import sys
import warnings
from contextlib import suppress
from typing import Any

import torch

from rigd.base import cudafit
from rigd.runtime import job, jobfiles
from rigd.runtime.sync import torchutil
from rigd.runtime.unedited import hooks


def attach(brief: jobfiles.Brief) -> None:
    torchutil.avoid_nccl_hang()
    if os.environ.get(cudafit.ALLOW_CPU_VARIABLE) == "1" or brief.get("outlasts_scripts"):
        return
    checked = False

    def check(optimizer: Any) -> None:
        """Waits for the first step, since asking for CUDA any sooner would break a later fork."""
        nonlocal checked
        if not checked:
            checked = True
            with suppress(Exception):  # An optimizer of the script's own making may be of any shape.
                _check(brief, optimizer)

    hooks.before_step(check)


def _check(brief: jobfiles.Brief, optimizer: Any) -> None:
    on_cpu = all(each.device.type == "cpu" for group in optimizer.param_groups for each in group["params"])
    if not on_cpu or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # It may have hidden them itself.
        return
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return
    build = cudafit.Build(sys.executable, torch.__version__, torch.version.cuda)
    cause, mend = cudafit.why_no_cuda(build, brief["driver_version"], [str(each.message) for each in said])
    job.refuse(
        brief, f"it would hold its cards and train on the CPU, since {cause}", f"{mend} {cudafit.ON_PURPOSE}"
    )
