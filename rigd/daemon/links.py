"""Each card's path as it stands, and the measurements that still hold for it."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rigd.costmodel.steptime import Wire
from rigd.daemon.store.store import Store
from rigd.model.cards import Card
from rigd.model.config import Config
from rigd.model.links import LinkResult, Segment, Sharing, SlotMemory
from rigd.model.probes import Results
from rigd.model.readings import Sighting
from rigd.policy.jobs.forecast import Bench
from rigd.policy.links import pcie
from rigd.policy.links.linkwatch import LinkWatch


class Links:
    def __init__(
        self, config: Callable[[], Config], store: Store, slots: dict[str, SlotMemory], boot_id: str
    ) -> None:
        self.paths: dict[str, tuple[Segment, ...]] = {}
        self.wires: dict[str, tuple[Wire, ...]] = {}
        self.watch = LinkWatch(slots)
        self.results = results = store.record(Results) or Results(boot_id)
        self._config = config
        self._store = store
        self._slots = slots
        if results.boot_id != boot_id:
            why = "the machine went down during a probe"
            results.barred |= dict.fromkeys(results.attempt, why)
            results.boot_id, results.failed, results.losses_checked = boot_id, {}, set()
            results.nccl_broken = results.allreduce_failure = None
        results.attempt = []

    def observe(self, sightings: Sequence[Sighting], now: float) -> None:
        self.trace(sightings)
        answering = {seen.bus_id: self.paths[seen.bus_id] for seen in sightings if seen.answers}
        before = [(s.loaded_gen, s.best_width, s.resting_width) for s in self._slots.values()]
        self.watch.observe(answering, {seen.bus_id: seen.sensors for seen in sightings}, now)
        if before != [(s.loaded_gen, s.best_width, s.resting_width) for s in self._slots.values()]:
            self.trace(sightings)
        self._readdress(sightings)
        self._drop_stale(sightings)
        self.rewire(sightings)

    def trace(self, sightings: Sequence[Sighting]) -> None:
        self.paths = {
            seen.bus_id: pcie.segments(
                seen, self._config().settings_for(seen.bus_id, seen.uuid).expect, self._slots
            )
            for seen in sightings
        }

    def rewire(self, sightings: Sequence[Sighting]) -> None:
        results = self.results
        self.wires = {
            seen.bus_id: pcie.wires(path, results.links.get(seen.uuid or ""), results.shared)
            for seen in sightings
            if (path := self.paths.get(seen.bus_id))
        }

    def benches(self, cards: Sequence[Card]) -> list[Bench]:
        found = [
            Bench(run, [card for card in cards if card.bus_id in run.gpus]) for run in self.results.allreduces
        ]
        return [bench for bench in found if len(bench.cards) == len(bench.allreduce.gpus)]

    def forget_best(self, uuid: str) -> None:
        results = self.results
        results.best_gb_per_s = {
            key: rate for key, rate in results.best_gb_per_s.items() if not key.startswith(uuid)
        }
        if result := results.links.get(uuid):
            results.links[uuid] = replace(result, best_gb_per_s=result.gb_per_s)

    def save(self) -> None:
        with self._store.attempting("the measurements"):
            self._store.save_record(self.results)

    def _readdress(self, sightings: Sequence[Sighting]) -> None:
        """Measurements stay with cards that have been given other addresses."""
        results, today = self.results, {seen.uuid: seen.bus_id for seen in sightings}
        shifted = {each.bus_id: today.get(uuid, each.bus_id) for uuid, each in results.links.items()}
        if all(then == now for then, now in shifted.items()):
            return

        def readdressed(gpus: Sequence[str]) -> tuple[str, ...]:
            return tuple(shifted.get(bus_id, bus_id) for bus_id in gpus)

        def shared_today(group: Sharing) -> Sharing:
            gpus = readdressed(group.gpus)
            uplink = group.uplink and pcie.nearest_uplink([self.paths.get(bus_id, ()) for bus_id in gpus])
            return replace(group, gpus=gpus, uplink=uplink)

        results.links = {
            uuid: replace(each, bus_id=shifted[each.bus_id]) for uuid, each in results.links.items()
        }
        results.shared = list(map(shared_today, results.shared))
        results.allreduces = [replace(run, gpus=readdressed(run.gpus)) for run in results.allreduces]

    def _drop_stale(self, sightings: Sequence[Sighting]) -> None:
        results, by_uuid = self.results, {seen.uuid: seen for seen in sightings}
        stale = [result for uuid, result in results.links.items() if self._changed(result, by_uuid.get(uuid))]
        for result in stale:
            del results.links[result.uuid]
            results.shared = [group for group in results.shared if result.bus_id not in group.gpus]
            results.allreduces = [run for run in results.allreduces if result.bus_id not in run.gpus]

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
