"""Enters a job. This file is on the path of every job, where Python imports it at start-up.

Every patch is registered here, before the script has imported anything. One that was registered later could
find its module half imported, as when that module is what imports torch.
"""

import sys

if sys.version_info >= (3, 10):  # noqa: UP036 (a job may start any Python)
    from rigd.runtime.unedited.entry import startup, uncaught, visible

    visible.attach()
    uncaught.attach()
    entry = "rigd.runtime.unedited.entry"
    startup.after_import("signal", f"{entry}.ctrlc:attach")
    startup.run_next(__file__)
    startup.after_import("torch", f"{entry}.attach:on_torch")
    startup.after_import("torch._dynamo", "rigd.runtime.unedited.patching:keep_from_compiler")
    startup.after_import("torch.distributed.launcher.api", f"{entry}.ownranks:attach_torchrun")
    startup.after_import("torch.distributed.fsdp", f"{entry}.attach:on_fsdp")
    startup.after_import("accelerate.accelerator", f"{entry}.attach:on_accelerate")
    startup.after_import("transformers.trainer", f"{entry}.attach:on_transformers")
    startup.after_import("lightning.pytorch.trainer.trainer", f"{entry}.attach:on_lightning")
    startup.after_import("pytorch_lightning.trainer.trainer", f"{entry}.attach:on_lightning")
