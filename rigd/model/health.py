"""Findings, and what rigd remembers of its cards' troubles."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from rigd.model.links import SlotMemory
from rigd.model.readings import Identity

Severity = Literal["info", "warn", "fail"]
Verdict = Literal["ok", "warn", "fail"]
GRAVITY: dict[Severity, int] = {"info": 0, "warn": 1, "fail": 2}


class Finding(Struct, frozen=True):
    check: str
    severity: Severity
    gpus: tuple[str, ...]
    message: str
    advice: str
    cost: str | None = None
    evidence: tuple[str, ...] = ()


def verdict(findings: Sequence[Finding]) -> Verdict:
    severities = {finding.severity for finding in findings}
    return "fail" if "fail" in severities else "warn" if "warn" in severities else "ok"


class Exclusion(Struct, frozen=True):
    """Keeps new jobs off a card."""

    kind: Literal["drained", "quarantined"]
    reason: str
    since_unix_s: float
    check: str = ""  # that quarantined it
    evidence: tuple[str, ...] = ()
    rebooted: bool = False  # since then, so that a clean check may lift it


class XidCount(Struct):
    code: int
    count: int
    last_unix_s: float
    detail: str | None


class CardMemory(Struct):
    identity: Identity
    place: str | None = None
    slot: str | None = None
    drain: Exclusion | None = None
    quarantine: Exclusion | None = None
    xids: list[XidCount] = []  # of this boot


class LogCursor(Struct, frozen=True):
    origin: str = ""  # the boot, or the file
    position: int = 0


class Ledger(Struct):
    boot_id: str
    cards: dict[str, CardMemory] = {}  # by UUID
    slots: dict[str, SlotMemory] = {}  # by place
    announced: dict[str, Severity] = {}  # findings that have had their event
    cursor: LogCursor = LogCursor()  # how far the kernel log has been acted on
    fans: set[str] = set()  # cards whose fans `gpu identify` may have taken over

    def start_boot(self, boot_id: str) -> None:
        self.boot_id, self.fans = boot_id, set()
        for slot in self.slots.values():
            slot.loaded_gen = None
        for card in self.cards.values():
            card.xids = []
            if held := card.quarantine:
                card.quarantine = Exclusion(
                    held.kind, held.reason, held.since_unix_s, held.check, held.evidence, True
                )


LogKind = Literal["xid", "fell_off", "correctable", "nonfatal", "fatal", "bar", "init_failed", "mismatch"]


class LogEntry(Struct, frozen=True):
    """A line of the kernel log that matters."""

    kind: LogKind
    bus_id: str | None
    text: str
    code: int = 0


class HostFacts(Struct, frozen=True):
    shm_total_bytes: int | None = None
    shm_free_bytes: int | None = None
    removes_ipc: bool = False  # logind, when a user logs out
