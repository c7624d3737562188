"""Gathers the signs of trouble, runs the rules over them, and announces what is new."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from rigd.base import pcifiles
from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.cards.registry import Registry
from rigd.daemon.events import Events
from rigd.daemon.links import Links
from rigd.daemon.logwatch import LogWatch
from rigd.daemon.results import ProbeResults
from rigd.host.kernellog import KernelLog
from rigd.model.cards import Card
from rigd.model.health import FanReport, Finding, HostFacts, OomKill
from rigd.model.readings import Fault, Sighting
from rigd.policy.health import findings, incidents, recovery, repairs, repeats, resting
from rigd.policy.health.clocks import ClockWatch
from rigd.policy.health.errors import NewErrors, Source, Tallies, Tally
from rigd.policy.health.facts import Facts
from rigd.policy.health.slowdown import SlowdownWatch

COUNTERS_EVERY_S = 1.9
LOG_IDLE_S = 0.5
LOG_BUSY_S = 0.01  # This pause between the pieces of a flood leaves the loop to everything else.
DRIVER_CHECK_EVERY_S = 4
DRIVER_CHECK_DEADLINE_S = 20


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
        fans: Callable[[], Mapping[str, FanReport]],
        lead_up: Callable[[str], tuple[str, ...]],
    ) -> None:
        self.findings: list[Finding] = []
        self.failing: dict[str, str] = {}  # The standing failure of each card that has one, by address.
        self.reboot_signs: list[str] = []
        self.host = HostFacts()
        self.mismatch: Fault | None = None  # New processes would meet it, though the worker does not.
        self._inventory = inventory
        self._registry = registry
        self._links = links
        self._results = results
        self._events = events
        self._read_host = read_host
        self._fans = fans
        self._lead_up = lead_up
        self._new_errors = NewErrors()
        self._seen: dict[str, Sighting] = {}
        self._tallies: Tallies = defaultdict(Tally)
        self._logged = LogWatch(log, registry, self._tallies)
        self._slowdowns = SlowdownWatch()
        self._clocks = ClockWatch()
        self._announcer = findings.Announcer(registry.ledger.announced)
        self._counted_at = self._driver_checked_at = -float("inf")
        self._driver_check: asyncio.Task[None] | None = None

    def observe(self) -> None:
        now, nvml, logged = time.monotonic(), self._inventory.nvml, self._logged
        self._links.observe(self._inventory.sightings, now)
        self._registry.enrol()
        answered_before = {bus_id for bus_id, seen in self._seen.items() if seen.answers}
        self._seen = {seen.bus_id: seen for seen in self._inventory.sightings}
        logged.follow(self._seen)
        logged.read()  # This comes first, so that a lost card is quarantined for the Xid that says why.
        while nvml.xids:
            logged.take_xid(*nvml.xids.popleft(), None)
        refused = {bus_id for bus_id, lines in logged.start_up_errors.items() if any(e.cause for e in lines)}
        self._registry.notice_losses(now, refused)
        for seen in self._seen.values():
            if seen.answers and seen.asked_at is not None:
                if seen.bus_id not in answered_before:  # It has started after all.
                    logged.start_up_errors.pop(seen.bus_id, None)
                logged.take_recovery_action(seen, seen.sensors.recovery_action)
                self._slowdowns.observe(seen.bus_id, seen.sensors, seen.asked_at)
                self._count(seen.bus_id, "replays", seen.sensors.replays, now)
                result = self._results.record.links.get(seen.uuid or "")
                self._registry.logbook.follow_link(seen, self._links.paths[seen.bus_id][-1], result)
        self.reboot_signs = recovery.reboot_signs(
            self._registry.ledger.reboot_lines, self._seen.values(), self._registry.fallen()
        )
        if now - self._counted_at >= COUNTERS_EVERY_S:
            self._counted_at, self.host = now, self._read_host()
            for device in logged.devices:
                for kind in pcifiles.AER_KINDS:
                    self._count(
                        device, kind, pcifiles.aer_errors(self._inventory.sysfs.root, device, kind), now
                    )
        self._suspect_driver(now)

    def take_link_errors(self) -> dict[str, int]:
        """Returns the errors on each card's path since the last call."""
        return self._new_errors.take(self._tallies, self._links.paths)

    @property
    def throttled(self) -> list[str]:
        return [bus_id for bus_id, slowdown in self._slowdowns.active.items() if slowdown.lasted]

    def oom_kills(self) -> Sequence[OomKill]:
        self._logged.read()  # The job may have ended since this pass read the log.
        return self._logged.oom_kills

    async def follow_log(self) -> None:
        while True:
            self._logged.read()
            await asyncio.sleep(LOG_IDLE_S if self._logged.log.caught_up else LOG_BUSY_S)

    def review(
        self,
        cards: Callable[[], list[Card]],
        drifts: Mapping[str, int],
        probe_note: str | None,
        more_findings: Callable[[Sequence[Card]], Sequence[Finding]],
    ) -> list[Card]:
        facts = self.facts(cards(), drifts, probe_note)
        for card in facts.cards:
            seen = facts.sightings[card.bus_id]
            if seen.answers and seen.identity and seen.asked_at is not None:
                self._clocks.observe(card, seen.identity, seen.sensors, seen.asked_at)
        if held := [facts.sightings[card.bus_id] for card in facts.cards if card.hold]:
            for seen in held:
                self._registry.attach(seen, incidents.evidence(facts, seen.bus_id), self._lead_up)
            facts = self.facts(cards(), drifts, probe_note)
        found = findings.find(facts, more_findings(facts.cards))
        self._notice_repairs(facts, found)
        self.findings = [self._with_past(facts, each) for each in found]
        self.failing = findings.standing_failures(self.findings, facts.cards)
        self._announce(facts)
        self._registry.save()
        self._results.save()
        return list(facts.cards)

    def _notice_repairs(self, facts: Facts, found: Sequence[Finding]) -> None:
        logbook = self._registry.logbook
        standing = (each for each in found if each.severity != "info" and each.check in repeats.FAULTS)
        troubled = {bus_id for finding in standing for bus_id in finding.gpus}
        for bus_id in facts.paths.keys() - troubled:
            seen = facts.sightings[bus_id]
            for fault in logbook.unrepaired(seen):
                if proof := repairs.proof(
                    fault, facts.paths[bus_id], facts.results.links.get(seen.uuid or "")
                ):
                    logbook.add_repair(seen, fault.fault, proof)
                    self._events.record(
                        "recovered",
                        f"{facts.named([bus_id])} is {repairs.verdict(fault.fault)}: {proof}",
                        [bus_id],
                    )

    def _with_past(self, facts: Facts, finding: Finding) -> Finding:
        """Notes a card's fault in the logbook, and adds what swaps have shown of it."""
        if finding.check == "drained":
            repaired = (
                f"{card.label} is {words}"
                for card in facts.cards
                if card.hold and card.bus_id in finding.gpus
                for words in self._registry.logbook.repairs_since(
                    facts.sightings[card.bus_id], card.hold.since_unix_s
                )
            )
            return replace(finding, evidence=tuple(repaired))
        if finding.severity == "info" or len(finding.gpus) != 1 or finding.check not in repeats.FAULTS:
            return finding
        (card,) = (card for card in facts.cards if card.bus_id in finding.gpus)
        seen = facts.sightings[card.bus_id]
        result, path = facts.results.links.get(seen.uuid or ""), facts.paths.get(card.bus_id, ())
        rates_gb_per_s = repairs.rates_gb_per_s(repeats.FAULTS[finding.check], path, result)
        self._registry.take_finding(seen, card, finding, facts.now, rates_gb_per_s)
        is_fall = card.hold is not None and card.hold.suspect == "bus" and finding.check == "fatal_xid"
        said = self._registry.logbook.conclusions(seen).get(
            "lost" if is_fall else repeats.FAULTS[finding.check]
        )
        return replace(finding, evidence=(*finding.evidence, said)) if said else finding

    def _announce(self, facts: Facts) -> None:
        for finding in self._announcer.news(self.findings, facts.now):
            self._events.record("health", finding.message, finding.gpus, finding=finding)
        awake = [bus_id for bus_id, seen in facts.sightings.items() if resting.is_awake(seen.sensors)]
        for check, bus_ids in self._announcer.cleared(facts.now, awake).items():
            what = (
                "the incident is over" if check == findings.INCIDENT else f"the check `{check}` passes again"
            )
            self._events.record("recovered", f"{facts.named(bus_ids) or 'this host'}: {what}", bus_ids)

    def forgive(self, bus_id: str) -> None:
        """Forgets a card's errors so far, since the owner has looked at it."""
        ends = {end for segment in self._links.paths.get(bus_id, ()) for end in segment.ends}
        for (device, _, _), tally in self._tallies.items():
            if device in ends:
                tally.forgive()
        self._slowdowns.past.pop(bus_id, None)
        self._clocks.forget(bus_id)
        self._logged.blocked.pop(bus_id, None)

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
            start_up_errors=self._logged.start_up_errors,
            slowdowns=self._slowdowns,
            drifts=drifts,
            results=self._results.record,
            host=self.host,
            driver_fault=nvml.fault or self.mismatch,
            log_problem=self._logged.log.problem,
            without_xid_events=[
                s.bus_id for s in answering if nvml.watched is not None and s.index not in nvml.watched
            ],
            probe_note=probe_note,
            reboot_signs=self.reboot_signs,
            stalled=self._inventory.stalled,
            blocked=self._logged.blocked,
            stuck=self._clocks.stuck,
            dismissed=[bus_id for bus_id, seen in sightings.items() if self._registry.is_dismissed(seen)],
            fans=self._fans(),
        )

    def _count(self, device: str, source: Source, counter: int | None, now: float) -> None:
        if counter is not None:
            self._tallies[device, source, False].read(counter, now)

    def _suspect_driver(self, now: float) -> None:
        """Checks a logged mismatch in a new process, since a container's libraries log the same line."""
        checking = self._driver_check is not None and not self._driver_check.done()
        suspect = self._logged.mismatch_logged or self.mismatch or self._inventory.nvml.library_removed
        if suspect and not checking and now - self._driver_checked_at >= DRIVER_CHECK_EVERY_S:
            self._logged.mismatch_logged, self._driver_checked_at = False, now
            self._driver_check = asyncio.create_task(self._check_driver())

    async def _check_driver(self) -> None:
        fault = (await self._inventory.nvml.try_afresh(DRIVER_CHECK_DEADLINE_S)).fault
        self.mismatch = fault if fault and fault.kind in ("mismatch", "no_driver") else None
