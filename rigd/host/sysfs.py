"""NVIDIA cards and their paths to the root ports, from sysfs."""

import os
import re
import time

from msgspec.structs import replace

from rigd.model.readings import Hop, Slot
from rigd.model.values import LINK_WIDTHS

NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASSES = ("0x0300", "0x0302")  # the same vendor also makes the audio function and bridges
RESCAN_S = 10

_GEN_BY_GT_PER_S = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
_DEVICE = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def parse_gen(speed: str) -> int | None:
    """From '16.0 GT/s PCIe', an older kernel's '8 GT/s', or 'Unknown'."""
    match = re.match(r"[0-9]+(\.[0-9]+)?", speed)
    return _GEN_BY_GT_PER_S.get(float(match[0])) if match else None


def parse_width(width: str) -> int | None:
    """0 is no link, 63 a device that does not answer and 255 unknown."""
    return int(width) if width.isdecimal() and int(width) in LINK_WIDTHS else None


def parse_cpus(cpulist: str) -> tuple[int, ...]:
    """From '0-35,72-107'."""
    spans = re.findall(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", cpulist)
    return tuple(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


class Sysfs:
    """Reads the trained links on every call, and what changes rarely only now and then."""

    def __init__(self, root: str) -> None:
        self._devices = os.path.join(root, "bus/pci/devices")
        self._names: list[str] = []
        self._slots: list[Slot] = []
        self._scanned_at = -float("inf")

    def slots(self) -> list[Slot]:
        try:
            names = sorted(os.listdir(self._devices))
        except OSError:
            names = []
        if names != self._names or time.monotonic() - self._scanned_at > RESCAN_S:
            self._names, self._scanned_at = names, time.monotonic()
            self._slots = [self._slot(name) for name in names if self._is_card(name)]
        hops = {hop.bus_id: hop for slot in self._slots for hop in slot.path}
        trained = {bus_id: self._trained(hop) for bus_id, hop in hops.items()}
        return [replace(slot, path=tuple(trained[hop.bus_id] for hop in slot.path)) for slot in self._slots]

    def _read(self, bus_id: str, attribute: str) -> str:
        """Empty where the file is absent or the device refuses to say."""
        try:
            with open(f"{self._devices}/{bus_id}/{attribute}", "rb", buffering=0) as file:
                return file.read(4096).decode(errors="replace").strip()
        except OSError:
            return ""

    def _is_card(self, bus_id: str) -> bool:
        if self._read(bus_id, "vendor") != NVIDIA_VENDOR:
            return False
        return self._read(bus_id, "class").startswith(DISPLAY_CLASSES)

    def _slot(self, bus_id: str) -> Slot:
        folder = os.path.realpath(f"{self._devices}/{bus_id}")
        path: list[Hop] = []
        # Up to the nearest host bridge, such as pci0000:00. Intel VMD puts a second one below the first.
        for name in reversed(folder.split(os.sep)):
            if not _DEVICE.fullmatch(name):
                break
            max_gen = parse_gen(self._read(name, "max_link_speed"))
            path.insert(0, Hop(name, None, None, max_gen, parse_width(self._read(name, "max_link_width"))))
        try:
            driver = os.path.basename(os.readlink(f"{folder}/driver"))
        except OSError:
            driver = None
        node = self._read(bus_id, "numa_node")
        cpus = parse_cpus(self._read(bus_id, "local_cpulist"))
        return Slot(bus_id, driver, int(node) if node.isdecimal() else None, cpus, tuple(path))

    def _trained(self, hop: Hop) -> Hop:
        return replace(
            hop,
            gen=parse_gen(self._read(hop.bus_id, "current_link_speed")),
            width=parse_width(self._read(hop.bus_id, "current_link_width")),
        )
