"""NVIDIA cards and their paths to the root ports, from sysfs."""

import os
import re
import time
from collections import Counter
from contextlib import suppress

from msgspec.structs import replace

from rigd.base import pcifiles, text
from rigd.base.pcifiles import parse_gen, parse_width
from rigd.model.readings import Hop, PortKind, Slot

NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASSES = ("0x0300", "0x0302")  # the same vendor also makes the audio function and bridges
RESCAN_S = 10

# The ports of QEMU, virtio, VMware, Hyper-V, Xen, VirtualBox, Parallels and bhyve have these makers.
_HYPERVISORS = ("0x1b36", "0x1af4", "0x15ad", "0x1414", "0x5853", "0x80ee", "0x1ab8", "0x1275", "0xfb5d")
_EMULATED_CHIPS = ("0x8086 0x3420", "0x104c 0x8232", "0x104c 0x8233")  # QEMU also imitates these.
_NO_REAL_WIDTH = 32
# These are the bridges of Thunderbolt and USB4 enclosures, for kernels and firmware without `removable`.
_TUNNEL_CHIPS = re.compile(r"0x8086 0x(15(76|78|c0|d3|da|e7|ea|ef)|0b26|1136|578[06])|0x1b21 0x246[134]")
_ACS_CAPABILITY, _ACS_REDIRECTS = 0x0D, 0x4 | 0x8
_DEVICE = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def parse_cpus(cpulist: str) -> tuple[int, ...]:
    """Parses a list of CPUs like '0-35,72-107'."""
    spans = re.findall(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", cpulist)
    return tuple(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


def parse_bar1_bytes(resource: str) -> int | None:
    found = re.findall(r"^0x([0-9a-f]+) 0x([0-9a-f]+) 0x", resource, re.MULTILINE)
    if len(found) < 2:
        return None
    start, end = (int(address, 16) for address in found[1])
    return max(0, end - start + 1) if start else 0


def parse_acs(config: bytes) -> bool | None:
    """Returns True if a port sends peer traffic up to the root.

    It returns None if `config` is cut short, as it is for every user but root.
    """
    if len(config) < 256:
        return None
    offset, visited = 0x100, set()
    while 0x100 <= offset <= len(config) - 8 and offset not in visited:
        visited.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header & 0xFFFF == _ACS_CAPABILITY:
            return bool(config[offset + 6] & _ACS_REDIRECTS)
        offset = header >> 20 & 0xFFC
    return False


def _mark_shared(slots: list[Slot]) -> list[Slot]:
    ports = Counter(slot.path[-2].bus_id for slot in slots if len(slot.path) > 1)
    return [
        replace(slot, port_kind="shared")
        if slot.port_kind == "slot" and ports[slot.path[-2].bus_id if len(slot.path) > 1 else ""] > 1
        else slot
        for slot in slots
    ]


class Sysfs:
    """Reads the drivers and the trained links on every call, and what changes rarely only now and then."""

    def __init__(self, root: str) -> None:
        self._devices = os.path.join(root, "bus/pci/devices")
        self.root = root
        self._acs: dict[str, bool | None] = {}
        self._names: list[str] = []
        self._slots: list[Slot] = []
        self._scanned_at = -float("inf")

    def slots(self) -> list[Slot]:
        try:
            names = sorted(os.listdir(self._devices))
        except OSError:
            names = []
        if names != self._names or time.monotonic() - self._scanned_at > RESCAN_S:
            self._acs = self._acs if names == self._names else {}  # reading it wakes a sleeping port
            self._names, self._scanned_at = names, time.monotonic()
            slot_names = self._slot_names()
            self._slots = _mark_shared(
                [self._slot(name, slot_names) for name in names if self._is_card(name)]
            )
        hops = {hop.bus_id: hop for slot in self._slots for hop in slot.path}
        trained = {bus_id: self._trained(hop) for bus_id, hop in hops.items()}
        return [
            replace(
                slot, driver=self._driver(slot.bus_id), path=tuple(trained[hop.bus_id] for hop in slot.path)
            )
            for slot in self._slots
        ]

    def rescan(self) -> None:
        self._scanned_at = -float("inf")

    def _slot_names(self) -> dict[str, str]:
        """Returns the slots' names by address. An address lacks the function, and sometimes the device."""
        names, folder = {}, os.path.join(self.root, "bus/pci/slots")
        with suppress(OSError):
            for name in sorted(os.listdir(folder)):
                with suppress(OSError), open(f"{folder}/{name}/address", errors="replace") as file:
                    names[file.read(64).strip()] = text.unicode(name)
        return names

    def _redirects(self, port: str) -> bool | None:
        if port not in self._acs:
            self._acs[port] = None
            with suppress(OSError), open(f"{self._devices}/{port}/config", "rb") as file:
                self._acs[port] = parse_acs(file.read(4096))
        return self._acs[port]

    def _read(self, bus_id: str, attribute: str) -> str:
        return pcifiles.read(self.root, bus_id, attribute)

    def _driver(self, bus_id: str) -> str | None:
        try:
            return os.path.basename(os.readlink(f"{self._devices}/{bus_id}/driver"))
        except OSError:
            return None

    def _is_card(self, bus_id: str) -> bool:
        if self._read(bus_id, "vendor") != NVIDIA_VENDOR:
            return False
        return self._read(bus_id, "class").startswith(DISPLAY_CLASSES)

    def _slot(self, bus_id: str, slot_names: dict[str, str]) -> Slot:
        folder = os.path.realpath(f"{self._devices}/{bus_id}")
        path: list[Hop] = []
        # Up to the nearest host bridge, such as pci0000:00. Intel VMD puts a second one below the first.
        for name in reversed(folder.split(os.sep)):
            if not _DEVICE.fullmatch(name):
                break
            max_gen = parse_gen(self._read(name, "max_link_speed"))
            path.insert(0, Hop(name, None, None, max_gen, parse_width(self._read(name, "max_link_width"))))
        node = self._read(bus_id, "numa_node")
        cpus = parse_cpus(self._read(bus_id, "local_cpulist"))
        addresses = (address for hop in reversed(path) for address in (hop.bus_id[:-2], hop.bus_id[:-5]))
        redirects = {hop.bus_id: self._redirects(hop.bus_id) for hop in path[:-1]}
        known = redirects and None not in redirects.values()
        return Slot(
            bus_id,
            self._driver(bus_id),
            int(node) if node.isdecimal() else None,
            cpus,
            tuple(path),
            next((slot_names[address] for address in addresses if address in slot_names), None),
            parse_bar1_bytes(self._read(bus_id, "resource")),
            tuple(port for port, does in redirects.items() if does) if known else None,
            self._port_kind(path),
            self._read(bus_id, "device"),
        )

    def _port_kind(self, path: list[Hop]) -> PortKind:
        chips = [
            f"{self._read(hop.bus_id, 'vendor')} {self._read(hop.bus_id, 'device')}" for hop in path[:-1]
        ]
        makers = (self._read(hop.bus_id, "subsystem_vendor") for hop in path[:-1])
        if (
            any(hop.bus_id[-4:-2] != "00" for hop in path[-1:])  # Below a real port, a card is device 0.
            or any(name.startswith(_HYPERVISORS + _EMULATED_CHIPS) for name in (*chips, *makers))
            or any(hop.max_width == _NO_REAL_WIDTH for hop in path[:-1])
        ):
            return "emulated"
        is_outside = any(self._read(hop.bus_id, "removable") == "removable" for hop in path)
        return "tunnelled" if is_outside or any(map(_TUNNEL_CHIPS.fullmatch, chips)) else "slot"

    def _trained(self, hop: Hop) -> Hop:
        gen, width = pcifiles.trained_link(self.root, hop.bus_id)
        return replace(hop, gen=gen, width=width)
