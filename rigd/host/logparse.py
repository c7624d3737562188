"""Finds what matters in the kernel log, in /dev/kmsg's record form or as dmesg and syslog print it."""

import re

from rigd.host.driverlog import ADDRESS, LONGEST_TEXT, DriverLog
from rigd.model.health import LogEntry, LogKind, OomKill
from rigd.model.values import parse_bus_id

WORTH_PARSING = re.compile(
    rb"NVRM|PCIe Bus Error|Hardware Error|aer_status|BAR |recover|containment|reset|giving up|inaccessible"
    rb"|Event logged|IO_PAGE_FAULT|Request device|smmu|firmware load|Killed process"
)

# Every pattern is matched at the start of the message. Further on, a user could have chosen the words,
# as the name of a file in an audit line.
_PREFIX = re.compile(
    r"(?:\d+,\d+,\d+,[^;]*;"
    r"|(?:<\d+>|kern *: *\w+ *: )?(?:(?:[\w:+., -]{15,110}? )?kernel: )?(?:\[[^\]]{1,40}\]){0,2})\s*"
)
_NEWLINE = re.compile(r"\\x0a|#012")  # /dev/kmsg and rsyslog write one inside a record so.
_OF_DEVICE = re.compile(rf"\S+ {ADDRESS}(?::pcie\w+)?: (?:(?:AER|DPC|EDR): )*(.*)")
_FIRMWARE = re.compile(r"(?:\{\d+\})?\[Hardware Error\]: +(.*)")
_BAR = re.compile(r"BAR \d+(?=.*\[mem).*(?:no space|failed to assign|can't assign)")
_GIVEN_UP = re.compile(
    r"(?:device |DPC )?recovery failed|can't recover|(?:subordinate device|link) reset.* failed"
    r"|not ready \d+ ?ms after .*giving up|(?:unable to|can't) change power state.*inaccessible",
    re.IGNORECASE,
)
_RECOVERED = re.compile(r"device recovery successful|DPC port successfully recovered", re.IGNORECASE)
# Kernels before 5.1 give the cause on a line of its own. The process's name may hold anything.
_OOM_KILL = re.compile(
    r"(Memory cgroup )?(?:out of memory[^:]*: )?Killed process (\d{1,9})\b.*total-vm:(.*)", re.IGNORECASE
)
# These are the IOMMUs of AMD, Intel and Arm. The first pattern has the device among the event's fields.
_IOMMU = tuple(
    map(
        re.compile,
        (
            rf"(?:\S+ \S+: )?(?:AMD-Vi: )?(?:Event logged \[\w+|IO_PAGE_FAULT) device={ADDRESS}",
            rf"\S+ {ADDRESS}: (?:AMD-Vi: )?Event logged \[",
            rf"(?:dmar: )?DMAR: ?\[[^\]]+\] Request device \[{ADDRESS}\]",
            rf"arm-smmu\S* \S+: event: \w+ client: {ADDRESS}",
        ),
    )
)


def _severity(words: str) -> LogKind:
    words = words.lower()
    if "non-fatal" in words or "recoverable" in words:
        return "nonfatal"
    return "fatal" if "fatal" in words else "correctable"


class LogParser:
    """Parses the log line by line, and remembers enough for the reports that take several lines."""

    def __init__(self) -> None:
        self._driver = DriverLog()
        self._firmware_severity: LogKind = "correctable"
        self._firmware_device: str | None = None
        self._link_is_up = False  # It is True while the kernel handles an error that has left the link up.

    def parse(self, line: str) -> LogEntry | None:
        prefix = _PREFIX.match(line)
        # Firmware's own tag looks like a time stamp.
        start = min(prefix.end() if prefix else 0, (line + "[Hardware Error]").index("[Hardware Error]"))
        entry = self._parse(" ".join(_NEWLINE.sub(" ", line[start:]).split()))
        if entry and entry.kind in ("nonfatal", "fatal", "contained"):
            self._link_is_up = entry.kind == "nonfatal"
        return entry

    def _parse(self, message: str) -> LogEntry | None:
        shown = message[:LONGEST_TEXT]
        if message.startswith("NVRM"):
            return self._driver.parse(message)
        if found := _FIRMWARE.match(message):
            return self._from_firmware(found[1])
        if found := _OOM_KILL.match(message):
            used_bytes = 1024 * sum(map(int, re.findall(r"(?:anon|shmem)-rss:(\d{1,15})kB", found[3])))
            return LogEntry(
                "oom",
                None,
                shown,
                oom_kill=OomKill(int(found[2]), used_bytes, "limit" if found[1] else "host"),
            )
        about = _OF_DEVICE.match(message)
        if about and (kind := self._kind_for_device(parse_bus_id(about[1]), about[2])):
            return LogEntry(
                kind, parse_bus_id(about[1]), shown, cause="firmware" if kind == "init_failed" else None
            )
        plain = message.replace("0x", "")  # Some kernels write Intel's addresses as 0x21:0x00.0.
        found = next(filter(None, (pattern.match(plain) for pattern in _IOMMU)), None)
        return LogEntry("iommu", parse_bus_id(found[1]), shown) if found else None

    def _kind_for_device(self, bus_id: str | None, words: str) -> LogKind | None:
        if found := re.match("PCIe Bus Error: severity=([^,]*)", words):
            return _severity(found[1])
        if re.match("aer_status: 0x0*[1-9a-f]", words):
            # The kernel prints this after firmware's report, but limits the rate of that report alone.
            counted, self._firmware_device = self._firmware_device == bus_id, None
            return None if counted else self._firmware_severity
        if _GIVEN_UP.match(words):
            return "unrecovered" if self._link_is_up and "recover" in words else "given_up"
        if _RECOVERED.match(words):
            return "recovered"
        if re.match("(?:DPC )?containment event", words):
            return "contained"
        if re.match(r"Direct firmware load for nvidia/\S+ failed", words):
            return "init_failed"
        return "bar" if _BAR.match(words) else None

    def _from_firmware(self, words: str) -> LogEntry | None:
        if found := re.match(r"(?:event severity|Error \d+, type): (\w+)", words):
            self._firmware_severity = _severity(found[1])
        elif found := re.match(rf"device_id: {ADDRESS}", words):
            self._firmware_device = parse_bus_id(found[1])
            return LogEntry(
                self._firmware_severity, self._firmware_device, f"firmware reports a PCIe error, {words}"
            )
        return None
