"""NVIDIA's Multi-Process Service, where the owner runs it."""

import errno
import os
import socket
import stat

from rigd.runtime import jobfiles


def _is_running(folder: str) -> bool:
    control = os.path.join(folder, "control")
    try:
        status = os.stat(control)
    except OSError:
        return False
    if status.st_uid not in (0, os.getuid()):  # anyone can make that folder in /tmp
        return False
    if not stat.S_ISSOCK(status.st_mode):
        return stat.S_ISFIFO(status.st_mode)
    # A live socket of another type refuses the type, so the control daemon is not disturbed.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(control) in (0, errno.EPROTOTYPE)


def variables(mps: jobfiles.Mps | None) -> dict[str, str]:
    """Returns the variables that steer a job to a running MPS or away from it.

    Left alone, any CUDA program would use it, and would wait while it serves another user.
    """
    if mps is None or not _is_running(mps["folder"]):
        return {}
    if mps["memory_limit"] is None:
        return {"CUDA_MPS_PIPE_DIRECTORY": os.path.abspath("no-mps")}
    return {"CUDA_MPS_PIPE_DIRECTORY": mps["folder"], "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": mps["memory_limit"]}
