"""Meters the cards, and keeps the rig's last known draw on disk."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from rigd.daemon.store import energytables
from rigd.daemon.store.store import Store
from rigd.errors import BadInput
from rigd.model.config import DEFAULT_EFFICIENCY, J_PER_KWH, Config
from rigd.model.energy import Bill, Draw, Grouping, Mark, Used, Vitals
from rigd.model.history import Repricings
from rigd.model.jobs import Job
from rigd.model.readings import Sighting
from rigd.policy.power import bill, energy
from rigd.policy.power.bill import Days

SAVE_EVERY_S, SAVE_IDLE_S = 30, 120
# A draw that keeps swinging would wear the disk, so after a burst of changes it is stored less often.
MOVES_AT_ONCE, MOVE_EVERY_S = 20, 10
_STORED_AS = "the energy used"
MOST_JOBS_LISTED = 20_000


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
        self._unsaved = energytables.Unsaved()
        self._recent = [Used(), Used()]  # At the cards and at the wall, since the history last took it.
        self._is_loaded = False
        self._next_move_at = -math.inf
        self._month: tuple[str, dict[int, float]] | None = None  # Each user's stored joules in a month.
        self._saved: tuple[float, Draw, object] | None = None

    def take(self, sightings: Sequence[Sighting]) -> dict[str, energy.Span]:
        """Meters the cards, and returns what each has used since its last reading, by bus address."""
        spans, circuits = {}, self._config().circuits
        efficiencies: dict[str, float] = {card: each.efficiency for each in circuits for card in each.gpus}
        # Pricing is slow, so cards that were read in the same seconds are priced together.
        together: dict[tuple[int, int], list[tuple[energy.Span, float]]] = defaultdict(list)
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
                together[round(span.start), round(span.end)].append((span, efficiency))
        for alike in together.values():
            start, end = alike[0][0].start, alike[0][0].end
            cards_j = sum(span.energy_j or 0 for span, _ in alike)
            wall_j = sum((span.energy_j or 0) / efficiency for span, efficiency in alike)
            self._add(start, end, cards_j / (end - start), wall_j / (end - start))
        now = time.monotonic()
        other_w = sum(circuit.other_watts for circuit in circuits)
        self._add(self._wall_at or now, now, 0, other_w)  # over the same time as the cards
        self._wall_at = now
        self._is_loaded = any(seen.sensors.utilization_percent != 0 for seen in sightings if seen.answers)
        return spans

    def take_recent(self) -> list[Used]:
        recent, self._recent = self._recent, [Used(), Used()]
        return recent

    def save(self, draw: Draw, running: Sequence[Job], least_job_w: dict[str, float], stopped: bool) -> None:
        """Stores the energy and the draw when something has changed, and otherwise only now and then."""
        now, jobs = time.monotonic(), ([job.id for job in running], least_job_w)
        if self._saved and not stopped:
            saved_at, saved_draw, saved_jobs = self._saved
            every_s = SAVE_EVERY_S if running or self._is_loaded else SAVE_IDLE_S
            if now - saved_at < every_s and jobs == saved_jobs:
                if not energy.has_moved(saved_draw, draw) or self._next_move_at > now:
                    return
                self._next_move_at = (
                    max(self._next_move_at, now - MOVES_AT_ONCE * MOVE_EVERY_S) + MOVE_EVERY_S
                )
        with self._store.attempting(_STORED_AS):
            vitals = Vitals(self._boot_id, stopped, draw, self._marks, least_job_w)
            self._store.save_vitals(vitals, self._unsaved, running)
            self._saved, self._unsaved, self._month = (now, draw, jobs), energytables.Unsaved(), None

    def charge(self, job: Job, start: float, end: float, energy_j: float) -> Used:
        """Books energy that a job has used between two moments, and returns it with its cost."""
        whole = Used()
        for day, used in self._priced(start, end, energy_j / (end - start)):
            self._unsaved.jobs[energytables.JobDay(day, job.id, job.uid, job.user, job.name)] += used
            whole += used
        return whole

    def kwh_this_month(self, uid: int) -> float:
        month = time.strftime("%Y-%m")
        if not (self._month and self._month[0] == month):
            users = self._store.run(energytables.by_user, f"{month}-01", f"{month}-31")
            self._month = month, {user_uid: used.energy_j for user_uid, (_, used) in users.items()}
        unsaved = (used for key, used in self._unsaved.jobs.items() if key.uid == uid and month in key.day)
        return (self._month[1].get(uid, 0) + sum(unsaved, Used()).energy_j) / J_PER_KWH

    def bill(self, by: Grouping, most_days: int | None, month: str | None) -> Bill:
        """Returns the bill, with the energy that is not stored yet."""
        days = self._days(most_days, month)
        first_day, last_day = min(days, default=""), max(days, default="")
        unsaved = [(key, used) for key, used in self._unsaved.jobs.items() if key.day in days]
        parts: list[bill.Part] = []
        if by == "user":
            users = self._store.run(energytables.by_user, first_day, last_day)
            for key, used in unsaved:
                users[key.uid] = key.user, used + users.get(key.uid, ("", Used()))[1]
            parts = [
                (user, None, user, used)
                for user, used in sorted(users.values(), key=lambda each: -each[1].energy_j)
            ]
        elif by == "job":
            jobs = self._store.run(energytables.by_job, first_day, last_day, MOST_JOBS_LISTED)
            for key, used in unsaved:
                jobs[key.job_id] = key.user, key.name, used + jobs.get(key.job_id, ("", "", Used()))[2]
            parts = [(name, job_id, user, used) for job_id, (user, name, used) in sorted(jobs.items())]
        trouble = self._store.troubles.get(_STORED_AS)
        unstored_j = sum(self._unsaved.cards.values(), Used()).energy_j
        return bill.bill(self._config(), days, by, parts, (unstored_j, trouble) if trouble else None)

    def reprice(
        self, price_per_kwh: float, most_days: int | None, month: str | None
    ) -> tuple[str, str, dict[int, float | None]]:
        """Gives these days one price. Returns the first, the last, and the new cost of each of their jobs."""
        if not (days := self._days(most_days, month)):
            raise BadInput(
                "no energy was measured in that period.", "`rigctl energy --by month` lists the months."
            )
        period = min(days), max(days)
        self._store.run(energytables.reprice, *period, price_per_kwh)
        earlier = self._store.record(Repricings) or Repricings()
        self._store.save_record(bill.with_repricing(earlier, *period, price_per_kwh, time.time()))
        jobs = self._store.run(energytables.of_jobs_within, *period)
        usual_price = self._config().energy.price_per_kwh
        return *period, {job_id: used.priced_at(usual_price).known_cost for job_id, used in jobs.items()}

    def _days(self, most_days: int | None, month: str | None) -> Days:
        days, unsaved = self._store.run(energytables.days), self._unsaved
        for day in unsaved.cards.keys() | unsaved.wall.keys():
            cards, wall = days.get(day, (Used(), Used()))
            days[day] = cards + unsaved.cards.get(day, Used()), wall + unsaved.wall.get(day, Used())
        return bill.within(days, most_days, month)

    def save_soon(self) -> None:
        self._saved = None

    def _priced(self, start: float, end: float, mean_w: float) -> Iterator[tuple[str, Used]]:
        to_unix_s = time.time() - time.monotonic()
        return energy.priced(self._config(), start + to_unix_s, end + to_unix_s, mean_w)

    def _add(self, start: float, end: float, cards_w: float, wall_w: float) -> None:
        places = (self._unsaved.cards, cards_w), (self._unsaved.wall, wall_w)
        for place, (totals, mean_w) in enumerate(places):
            for day, used in self._priced(start, end, mean_w):
                totals[day] += used
                if end - start <= energy.LONGEST_GAP_S:  # In the history, a longer gap has no energy.
                    self._recent[place] += used
