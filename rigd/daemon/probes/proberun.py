"""Carries one probe out on cards that it has been given, and records what comes of it."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rigd.base import text
from rigd.daemon.cards.inventory import Inventory
from rigd.daemon.cards.registry import Registry
from rigd.daemon.events import Events
from rigd.daemon.links import Links
from rigd.daemon.results import ProbeResults
from rigd.host.probe import Copied, Doing, Failed, Line, Reduced, Runner, Together
from rigd.model.cards import Card, name_cards
from rigd.model.jobs import Order
from rigd.model.links import Allreduce, LinkResult, Sharing
from rigd.model.probes import Probe, Trouble
from rigd.model.readings import Sighting
from rigd.policy.health.errors import WARN_PER_MINUTE
from rigd.policy.links import pcie
from rigd.policy.probes import Env
from rigd.runtime.probes.report import ProbeProgram, Target, Task


class ProbeRun:
    def __init__(
        self,
        probe: Probe,
        runner: Runner,
        inventory: Inventory,
        registry: Registry,
        links: Links,
        results: ProbeResults,
        events: Events,
        changed: Callable[[], None],
    ) -> None:
        self.probe = probe
        self._runner = runner
        self._inventory = inventory
        self._registry = registry
        self._links = links
        self._results = results
        self._events = events
        self._changed = changed

    def update(self, **changes: object) -> None:
        if (probe := replace(self.probe, **changes)) != self.probe:
            self.probe = probe
            self._changed()

    def close(self) -> None:
        if not self.probe.ended:
            self.update(state="cancelled", doing="cancelled")

    def note(self, line: str) -> None:
        self.update(notes=(*self.probe.notes, line))

    def error(self, line: str) -> None:
        self.update(errors=(*self.probe.errors, line))

    async def copies(self, cards: Sequence[Card]) -> None:
        """Measures each card's link. A card that takes the probe down costs only its own result."""
        while cards:
            done: set[int] = set()
            failure = await self._copy_once(cards, done)
            rest = [card for index, card in enumerate(cards) if index not in done]
            if failure is None:
                return
            culprits = rest if failure.card is None else [cards[failure.card]]
            self._fail(culprits or cards, failure.message)
            cards = [card for card in rest if card not in culprits]

    async def allreduce(
        self, cards: Sequence[Card], ladder: Sequence[Env], like: Order | None = None
    ) -> Failed | None:
        """Returns the first failure if nothing worked."""
        first: Failed | None = None
        for env in ladder:
            how = f" with {text.variables(env)}" if env else ""
            self.update(doing=f"all-reduce on {name_cards(cards)}{how}")
            lines: list[Line] = []
            failure = await self._runner.run(self._task("allreduce", cards), cards, env, lines.append, like)
            if not failure and (found := next((line for line in lines if isinstance(line, Reduced)), None)):
                self._take_allreduce(cards, found, env)
                return None
            first = first or failure or Failed(None, "it gave no result", True)
            self.note(f"All-reduce{how} failed: {(failure or first).message}.")
            if not first.started or not all(self._seen(card).answers for card in cards):
                break
        return first

    def allreduce_failed(self, cards: Sequence[Card], failure: Failed) -> None:
        self.error(f"All-reduce failed on {name_cards(cards)}: {failure.message}.")
        if failure.started and all(self._seen(card).answers for card in cards):
            self._results.note_allreduce_failure(
                Trouble(tuple(card.bus_id for card in cards), failure.message)
            )

    async def pulse(self, card: Card, seconds: float) -> None:
        self.update(doing=f"pulsing the load on {card.label}")
        if failure := await self._runner.run(
            self._task("pulse", [card], seconds), [card], {}, lambda _: None
        ):
            self.error(f"The load on {card.label} failed: {failure.message}.")

    async def _copy_once(self, cards: Sequence[Card], done: set[int]) -> Failed | None:
        replays = {card.bus_id: self._seen(card).sensors.replays for card in cards}
        self.update(doing="starting torch")

        def take(line: Line) -> None:
            if isinstance(line, Doing):
                verb = "opening" if line.step == "open" else "copying to and from"
                self.update(
                    doing="copying to many cards at once"
                    if line.card is None
                    else f"{verb} {cards[line.card].label}"
                )
            elif isinstance(line, Together):
                self._take_together(cards, line)
            elif isinstance(line, Copied | Failed) and line.card is not None:
                card = cards[line.card]
                done.add(line.card)
                if isinstance(line, Copied):
                    self._take_copy(card, line, replays[card.bus_id])
                else:
                    self._fail([card], line.message)
                self.update(steps_done=self.probe.steps_done + 1)

        return await self._runner.run(self._task("copies", cards), cards, {}, take)

    def _fail(self, cards: Sequence[Card], message: str) -> None:
        self._results.note_failure(_uuids(cards), f"the link probe failed: {text.printable(message)}")
        self.error(f"The link probe failed on {name_cards(cards)}: {message}.")

    def _take_copy(self, card: Card, copied: Copied, replays_before: int | None) -> None:
        seen, uuid = self._seen(card), card.uuid or ""
        for segment, (gen, width) in zip(self._links.paths[card.bus_id], copied.links, strict=False):
            if proven := max(gen or 0, segment.gen or 0) if gen else None:
                self._links.watch.prove(segment.place, proven, width)
        self._links.trace(self._inventory.sightings)
        path = self._links.paths[card.bus_id]
        narrowest, replays = pcie.narrowest(path), seen.sensors.replays
        result = LinkResult(
            bus_id=card.bus_id,
            uuid=uuid,
            measured_unix_s=time.time(),
            h2d_gb_per_s=round(copied.h2d_gb_per_s, 2),
            d2h_gb_per_s=round(copied.d2h_gb_per_s, 2),
            both_gb_per_s=round(copied.both_gb_per_s, 2),
            together_gb_per_s=round(copied.h2d_gb_per_s, 2) if len(self.probe.gpus) == 1 else None,
            theoretical_gb_per_s=narrowest.gb_per_s if narrowest else None,
            gen=path[-1].loaded_gen,
            width=copied.links[-1][1] or path[-1].working_width,
            aer_errors=copied.aer_errors,
            replays=None if replays is None or replays_before is None else max(0, replays - replays_before),
            bad_bytes=copied.bad_bytes,
            places=tuple((segment.place, segment.loaded_gen, segment.working_width) for segment in path),
            best_gb_per_s=0,
        )
        self.update(links=(*self.probe.links, self._results.add_link(result, path[-1].place)))
        if copied.bad_bytes:
            what = f"{text.counted(copied.bad_bytes, 'byte')} came back changed from a copy to the card"
            self._registry.quarantine(seen, "corruption", f"it corrupts data: {what}", "bus")
            self.error(f"{card.label} corrupts data: {what}.")
        elif card.hold and card.hold.awaits_check and (copied.aer_errors or 0) >= WARN_PER_MINUTE:
            self._fail([card], f"{copied.aer_errors:,} AER errors during the copies, so it stays quarantined")
        elif card.hold and card.hold.awaits_check:
            self._registry.release(uuid)
            self._events.record(
                "card", f"{card.label} passed a check after the reboot, and is back", [card.bus_id]
            )

    def _take_together(self, cards: Sequence[Card], together: Together) -> None:
        alone = {result.bus_id: result.h2d_gb_per_s for result in self.probe.links}
        groups = []
        for uplink, members, rate in together.groups:
            gpus = tuple(cards[index].bus_id for index in sorted(members))
            groups.append(
                Sharing(gpus, uplink, round(rate, 2), round(sum(alone[bus_id] for bus_id in gpus), 2))
            )
        rates = {cards[index].uuid or "": round(rate, 2) for index, rate in together.gb_per_s}
        self._results.add_together(rates, groups, [card.bus_id for card in cards])
        measured = tuple(self._results.record.links.get(result.uuid, result) for result in self.probe.links)
        self.update(links=measured, shared=(*self.probe.shared, *groups))

    def _take_allreduce(self, cards: Sequence[Card], found: Reduced, env: Env) -> None:
        run = Allreduce(
            tuple(card.bus_id for card in cards),
            time.time(),
            round(found.busbw_gb_per_s, 3),
            round(found.algbw_gb_per_s, 3),
            found.size_bytes,
            env,
            found.host_busbw_gb_per_s and round(found.host_busbw_gb_per_s, 3),
            found.host_problem and text.printable(found.host_problem),
        )
        self.update(allreduce=run)
        present = {seen.bus_id for seen in self._inventory.sightings if seen.answers}
        self._results.add_allreduce(run, present, is_bench=self.probe.kind == "bench")

    def _seen(self, card: Card) -> Sighting:
        return next(
            (seen for seen in self._inventory.sightings if seen.uuid == card.uuid), Sighting(card.bus_id)
        )

    def _task(self, kind: ProbeProgram, cards: Sequence[Card], seconds: float = 0) -> Task:
        paths = {card.bus_id: self._links.paths[card.bus_id] for card in cards}
        targets = [
            Target(
                cpus=list(slot.cpus) if (slot := self._seen(card).slot) else [],
                links=[(segment.bus_id, segment.expected_gen) for segment in paths[card.bus_id]],
                devices=[hop.bus_id for hop in card.path],
            )
            for card in cards
        ]
        uplinks = {
            uplink: [list(paths).index(b) for b in below] for uplink, below in pcie.uplinks(paths).items()
        }
        return Task(
            with_host_buffer=self.probe.kind == "bench",
            kind=kind,
            cards=targets,
            uplinks=uplinks,
            sysfs_root=self._inventory.sysfs.root,
            seconds=seconds,
            driver_version=self._inventory.driver_version,
        )


def _uuids(cards: Sequence[Card]) -> list[str]:
    return [card.uuid or "" for card in cards]
