"""Owns what the probes have found. Others read `record`, and change it only through these methods."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from rigd.daemon.store.store import Store
from rigd.model.links import Allreduce, LinkResult, Sharing
from rigd.model.probes import Results, Trouble

ALLREDUCES_KEPT = 8


class ProbeResults:
    def __init__(self, store: Store, boot_id: str) -> None:
        self.record = record = store.record(Results) or Results(boot_id)
        self._store = store
        if record.boot_id != boot_id:
            record.barred |= dict.fromkeys(record.attempt, "the machine went down during a probe")
            record.boot_id, record.failed, record.losses_checked = boot_id, {}, set()
            record.nccl_broken = record.cuda_broken = record.allreduce_failure = None
        record.attempt = []

    def save(self) -> None:
        with self._store.attempting("the measurements"):
            self._store.save_record(self.record)

    def begin_attempt(self, uuids: Sequence[str]) -> None:
        """Stores the attempt at once. If it takes the machine down, the next boot has to know."""
        self.record.attempt = list(uuids)
        self._store.save_record(self.record)

    def end_attempt(self, failed_uuids: Iterable[str]) -> None:
        self.record.barred |= dict.fromkeys(failed_uuids, "it failed during a probe")
        self.record.attempt = []
        self.save()

    def note_failure(self, uuids: Iterable[str], why: str) -> None:
        self.record.failed |= dict.fromkeys(uuids, why)

    def add_link(self, result: LinkResult, place: str) -> LinkResult:
        """Returns the result with the best rate that this card has ever had in this slot."""
        record, key = self.record, f"{result.uuid} {place}"
        record.best_gb_per_s[key] = max(record.best_gb_per_s.get(key, 0), result.gb_per_s)
        record.links[result.uuid] = replace(result, best_gb_per_s=record.best_gb_per_s[key])
        record.failed.pop(result.uuid, None)
        record.barred.pop(result.uuid, None)
        return record.links[result.uuid]

    def add_together(
        self, rates_gb_per_s: Mapping[str, float], groups: Sequence[Sharing], bus_ids: Collection[str]
    ) -> None:
        """Takes the rates, by UUID, that the cards at `bus_ids` got while all were copying."""
        record = self.record
        for uuid in rates_gb_per_s.keys() & record.links.keys():
            record.links[uuid] = replace(record.links[uuid], together_gb_per_s=rates_gb_per_s[uuid])
        # A run on part of a group says less than the run on all of it did.
        kept = [old for old in record.shared if not set(old.gpus) <= set(bus_ids)]
        record.shared = kept + [
            new for new in groups if not any(set(new.gpus) < set(old.gpus) for old in kept)
        ]

    def add_allreduce(self, run: Allreduce, present: set[str], is_bench: bool) -> None:
        """Takes an all-reduce that worked. `present` has the addresses of the cards that answer."""
        record, gpus = self.record, set(run.gpus)
        record.nccl_broken = None
        if is_bench:
            others = (old for old in record.allreduces if set(old.gpus) != gpus)
            record.allreduces = [run, *others][:ALLREDUCES_KEPT]
        # A run on fewer cards may simply have missed the pair that is at fault.
        if record.allreduce_failure and present & set(record.allreduce_failure.gpus) <= gpus:
            record.allreduce_failure = None
        if (known := record.workaround) is None or present & set(known.gpus) <= gpus:
            record.workaround = run if run.env else None
        elif run.env:
            both = tuple(dict.fromkeys((*known.gpus, *run.gpus)))
            record.workaround = replace(run, gpus=both, env=known.env | run.env)

    def note_allreduce_failure(self, trouble: Trouble) -> None:
        self.record.allreduce_failure = trouble

    def note_nccl_broken(self, why: str) -> None:
        self.record.nccl_broken = why

    def note_cuda_broken(self, why: str | None) -> None:
        self.record.cuda_broken = why

    def note_losses_checked(self, bus_ids: Iterable[str]) -> None:
        self.record.losses_checked.update(bus_ids)

    def forget_best(self, uuid: str) -> dict[str, float]:
        """Returns the rates that it has forgotten."""
        record = self.record
        own = {
            key: record.best_gb_per_s.pop(key) for key in list(record.best_gb_per_s) if key.startswith(uuid)
        }
        if result := record.links.get(uuid):
            record.links[uuid] = replace(result, best_gb_per_s=result.gb_per_s)
        return own

    def restore_best(self, uuid: str, place: str, rates_gb_per_s: Mapping[str, float]) -> None:
        record = self.record
        for key, rate in rates_gb_per_s.items():
            record.best_gb_per_s[key] = max(rate, record.best_gb_per_s.get(key, 0))
        if (result := record.links.get(uuid)) and (best := record.best_gb_per_s.get(f"{uuid} {place}")):
            record.links[uuid] = replace(result, best_gb_per_s=best)

    def drop(self, stale: LinkResult) -> None:
        record = self.record
        del record.links[stale.uuid]
        record.shared = [group for group in record.shared if stale.bus_id not in group.gpus]
        record.allreduces = [run for run in record.allreduces if stale.bus_id not in run.gpus]

    def readdress(self, today: Mapping[str, str], uplink_of: Callable[[Sequence[str]], str | None]) -> None:
        """Keeps the results with cards that have other addresses. `today` has the addresses by UUID."""
        record = self.record
        shifted = {each.bus_id: today.get(uuid, each.bus_id) for uuid, each in record.links.items()}
        if all(then == now for then, now in shifted.items()):
            return

        def readdressed(gpus: Sequence[str]) -> tuple[str, ...]:
            return tuple(shifted.get(bus_id, bus_id) for bus_id in gpus)

        groups = (replace(group, gpus=readdressed(group.gpus)) for group in record.shared)
        record.shared = [replace(group, uplink=group.uplink and uplink_of(group.gpus)) for group in groups]
        record.links = {
            uuid: replace(each, bus_id=shifted[each.bus_id]) for uuid, each in record.links.items()
        }
        record.allreduces = [replace(run, gpus=readdressed(run.gpus)) for run in record.allreduces]
