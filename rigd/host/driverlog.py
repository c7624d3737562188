"""Reads what NVIDIA's driver writes to the kernel log."""

import re

from rigd.model.health import LogEntry, StartFailure
from rigd.model.values import parse_bus_id

ADDRESS = r"((?:[0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)"
LONGEST_TEXT = 240

_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{ADDRESS}[^)]*\): (\d{{1,4}})\b,? ?(.*)")
_XID_PROCESS = re.compile(r"pid=[^,]*, (?:name=.*?, )?")
_RECOVERY_ACTION = re.compile(r"GPU recovery action changed from .* to 0x([0-9a-fA-F]{1,4})\b")
_REBOOT = re.compile(r"NVRM:? (?:GPU\d* )?(?:\w+: )?uvm encountered global fatal error", re.IGNORECASE)
_BAR = re.compile(rf"NVRM: (?:This PCI I/O region.*NVRM: )?BAR\d is 0M @ 0x0 \(PCI:{ADDRESS}\)")
_ABOUT_CARD = re.compile(rf"NVRM: GPU (?:at )?(?:PCI:)?{ADDRESS}:?(.*)")
# A record of several lines begins so. For a card that is too old, it names the model and no address.
_OPENING = re.compile(rf"NVRM: The NVIDIA (?:GPU {ADDRESS}|.{{1,80}}? GPU installed)")
_SENTENCE_END = re.compile(r"(?<=\w\w|\w\))\.(?= |$)")
_START_FAILURES: dict[str, StartFailure] = {
    "not supported by open": "needs_proprietary",
    "requires use of the NVIDIA open": "needs_open",
    "Legacy driver": "needs_legacy",
    "not supported by the NVIDIA": "needs_other_version",
    "power cables": "power",
}


def _start_failure(words: str) -> StartFailure | None:
    return next((cause for phrase, cause in _START_FAILURES.items() if phrase in words), None)


class DriverLog:
    def __init__(self) -> None:
        self._record: tuple[str | None, str] | None = None  # The card and the words of an unfinished record.

    def parse(self, message: str) -> LogEntry | None:
        if entry := _whole_record(message):
            self._record = None
            return entry
        if opening := _OPENING.match(message):
            self._record = opening[1] and parse_bus_id(opening[1]), ""
        return self._extend(*self._record, message) if self._record else None

    def _extend(self, bus_id: str | None, so_far: str, message: str) -> LogEntry | None:
        """Returns the record's first sentence as far as it has come, once that says what is wrong."""
        words, *later = _SENTENCE_END.split(f"{so_far} {message.replace('NVRM: ', '')}".strip(), 1)
        has_fallen, cause = "fallen off the bus" in words, _start_failure(words)
        self._record = None if later or has_fallen or len(words) > LONGEST_TEXT else (bus_id, words)
        if has_fallen:
            return LogEntry("fell_off", bus_id, words[:LONGEST_TEXT])
        return LogEntry("init_failed", bus_id, words[:LONGEST_TEXT], cause=cause) if cause or later else None


def _whole_record(message: str) -> LogEntry | None:
    shown = message[:LONGEST_TEXT]
    if found := _XID.match(message):
        detail = _XID_PROCESS.sub("", found[3], count=1)  # Not every user may know whose process it was.
        action = _RECOVERY_ACTION.match(detail) if found[2] == "154" else None
        recovery_action = int(action[1], 16) if action else None
        return LogEntry("xid", parse_bus_id(found[1]), detail[:LONGEST_TEXT], int(found[2]), recovery_action)
    if found := _BAR.match(message):
        return LogEntry("bar", parse_bus_id(found[1]), shown)
    if _REBOOT.match(message):
        return LogEntry("reboot", None, shown)
    if message.startswith("NVRM: API mismatch"):
        return LogEntry("mismatch", None, shown)
    if about := _ABOUT_CARD.match(message):
        if "fallen off the bus" in about[2]:
            return LogEntry("fell_off", parse_bus_id(about[1]), shown)
        if (cause := _start_failure(about[2])) or "RmInitAdapter failed" in about[2]:
            return LogEntry("init_failed", parse_bus_id(about[1]), shown, cause=cause)
    return None
