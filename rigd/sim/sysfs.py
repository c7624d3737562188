"""Writes the sysfs files of simulated devices, as the kernel spells them."""

import os
from collections.abc import Mapping
from pathlib import Path

_SPEEDS = {1: "2.5", 2: "5.0", 3: "8.0", 4: "16.0", 5: "32.0", 6: "64.0"}


def speed_text(gen: int) -> str:
    return f"{_SPEEDS[gen]} GT/s PCIe"


def add_device(root: Path, folder: Path, driver: str, attributes: Mapping[str, object]) -> None:
    folder.mkdir(parents=True)
    for name, value in attributes.items():
        (folder / name).write_text(f"{value}\n")
    index = root / "bus/pci/devices"
    index.mkdir(parents=True, exist_ok=True)
    (index / folder.name).symlink_to(os.path.relpath(folder, index))
    if driver:
        target = root / "bus/pci/drivers" / driver
        target.mkdir(parents=True, exist_ok=True)
        (folder / "driver").symlink_to(os.path.relpath(target, folder))


def set_speed(root: Path, bus_id: str, gen: int) -> None:
    """On both ends of the device's link."""
    device = (root / "bus/pci/devices" / bus_id).resolve()
    for folder in (device, device.parent):
        draft = folder / f".speed.{os.getpid()}"
        draft.write_text(speed_text(gen) + "\n")
        draft.replace(folder / "current_link_speed")
