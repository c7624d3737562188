"""Meters the cards, and keeps the rig's last known draw on disk."""

import time
from collections.abc import Callable, Sequence

from rigd.daemon.store.store import Store
from rigd.model.config import DEFAULT_EFFICIENCY, J_PER_KWH, Config
from rigd.model.energy import Day, Draw, Mark, Vitals
from rigd.model.jobs import Job
from rigd.model.readings import Sighting
from rigd.policy.power import energy

SAVE_EVERY_S = 30


class Meter:
    def __init__(self, config: Callable[[], Config], store: Store, boot_id: str) -> None:
        self._config = config
        self._store = store
        self._boot_id = boot_id
        saved = store.record(Vitals)
        # What the last daemon knew, if the machine has been started again since.
        self.before_boot = saved if saved and saved.boot_id != boot_id else None
        # Within one boot the cards' counters cover the time without a daemon.
        self._marks = dict(saved.marks) if saved and not self.before_boot else {}
        self._wall_at = max((mark.at for mark in self._marks.values()), default=None)
        self._unsaved_j: dict[str, tuple[float, float]] = {}  # by day: at the cards, and at the wall
        self._saved: tuple[float, Draw, object] | None = None

    def take(self, sightings: Sequence[Sighting]) -> dict[str, energy.Span]:
        """Meters the cards, and returns what each has used since its last reading, by bus address."""
        spans, circuits = {}, self._config().circuits
        efficiencies: dict[str, float] = {card: each.efficiency for each in circuits for card in each.gpus}
        for seen in sightings:
            if seen.fault or seen.uuid is None or seen.asked_at is None:
                continue
            before, mark = (
                self._marks.get(seen.uuid),
                Mark(seen.asked_at, seen.sensors.energy_j, seen.sensors.power_w),
            )
            self._marks[seen.uuid] = mark
            if before and (mark.energy_j or 0) < (before.energy_j or 0):
                # The mark on disk is from before a reset, and would mislead a later daemon.
                self._saved = None
            if before and mark.at > before.at:
                spans[seen.bus_id] = span = energy.span(before, mark)
                efficiency = efficiencies.get(seen.uuid, DEFAULT_EFFICIENCY)
                cards_w = (span.energy_j or 0) / (span.end - span.start)
                self._add(span.start, span.end, cards_w, cards_w / efficiency)
        now = time.monotonic()
        other_w = sum(circuit.other_watts for circuit in circuits)
        self._add(self._wall_at or now, now, 0, other_w)  # over the same time as the cards
        self._wall_at = now
        return spans

    def save(self, draw: Draw, running: Sequence[Job], least_job_w: dict[str, float], stopped: bool) -> None:
        """Stores the energy and the draw when something has changed, and otherwise only now and then."""
        now, jobs = time.monotonic(), ([job.id for job in running], least_job_w)
        if self._saved and not stopped:
            saved_at, saved_draw, saved_jobs = self._saved
            if (
                now - saved_at < SAVE_EVERY_S
                and jobs == saved_jobs
                and not energy.has_moved(saved_draw, draw)
            ):
                return
        with self._store.attempting("the energy used"):
            vitals = Vitals(self._boot_id, stopped, draw, self._marks, least_job_w)
            self._store.save_vitals(vitals, self._unsaved_j, running)
            self._saved, self._unsaved_j = (now, draw, jobs), {}

    def days(self, most: int) -> list[Day]:
        totals_j = self._store.energy_j(most)
        for day, (cards_j, wall_j) in self._unsaved_j.items():
            saved_cards_j, saved_wall_j = totals_j.get(day, (0, 0))
            totals_j[day] = saved_cards_j + cards_j, saved_wall_j + wall_j
        cost = self._config().energy.cost
        return [
            Day(day, round(cards_j / J_PER_KWH, 6), round(wall_j / J_PER_KWH, 6), cost(cards_j), cost(wall_j))
            for day, (cards_j, wall_j) in sorted(totals_j.items())[-most:]
        ]

    def _add(self, start: float, end: float, cards_w: float, wall_w: float) -> None:
        to_unix_s = time.time() - time.monotonic()
        for day, seconds in energy.by_day(start + to_unix_s, end + to_unix_s):
            cards_j, wall_j = self._unsaved_j.get(day, (0, 0))
            self._unsaved_j[day] = cards_j + cards_w * seconds, wall_j + wall_w * seconds
