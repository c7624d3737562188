"""A PCI device's link and error counters in sysfs, which the daemon and the probes both read."""

import functools
import os
import re
from typing import Literal

LINK_WIDTHS = (1, 2, 4, 8, 12, 16, 32)
AER_KINDS: tuple[Literal["correctable", "nonfatal", "fatal"], ...] = ("correctable", "nonfatal", "fatal")
_GEN_BY_GT_PER_S = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}


@functools.lru_cache(maxsize=64)
def parse_gen(speed: str) -> int | None:
    """Returns the PCIe generation for '16.0 GT/s PCIe' or an older kernel's '8 GT/s'.

    'Unknown' gives None.
    """
    match = re.match(r"[0-9]+(\.[0-9]+)?", speed)
    return _GEN_BY_GT_PER_S.get(float(match[0])) if match else None


def parse_width(width: str) -> int | None:
    """Returns the number of lanes, or None for 0 (no link), 63 (no answer) and 255 (unknown)."""
    return int(width) if width.isdecimal() and len(width) < 4 and int(width) in LINK_WIDTHS else None


@functools.lru_cache(maxsize=64)  # On a sound rig, all these files read the same.
def parse_aer(content: str) -> int | None:
    """Returns the total in an AER counter file.

    That need not be the sum of the lines above it, whose names may hold spaces.
    """
    counts = {
        name: int(count) for name, count in re.findall(r"^(.*\S) +([0-9]{1,20})\s*$", content, re.MULTILINE)
    }
    totals = (count for name, count in counts.items() if name.startswith("TOTAL_ERR"))
    return next(totals, sum(counts.values())) if counts else None


def read(root: str, bus_id: str, attribute: str) -> str:
    """Returns a device's attribute, which is empty if the file is absent or cannot be read."""
    try:
        descriptor = os.open(f"{root}/bus/pci/devices/{bus_id}/{attribute}", os.O_RDONLY)
        try:  # A file object would double the cost, and there are hundreds of these reads a second.
            return os.read(descriptor, 4096).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def trained_link(root: str, bus_id: str) -> tuple[int | None, int | None]:
    speed, width = read(root, bus_id, "current_link_speed"), read(root, bus_id, "current_link_width")
    return parse_gen(speed), parse_width(width)


def aer_errors(root: str, bus_id: str, kind: str) -> int | None:
    """Returns a device's error count, or None if it has no AER, which is not the same as no errors."""
    return parse_aer(read(root, bus_id, f"aer_dev_{kind}"))
