"""Finds what matters in the kernel log, in /dev/kmsg's record form or as dmesg and syslog print it."""

import re

from rigd.model.health import LogEntry, LogKind
from rigd.model.values import parse_bus_id

LONGEST_TEXT = 240
WORTH_PARSING = re.compile(rb"NVRM|PCIe Bus Error|Hardware Error|aer_status|BAR ")

# Every pattern is matched at the start of the message. Further on, a user could have chosen the words,
# as the name of a file in an audit line.
_PREFIX = re.compile(
    r"(?:\d+,\d+,\d+,[^;]*;|(?:<\d+>)?(?:[\w:+., -]{15,110}? kernel: )?(?:\[[^\]]{1,40}\]){0,2})\s*"
)
_ADDRESS = r"((?:[0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)]*\): (\d{{1,4}})\b,? ?(.*)")
_XID_PROCESS = re.compile(r"pid=[^,]*, (?:name=.*?, )?")
_ABOUT_CARD = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?(?:PCI:)?{_ADDRESS}:?(.*)")
_BUS_ERROR = re.compile(rf"\S+ {_ADDRESS}: (?:AER: )?PCIe Bus Error: severity=([^,]*)")
_AER_STATUS = re.compile(rf"\S+ {_ADDRESS}: (?:AER: )?aer_status: 0x0*[1-9a-f]")
_FIRMWARE = re.compile(r"(?:\{\d+\})?\[Hardware Error\]: +(.*)")
_BAR = re.compile(rf"\S+ {_ADDRESS}: BAR \d+(?=.*\[mem).*(?:no space|failed to assign|can't assign)")
_DRIVER_BAR = re.compile(rf"NVRM: (?:This PCI I/O region.*NVRM: )?BAR\d is 0M @ 0x0 \(PCI:{_ADDRESS}\)")


def _severity(words: str) -> LogKind:
    words = words.lower()
    if "non-fatal" in words or "recoverable" in words:
        return "nonfatal"
    return "fatal" if "fatal" in words else "correctable"


class LogParser:
    """Parses the log line by line, and remembers enough for the reports that take several lines."""

    def __init__(self) -> None:
        self._card: str | None = None  # The card that the driver last named.
        self._firmware_severity: LogKind = "correctable"
        self._firmware_device: str | None = None

    def parse(self, line: str) -> LogEntry | None:
        prefix = _PREFIX.match(line)
        # Firmware's own tag looks like a time stamp.
        start = min(prefix.end() if prefix else 0, (line + "[Hardware Error]").index("[Hardware Error]"))
        message = " ".join(line[start:].replace("\\x0a", " ").split())
        shown = message[:LONGEST_TEXT]
        if found := _BUS_ERROR.match(message):
            return LogEntry(_severity(found[2]), parse_bus_id(found[1]), shown)
        if found := _XID.match(message):
            # Not every user may know whose process it was.
            detail = _XID_PROCESS.sub("", found[3], count=1)
            return LogEntry("xid", parse_bus_id(found[1]), detail[:LONGEST_TEXT], int(found[2]))
        if found := _BAR.match(message) or _DRIVER_BAR.match(message):
            return LogEntry("bar", parse_bus_id(found[1]), shown)
        if found := _FIRMWARE.match(message):
            return self._from_firmware(found[1])
        if found := _AER_STATUS.match(message):
            # The kernel prints this after firmware's report, but limits the rate of that report alone.
            counted, self._firmware_device = self._firmware_device == parse_bus_id(found[1]), None
            return None if counted else LogEntry(self._firmware_severity, parse_bus_id(found[1]), shown)
        return self._from_driver(message) if message.startswith("NVRM: ") else None

    def _from_firmware(self, words: str) -> LogEntry | None:
        if found := re.match(r"(?:event severity|Error \d+, type): (\w+)", words):
            self._firmware_severity = _severity(found[1])
        elif found := re.match(rf"device_id: {_ADDRESS}", words):
            self._firmware_device = parse_bus_id(found[1])
            return LogEntry(
                self._firmware_severity, self._firmware_device, f"firmware reports a PCIe error, {words}"
            )
        return None

    def _from_driver(self, message: str) -> LogEntry | None:
        shown = message[:LONGEST_TEXT]
        if message.startswith("NVRM: API mismatch"):
            return LogEntry("mismatch", None, shown)
        about = _ABOUT_CARD.match(message)
        self._card = parse_bus_id(about[1]) if about else self._card
        continues = re.match(r"NVRM: (system has )?fallen off the bus", message)
        if self._card and (continues or (about and "fallen off the bus" in about[2])):
            return LogEntry("fell_off", self._card, shown)
        if about and re.search("RmInitAdapter failed|power cables", about[2]):
            return LogEntry("init_failed", self._card, shown)
        return None
