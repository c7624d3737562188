"""Findings, and what rigd remembers of its cards' troubles."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from rigd.model.links import SlotMemory
from rigd.model.readings import Identity, Suspect
from rigd.runtime.jobfiles import Shortage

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

    def said_of(self, subject: str) -> str:
        """Returns the message without the subject that it begins with, for where that is known."""
        rest = self.message.removeprefix(subject).removesuffix(".")
        return f"it{rest}" if rest.startswith(" ") else rest.removeprefix(": ")


def verdict(findings: Sequence[Finding]) -> Verdict:
    severities = {finding.severity for finding in findings}
    return "fail" if "fail" in severities else "warn" if "warn" in severities else "ok"


class Exclusion(Struct, frozen=True):
    """A drain or a quarantine, which keeps new jobs off a card."""

    kind: Literal["drained", "quarantined"]
    reason: str
    since_unix_s: float
    check: str = ""  # The health check that quarantined the card; empty for a drain.
    evidence: tuple[str, ...] = ()
    rebooted: bool = False  # True once the machine has rebooted since, after which a clean check may lift it.
    xid: int | None = None  # The code of the Xid that caused a quarantine.
    suspect: Suspect | None = None
    repeats: bool = False  # The fault has repeated so often that no clean check lifts the quarantine.
    readings: tuple[str, ...] = ()  # The readings that led up to a quarantine, in words.

    @property
    def awaits_check(self) -> bool:
        return self.rebooted and not self.repeats


class XidCount(Struct):
    code: int
    count: int
    last_unix_s: float
    detail: str | None


class CardMemory(Struct):
    """What is kept of one card across restarts and boots."""

    identity: Identity
    place: str | None = None  # Where it was last seen, as pcie.place_of names slots.
    slot: str | None = None  # The firmware's name for that slot.
    drain: Exclusion | None = None
    quarantine: Exclusion | None = None
    xids: list[XidCount] = []  # The Xids of this boot.


class Accepted(Struct):
    """What `gpu accept` has made rigd forget about one card, which `gpu unaccept` restores."""

    best_gb_per_s: dict[str, float] = {}  # As in `Results`.
    possible_budgets: tuple[str, ...] = ()  # As `maybe` in `CardCabling`.
    removed: CardMemory | None = None


class LogCursor(Struct, frozen=True):
    """A position in the kernel log."""

    origin: str = ""  # Which log it is: the boot's id for /dev/kmsg, or the first line of a plain file.
    position: int = 0  # The number of the next record in /dev/kmsg, or a byte offset in a plain file.


class Ledger(Struct):
    """The stored record of every card and slot that rigd has seen."""

    boot_id: str
    cards: dict[str, CardMemory] = {}  # By UUID.
    slots: dict[str, SlotMemory] = {}  # By place.
    announced: dict[str, Severity] = {}  # The findings that have had their event, by check and bus address.
    cursor: LogCursor = LogCursor()  # How far the kernel log has been acted on.
    reboot_lines: dict[str, str] = {}  # The log's lines that ask for a reboot, by the address that they name.
    dismissed: set[str] = set()  # The owner wants no driver for these cards, named by place and PCI id.
    accepted: dict[str, Accepted] = {}  # By UUID.

    def start_boot(self, boot_id: str) -> None:
        self.boot_id, self.reboot_lines = boot_id, {}
        for slot in self.slots.values():
            slot.loaded_gen = None
        for card in self.cards.values():
            card.xids = []
            if card.quarantine:
                card.quarantine = replace(card.quarantine, rebooted=True)


LogKind = Literal[
    "xid",
    "fell_off",
    "correctable",
    "nonfatal",
    "fatal",
    "contained",  # A port has cut its link off.
    "recovered",
    "unrecovered",  # The kernel's recovery from an error has failed, and the link is still up.
    "given_up",
    "iommu",
    "bar",
    "init_failed",
    "mismatch",
    "reboot",
    "oom",
]
StartFailure = Literal[
    "needs_proprietary", "needs_open", "needs_legacy", "needs_other_version", "firmware", "power"
]


class OomKill(Struct, frozen=True):
    """A process that the kernel has killed for lack of memory."""

    pid: int
    used_bytes: int
    shortage: Shortage


class LogEntry(Struct, frozen=True):
    """A line of the kernel log that matters."""

    kind: LogKind
    bus_id: str | None
    text: str
    code: int = 0  # The Xid's code; 0 for other kinds.
    recovery_action: int | None = None  # Xid 154 names it.
    cause: StartFailure | None = None
    oom_kill: OomKill | None = None


class FanReport(Struct, frozen=True):
    """What the daemon has done to a card's fans, and what it has seen of them."""

    setting: str | None  # rigd's present setting in words, or None while the card controls them.
    turning_percent: int  # The speed that rigd had to set to make every fan turn, or 0.
    is_standing_still: bool
    is_release_overdue: bool


class HostFacts(Struct, frozen=True):
    shm_total_bytes: int | None = None
    shm_free_bytes: int | None = None
    removes_ipc: bool = False  # True if logind removes a user's shared memory when they log out.
    is_container: bool = False
