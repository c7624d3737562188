"""On the path of every job, where Python imports it at start-up.

Every hook is registered here, before the script has imported anything. One that was registered later could
find its module half imported, as when that module is what imports torch.
"""

import os
import sys

if sys.version_info >= (3, 10):  # noqa: UP036 (a job may start any Python)
    from rigd import startup

    startup.after_import("signal", "rigd.hooks.ctrlc:attach")
    startup.after_import("torch", "rigd.hooks.visible:attach")
    startup.run_next(__file__)
    startup.after_import("torch", "rigd.hooks.entry:on_torch")
    startup.after_import("torch._dynamo", "rigd.patching:keep_from_compiler")
    startup.after_import("torch.distributed.launcher.api", "rigd.hooks.ownranks:attach_torchrun")
    startup.after_import("accelerate.accelerator", "rigd.hooks.entry:on_accelerate")
    startup.after_import("transformers.trainer", "rigd.hooks.entry:on_transformers")
    startup.after_import("lightning.pytorch.trainer.trainer", "rigd.hooks.entry:on_lightning")
    startup.after_import("pytorch_lightning.trainer.trainer", "rigd.hooks.entry:on_lightning")
    if "RIGD_JOURNAL" in os.environ:
        startup.after_import("builtins", "rigd.hooks.journal:attach")
        startup.after_import("torch", "rigd.hooks.journal:attach_torch")
        startup.after_import("safetensors.torch", "rigd.hooks.journal:attach_safetensors")
