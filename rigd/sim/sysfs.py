"""Writes the sysfs files of simulated devices, as the kernel spells them."""

import os
from collections.abc import Mapping
from pathlib import Path

from rigd.base import pcifiles
from rigd.sim.hardware import replace_file

_SPEEDS = {1: "2.5", 2: "5.0", 3: "8.0", 4: "16.0", 5: "32.0", 6: "64.0"}
_AER_NAMES = {
    "correctable": ("BadTLP", "COR"),
    "nonfatal": ("CmpltTO", "NONFATAL"),
    "fatal": ("DLP", "FATAL"),
}


def speed_text(gen: int) -> str:
    return f"{_SPEEDS[gen]} GT/s PCIe"


def aer_text(kind: str, count: int) -> str:
    name, total = _AER_NAMES[kind]
    return f"{name} {count}\nTOTAL_ERR_{total} {count}"


def port_config(acs: bool) -> bytes:
    """Returns a port's configuration space with one extended capability, ACS, redirecting or not."""
    return (bytes(256) + bytes([0x0D, 0, 1, 0, 0x1F, 0, 0x1D if acs else 0, 0])).ljust(4096, b"\0")


def add_device(root: Path, folder: Path, driver: str, attributes: Mapping[str, object]) -> None:
    if folder.exists():
        return
    folder.mkdir(parents=True)
    for name, value in attributes.items():
        (folder / name).write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
    _link(root / "bus/pci/devices" / folder.name, folder, True)
    _bind(root, folder, driver)


def add_slot(root: Path, name: str, bus_id: str) -> None:
    (root / "bus/pci/slots" / name).mkdir(parents=True, exist_ok=True)
    (root / "bus/pci/slots" / name / "address").write_text(f"{bus_id[:-2]}\n")


def set_link(device: Path, gen: int | None = None, width: int | None = None) -> None:
    """Sets the speed or the width at both ends of the device's link."""
    for folder in (device, device.parent):
        if gen:
            _replace(folder / "current_link_speed", speed_text(gen))
        if width:
            _replace(folder / "current_link_width", str(width))


def set_port(device: Path, kind: str | None, slot: tuple[int, int]) -> None:
    """Makes a card's port QEMU's, a tunnel's, or else a real one with the slot's speed and width."""
    gen, width = {"emulated": (4, 32), "tunnel": (1, 1)}.get(kind or "", slot)
    _replace(device.parent / "vendor", "0x1b36" if kind == "emulated" else "0x1022")
    _replace(device.parent / "max_link_speed", speed_text(gen))
    _replace(device.parent / "max_link_width", str(width))
    _replace(device / "removable", "removable" if kind == "tunnel" else "fixed")


def set_presence(root: Path, device: Path, on_bus: bool, driver: str | None) -> None:
    _link(root / "bus/pci/devices" / device.name, device, on_bus)
    _bind(root, device, driver)


def _bind(root: Path, device: Path, driver: str | None) -> None:
    if (device / "driver").resolve().name != driver:
        (device / "driver").unlink(missing_ok=True)
    if driver:
        (root / "bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
        _link(device / "driver", root / "bus/pci/drivers" / driver, True)


def add_errors(root: Path, bus_id: str, kind: str, count: int) -> None:
    if (before := pcifiles.aer_errors(str(root), bus_id, kind)) is not None:
        _replace(root / "bus/pci/devices" / bus_id / f"aer_dev_{kind}", aer_text(kind, before + count))


def _link(link: Path, target: Path, exists: bool) -> None:
    if not exists:
        link.unlink(missing_ok=True)
    elif not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent))


def _replace(path: Path, content: str) -> None:
    replace_file(path, content + "\n")
