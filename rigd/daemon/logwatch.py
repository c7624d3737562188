"""Acts on the kernel log and on Xids, and keeps what the rules need of them."""

import time
from collections import deque
from collections.abc import Mapping

from rigd.base import pcifiles
from rigd.daemon.cards.registry import Registry
from rigd.host.kernellog import KernelLog, Logged
from rigd.model.health import LogEntry, OomKill
from rigd.model.readings import Sighting, Suspect
from rigd.policy.health import recovery, xids
from rigd.policy.health.errors import Tallies
from rigd.policy.health.facts import WHOLE_HOST

START_UP_ERRORS_KEPT = 6
OOM_KILLS_KEPT = 256
OOM_KILLS_KEPT_S = 600  # Their pids are used again.
MOST_PIECES_AT_START = 64
RECOVERY_S = 2  # The kernel gets this long to bring back a link that it has cut off.


class LogWatch:
    def __init__(self, log: KernelLog, registry: Registry, tallies: Tallies) -> None:
        self.log = log
        self.start_up_errors: dict[str, list[LogEntry]] = {}
        self.blocked: dict[
            str, tuple[int, str]
        ] = {}  # The number of each card's IOMMU faults, and the first.
        self.mismatch_logged = False
        self._oom_kills: deque[tuple[float, OomKill]] = deque(maxlen=OOM_KILLS_KEPT)
        self._registry = registry
        self._tallies = tallies
        self._cards: Mapping[str, Sighting] = {}
        self._below: dict[str, list[Sighting]] = {}  # The cards at or below each device.
        self._contained: dict[str, tuple[float, str]] = {}  # For each card, when to give up on it, and why.
        self._has_begun = False

    def follow(self, cards: Mapping[str, Sighting]) -> None:
        self._cards, self._below = cards, {}
        for seen in cards.values():
            for device in {seen.bus_id, *(hop.bus_id for hop in (seen.slot.path if seen.slot else ()))}:
                self._below.setdefault(device, []).append(seen)

    @property
    def devices(self) -> list[str]:
        return list(self._below)

    @property
    def oom_kills(self) -> list[OomKill]:
        return [kill for read_at, kill in self._oom_kills if time.monotonic() - read_at < OOM_KILLS_KEPT_S]

    def read(self) -> None:
        entries, ledger = self.log.read(), self._registry.ledger
        if not self._has_begun:
            self._has_begun = True
            if not self.log.problem and self.log.origin != ledger.cursor.origin:
                ledger.reboot_lines.clear()
            for _ in range(MOST_PIECES_AT_START):  # What is in the log has to count before any job starts.
                entries += [] if self.log.caught_up else self.log.read()
        for logged in entries:
            self._take(logged)
        for bus_id, (due_at, line) in list(self._contained.items()):
            if time.monotonic() >= due_at and bus_id in self._cards:
                self._give_up(self._cards[bus_id], line, stops_job=True)

    def take_xid(self, bus_id: str, code: int, detail: str | None) -> None:
        if (seen := self._cards.get(bus_id)) and (card := self._registry.of(seen)):
            xids.count(card.xids, code, detail, time.time())
            meaning = xids.meaning(code)
            if meaning.kind in ("fatal", "stall"):
                reason = f"Xid {code}, {meaning.words}"
                suspect: Suspect = "bus" if code == xids.FELL_OFF else "driver"
                self._registry.quarantine(seen, "fatal_xid", reason, suspect, meaning.kind == "fatal", code)

    def take_recovery_action(self, seen: Sighting, action: int | None) -> None:
        if action in recovery.RESETS_CARD:
            reason = "the driver says that it needs a reset"
            self._registry.quarantine(seen, "reset", reason, "driver", stops_job=False)

    def _take(self, logged: Logged) -> None:
        entry = logged.entry
        if entry.oom_kill:
            self._oom_kills.append((time.monotonic(), entry.oom_kill))
        elif entry.kind == "mismatch":
            self.mismatch_logged = True
        elif entry.kind == "reboot" and self._is_news(logged):
            self._registry.ledger.reboot_lines[WHOLE_HOST] = entry.text
        elif entry.bus_id is None:
            if entry.kind == "init_failed":
                self._keep(WHOLE_HOST, entry)
        elif entry.bus_id in self._below:
            self._take_for(entry.bus_id, logged)
        # A card's audio function is on the same link.
        elif (card := entry.bus_id[:-1] + "0") in self._cards and entry.kind != "bar":
            self._take_for(card, logged)

    def _take_for(self, device: str, logged: Logged) -> None:
        entry, seen = logged.entry, self._cards.get(device)
        if entry.kind in pcifiles.AER_KINDS:
            tally = self._tallies[device, entry.kind, True]
            if logged.live:
                tally.add(1, time.monotonic())
            else:
                tally.found += 1
        elif entry.kind in ("contained", "recovered", "unrecovered", "given_up"):
            self._take_recovery(device, logged)
        elif seen and entry.kind == "iommu":
            count, first = self.blocked.get(device, (0, entry.text))
            self.blocked[device] = count + 1, first
        elif seen and (entry.kind in ("bar", "init_failed") or self._registry.of(seen) is None):
            self._keep(device, entry)
        elif seen and self._is_news(logged):
            self._take_from_driver(seen, entry)

    def _take_from_driver(self, seen: Sighting, entry: LogEntry) -> None:
        if entry.kind == "fell_off":
            self._registry.quarantine(seen, "lost", "the kernel log says that it fell off the bus", "bus")
            return
        self.take_xid(seen.bus_id, entry.code, entry.text)
        self.take_recovery_action(seen, entry.recovery_action)
        if entry.recovery_action in recovery.REBOOTS_HOST:
            self._registry.ledger.reboot_lines[seen.bus_id] = f"Xid 154 on {seen.bus_id}: {entry.text}"
        elif entry.recovery_action is not None:
            self._registry.ledger.reboot_lines.pop(seen.bus_id, None)

    def _take_recovery(self, device: str, logged: Logged) -> None:
        """The kernel names the port, and what it does there concerns every card below."""
        entry, is_news = logged.entry, self._is_news(logged)
        for seen in self._below[device]:
            if entry.kind == "recovered":
                self._contained.pop(seen.bus_id, None)
            elif self._registry.of(seen) is None:
                self._keep(seen.bus_id, entry)
            elif is_news and entry.kind == "contained":
                self._contained[seen.bus_id] = time.monotonic() + RECOVERY_S * logged.live, entry.text
            elif is_news:
                self._give_up(seen, entry.text, stops_job=entry.kind == "given_up")

    def _give_up(self, seen: Sighting, line: str, stops_job: bool) -> None:
        self._contained.pop(seen.bus_id, None)
        reason = f'the kernel has given it up, with the words "{line}"'
        self._registry.quarantine(seen, "given_up", reason, "bus", stops_job)

    def _keep(self, device: str, entry: LogEntry) -> None:
        """Keeps a start-up error. A record that has grown by a line takes the place of its beginning."""
        kept = [old for old in self.start_up_errors.get(device, ()) if not entry.text.startswith(old.text)]
        if entry.cause or len(kept) < START_UP_ERRORS_KEPT:
            self.start_up_errors[device] = [*kept, entry][-START_UP_ERRORS_KEPT:]

    def _is_news(self, logged: Logged) -> bool:
        """An earlier daemon has acted on what lies before the cursor, and the owner may have lifted that."""
        ledger = self._registry.ledger
        is_read = (
            logged.cursor.origin == ledger.cursor.origin and logged.cursor.position <= ledger.cursor.position
        )
        if logged.live or not is_read:
            ledger.cursor = logged.cursor
        return logged.live or not is_read
