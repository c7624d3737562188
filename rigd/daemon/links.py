"""Each card's path as it stands, and the measurements that still hold for it."""

from collections.abc import Callable, Sequence

from rigd.costmodel.steptime import Wire
from rigd.daemon.results import ProbeResults
from rigd.model.cards import Card
from rigd.model.config import Config
from rigd.model.links import LinkResult, Segment, SlotMemory
from rigd.model.readings import Sighting
from rigd.policy.jobs.forecast import Bench
from rigd.policy.links import pcie
from rigd.policy.links.linkwatch import LinkWatch


class Links:
    def __init__(
        self, config: Callable[[], Config], results: ProbeResults, slots: dict[str, SlotMemory]
    ) -> None:
        self.paths: dict[str, tuple[Segment, ...]] = {}
        self.wires: dict[str, tuple[Wire, ...]] = {}
        self.watch = LinkWatch(slots)
        self._config = config
        self._results = results
        self._slots = slots

    def observe(self, sightings: Sequence[Sighting], now: float) -> None:
        self.trace(sightings)
        answering = {seen.bus_id: self.paths[seen.bus_id] for seen in sightings if seen.answers}
        before = [(s.loaded_gen, s.best_width, s.resting_width) for s in self._slots.values()]
        self.watch.observe(answering, {seen.bus_id: seen.sensors for seen in sightings}, now)
        if before != [(s.loaded_gen, s.best_width, s.resting_width) for s in self._slots.values()]:
            self.trace(sightings)
        self._check_results(sightings)
        self.rewire(sightings)

    def trace(self, sightings: Sequence[Sighting]) -> None:
        self.paths = {
            seen.bus_id: pcie.segments(
                seen, self._config().settings_for(seen.bus_id, seen.uuid).expect, self._slots
            )
            for seen in sightings
        }

    def rewire(self, sightings: Sequence[Sighting]) -> None:
        results = self._results.record
        self.wires = {
            seen.bus_id: pcie.wires(path, results.links.get(seen.uuid or ""), results.shared)
            for seen in sightings
            if (path := self.paths.get(seen.bus_id))
        }

    def benches(self, cards: Sequence[Card]) -> list[Bench]:
        found = [
            Bench(run, [card for card in cards if card.bus_id in run.gpus])
            for run in self._results.record.allreduces
        ]
        return [bench for bench in found if len(bench.cards) == len(bench.allreduce.gpus)]

    def _check_results(self, sightings: Sequence[Sighting]) -> None:
        by_uuid = {seen.uuid: seen for seen in sightings if seen.uuid}
        self._results.readdress(
            {uuid: seen.bus_id for uuid, seen in by_uuid.items()},
            lambda bus_ids: pcie.nearest_uplink([self.paths.get(bus_id, ()) for bus_id in bus_ids]),
        )
        for result in list(self._results.record.links.values()):
            if self._changed(result, by_uuid.get(result.uuid)):
                self._results.drop(result)

    def _changed(self, result: LinkResult, seen: Sighting | None) -> bool:
        if seen is None or (seen.index is None and not seen.fault):
            return True
        if not seen.answers:
            return False
        path = self.paths[seen.bus_id]
        if [segment.place for segment in path] != [place for place, _, _ in result.places]:
            return True
        return any(
            then and now and then != now
            for segment, (_, gen, width) in zip(path, result.places, strict=True)
            for then, now in ((gen, segment.loaded_gen), (width, segment.working_width))
        )
