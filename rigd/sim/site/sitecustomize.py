"""Attaches a simulated rig's jobs and probes to their cards once they import torch."""

import gc
import os
import sys

if sys.version_info >= (3, 10):  # noqa: UP036 (a job may start any Python)
    from rigd.runtime.unedited.entry import startup

    # Simulated ranks share a few cores, and would spend a quarter of a framework's import seeking garbage.
    gc.set_threshold(100_000)
    startup.after_import(
        "torch", "rigd.sim.cuda:attach" if "RIGD_SIM_CUDA" in os.environ else "rigd.sim.job:attach"
    )
    startup.after_import("torch.distributed.run", "rigd.sim.job:attach_torchrun")
    startup.after_import("rigd.runtime.probes.driver", "rigd.sim.driver:attach")
    startup.run_next(__file__)
