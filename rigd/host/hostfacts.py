"""The host's memory, and what it does with shared memory, which NCCL and data loaders depend on."""

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

from rigd.model.cards import HostLoad
from rigd.model.health import HostFacts

_CONTAINER_MARKS = ("run/systemd/container", "run/.containerenv", ".dockerenv", "dev/.lxc-boot-id")
_CONFIG_DIRS = ("usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd")  # the last wins


def read(root: Path = Path("/")) -> HostFacts:
    is_container = any((root / name).exists() for name in _CONTAINER_MARKS)
    return HostFacts(*_shared_memory_bytes(root), removes_ipc(root), is_container)


def _shared_memory_bytes(root: Path) -> tuple[int | None, int | None]:
    try:
        space = os.statvfs(root / "dev/shm")
    except OSError:
        return 0, 0
    if not space.f_blocks:  # mounted without a limit
        return None, None
    return space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize


def load() -> HostLoad:
    """Returns the memory in use, and the CPU's load since the last call."""
    memory = psutil.virtual_memory()
    return HostLoad(psutil.cpu_percent(), memory.total - memory.available, memory.total)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def removes_ipc(root: Path) -> bool:
    if not (root / "run/systemd/seats").is_dir():  # logind is not running
        return False
    mains = [path for folder in _CONFIG_DIRS if (path := root / folder / "logind.conf").exists()]
    extras = {
        path.name: path for folder in _CONFIG_DIRS for path in (root / folder).glob("logind.conf.d/*.conf")
    }
    setting = "yes"
    for path in (*mains[-1:], *(extras[name] for name in sorted(extras))):
        with suppress(OSError):
            found = re.findall(r"^\s*RemoveIPC\s*=\s*(\w+)", path.read_text(errors="replace"), re.MULTILINE)
            setting = found[-1] if found else setting
    return setting.lower() not in ("no", "n", "false", "f", "off", "0")
