"""Transient services, which run outside the daemon's sandbox and do not share its fate."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence

ENV = {"PATH": "/usr/bin:/bin:/usr/local/bin"}  # for systemd's own commands
# What CUDA and NCCL need besides the cards. nvidia-uvm goes by its driver, as its nodes may come later.
SHARED_DEVICES = (
    "/dev/nvidiactl",
    "char-nvidia-uvm",
    "/dev/nvidia-modeset",
    "char-infiniband_verbs",
    "/dev/infiniband/rdma_cm",
    "/dev/fuse",
    "/dev/net/tun",  # for rootless podman's network
)


@functools.cache
def is_manager() -> bool:
    """Only of a system service: a daemon that is started by hand leaves the machine's systemd alone."""
    as_service = os.geteuid() == 0 and os.getppid() == 1 and "INVOCATION_ID" in os.environ
    return as_service and os.path.isdir("/run/systemd/system")


def confinement(minors: Sequence[int] | None) -> list[str]:
    """Returns the properties that let a service open these cards and no others. None allows all."""
    if minors is None:
        return []
    devices = (*(f"/dev/nvidia{minor}" for minor in minors), *SHARED_DEVICES)
    return [*(f"DeviceAllow={device} rwm" for device in devices), "DevicePolicy=closed"]


def run(
    unit: str, properties: Iterable[str], env: Mapping[str, str], command: Sequence[str], *options: str
) -> list[str]:
    """The command that starts one. Every user can read all that it is given."""
    return [
        "systemd-run",
        "--quiet",
        "--collect",
        "--slice=rigd.slice",
        f"--unit={unit}",
        *options,
        *(f"--property={each}" for each in properties),
        *(f"--setenv={name}={value}" for name, value in env.items()),
        "--",
        command[0],
        *(word.replace("$", "$$") for word in command[1:]),  # systemd would expand it
    ]
