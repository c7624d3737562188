"""Gathers the signs of trouble, runs the rules over them, and announces what is new."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence

from rigd.base import pcifiles
from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.cards.registry import Registry
from rigd.daemon.events import Events
from rigd.daemon.links import Links
from rigd.daemon.results import ProbeResults
from rigd.host.kernellog import KernelLog, Logged
from rigd.model.cards import Card
from rigd.model.health import Finding, HostFacts, LogEntry
from rigd.model.readings import Fault, Sighting
from rigd.policy.health import card_rules, findings, xids
from rigd.policy.health.errors import Source, Tallies, Tally
from rigd.policy.health.facts import Facts
from rigd.policy.health.slowdown import SlowdownWatch

COUNTERS_EVERY_S = 1.9
LOG_IDLE_S = 0.5
LOG_BUSY_S = 0.01  # This pause between the pieces of a flood leaves the loop to everything else.
DRIVER_CHECK_EVERY_S = 4
DRIVER_CHECK_DEADLINE_S = 20
START_UP_ERRORS_KEPT = 4


class Health:
    def __init__(
        self,
        inventory: Inventory,
        registry: Registry,
        links: Links,
        results: ProbeResults,
        events: Events,
        log: KernelLog,
        read_host: Callable[[], HostFacts],
    ) -> None:
        self.findings: list[Finding] = []
        self.host = HostFacts()
        self.mismatch: Fault | None = None  # New processes would meet it, though the worker does not.
        self._inventory = inventory
        self._registry = registry
        self._links = links
        self._results = results
        self._events = events
        self._log = log
        self._read_host = read_host
        self._seen: dict[str, Sighting] = {}
        self._devices: set[str] = set()
        self._tallies: Tallies = {}
        self._slowdowns = SlowdownWatch()
        self._start_up_errors: dict[str, list[LogEntry]] = {}
        self._announcer = findings.Announcer(registry.ledger.announced)
        self._counted_at = self._driver_checked_at = -float("inf")
        self._mismatch_logged = False
        self._driver_check: asyncio.Task[None] | None = None

    def observe(self) -> None:
        now, nvml = time.monotonic(), self._inventory.nvml
        self._links.observe(self._inventory.sightings, now)
        self._registry.enrol(self._links.paths)
        self._seen = {seen.bus_id: seen for seen in self._inventory.sightings}
        self._devices = {
            *self._seen,
            *(hop.bus_id for seen in self._seen.values() if seen.slot for hop in seen.slot.path),
        }
        self._read_log()  # first, so that a lost card is quarantined for the Xid that says why
        while nvml.xids:
            bus_id, code = nvml.xids.popleft()
            self._take_xid(bus_id, code, None)
        self._registry.notice_losses(now)
        for seen in self._seen.values():
            if seen.answers and seen.asked_at is not None:
                self._slowdowns.observe(seen.bus_id, seen.sensors, seen.asked_at)
                self._count(seen.bus_id, "replays", seen.sensors.replays, now)
        if now - self._counted_at >= COUNTERS_EVERY_S:
            self._counted_at, self.host = now, self._read_host()
            for device in self._devices:
                for kind in pcifiles.AER_KINDS:
                    self._count(
                        device, kind, pcifiles.aer_errors(self._inventory.sysfs.root, device, kind), now
                    )
        self._suspect_driver(now)

    async def follow_log(self) -> None:
        while True:
            self._read_log()
            await asyncio.sleep(LOG_IDLE_S if self._log.caught_up else LOG_BUSY_S)

    def review(
        self,
        cards: Callable[[], list[Card]],
        drifts: Mapping[str, int],
        probe_note: str | None,
        more_findings: Callable[[Sequence[Card]], Sequence[Finding]],
    ) -> list[Card]:
        facts = self.facts(cards(), drifts, probe_note)
        if held := [
            self._seen[card.bus_id] for card in facts.cards if card.hold and card.bus_id in self._seen
        ]:
            for seen in held:
                self._registry.attach(seen, card_rules.evidence(facts, seen.bus_id))
            facts = self.facts(cards(), drifts, probe_note)
        self.findings = findings.find(facts, more_findings(facts.cards))
        for finding in self._announcer.news(self.findings, facts.now):
            self._events.record("health", finding.message, finding.gpus, finding=finding)
        for check, bus_ids in self._announcer.cleared(facts.now).items():
            what = (
                "the incident is over" if check == findings.INCIDENT else f"the check `{check}` passes again"
            )
            self._events.record("recovered", f"{facts.named(bus_ids) or 'this host'}: {what}", bus_ids)
        self._registry.save()
        self._results.save()
        return list(facts.cards)

    def forgive(self, bus_id: str) -> None:
        """Forgets a card's errors so far, since the owner has looked at it."""
        ends = {end for segment in self._links.paths.get(bus_id, ()) for end in segment.ends}
        for (device, _, _), tally in self._tallies.items():
            if device in ends:
                tally.forgive()
        self._slowdowns.past.pop(bus_id, None)
        self._start_up_errors.pop(bus_id, None)

    def facts(self, cards: Sequence[Card], drifts: Mapping[str, int], probe_note: str | None) -> Facts:
        nvml, sightings = self._inventory.nvml, {seen.bus_id: seen for seen in self._inventory.sightings}
        answering = [seen for seen in sightings.values() if seen.answers and seen.bus_id in self._links.paths]
        return Facts(
            now=time.monotonic(),
            cards=cards,
            sightings=sightings,
            paths={seen.bus_id: self._links.paths[seen.bus_id] for seen in answering},
            tallies=self._tallies,
            xids={
                bus_id: card.xids for bus_id, seen in sightings.items() if (card := self._registry.of(seen))
            },
            start_up_errors=self._start_up_errors,
            slowdowns=self._slowdowns,
            drifts=drifts,
            results=self._results.record,
            host=self.host,
            driver_fault=nvml.fault or self.mismatch,
            log_problem=self._log.problem,
            without_xid_events=[
                s.bus_id for s in answering if nvml.watched is not None and s.index not in nvml.watched
            ],
            probe_note=probe_note,
        )

    def _count(self, device: str, source: Source, counter: int | None, now: float) -> None:
        if counter is not None:
            self._tally(device, source, False).read(counter, now)

    def _tally(self, device: str, source: Source, logged: bool) -> Tally:
        if (key := (device, source, logged)) not in self._tallies:
            self._tallies[key] = Tally()
        return self._tallies[key]

    def _read_log(self) -> None:
        for logged in self._log.read():
            self._take(logged)

    def _take(self, logged: Logged) -> None:
        entry, ledger = logged.entry, self._registry.ledger
        if entry.kind == "mismatch":
            self._mismatch_logged = True
            return
        device = entry.bus_id or ""
        if device not in self._devices:  # a card's audio function is on the same link
            device = device[:-1] + "0"
            if device not in self._seen or entry.kind == "bar":
                return
        seen = self._seen.get(device)
        if entry.kind in pcifiles.AER_KINDS:
            tally = self._tally(device, entry.kind, True)
            if logged.live:
                tally.add(1, time.monotonic())
            else:
                tally.found += 1
        elif seen and (entry.kind in ("bar", "init_failed") or self._registry.of(seen) is None):
            kept = self._start_up_errors.setdefault(device, [])
            if entry not in kept and len(kept) < START_UP_ERRORS_KEPT:
                kept.append(entry)
        # An earlier daemon has acted on what lies before the cursor, and the owner may have lifted that.
        elif seen and (
            logged.live
            or logged.cursor.origin != ledger.cursor.origin
            or logged.cursor.position > ledger.cursor.position
        ):
            ledger.cursor = logged.cursor
            if entry.kind == "xid":
                self._take_xid(device, entry.code, entry.text)
            else:
                self._registry.quarantine(seen, "lost", "the kernel log says that it fell off the bus")

    def _take_xid(self, bus_id: str, code: int, detail: str | None) -> None:
        if (seen := self._seen.get(bus_id)) and (card := self._registry.of(seen)):
            xids.count(card.xids, code, detail, time.time())
            meaning = xids.meaning(code)
            if meaning.kind in ("fatal", "stall"):
                self._registry.quarantine(
                    seen, "fatal_xid", f"Xid {code}, {meaning.words}", meaning.kind == "fatal", code
                )

    def _suspect_driver(self, now: float) -> None:
        """Checks a logged mismatch in a new process, since a container's libraries log the same line."""
        checking = self._driver_check is not None and not self._driver_check.done()
        suspect = self._mismatch_logged or self.mismatch or self._inventory.nvml.library_removed
        if suspect and not checking and now - self._driver_checked_at >= DRIVER_CHECK_EVERY_S:
            self._mismatch_logged, self._driver_checked_at = False, now
            self._driver_check = asyncio.create_task(self._check_driver())

    async def _check_driver(self) -> None:
        fault = (await self._inventory.nvml.try_afresh(DRIVER_CHECK_DEADLINE_S)).fault
        self.mismatch = fault if fault and fault.kind in ("mismatch", "no_driver") else None
