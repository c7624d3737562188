"""The findings that compare a card with its own past."""

import math
import time
from collections.abc import Callable, Sequence

from rigd.daemon.history.reader import History
from rigd.model.cards import Card
from rigd.model.config import EnergySettings
from rigd.model.health import Finding
from rigd.model.history import ALL_CARDS
from rigd.model.readings import Sighting
from rigd.policy.health import dust
from rigd.policy.health.resting import RestWatch
from rigd.policy.history.tiers import HOUR_S


class Trends:
    def __init__(self, history: History) -> None:
        self.due_at = -math.inf
        self._history = history
        self._rises: dict[str, dust.Rise] = {}  # By UUID.
        self._rested_w: dict[str, float] = {}
        self._rest_watch = RestWatch()

    def advance(self) -> bool:
        """Reads the history again once an hour. Returns True if that has changed what it finds."""
        if (now := time.monotonic()) < self.due_at:
            return False
        self.due_at, end_s = now + HOUR_S, self._history.end_s()
        recent = self._read_hours(end_s - dust.RECENT_S, end_s)
        earlier = self._read_hours(*(end_s - age_s for age_s in dust.EARLIER_AGES_S))
        self._rested_w = {}
        for hour in (*earlier, *recent):
            for uuid, card in hour.items():
                if not card.is_loaded:
                    self._rested_w[uuid] = min(card.power_w, self._rested_w.get(uuid, math.inf))
        uuids = {uuid for hour in recent for uuid in hour}
        before = self._rises
        self._rises = {uuid: rise for uuid in uuids if (rise := dust.find_rise(uuid, recent, earlier))}
        return self._rises != before

    def _read_hours(self, start_s: int, end_s: int) -> list[dict[str, dust.Hour]]:
        frames = (stored.decode() for stored in self._history.tier(HOUR_S, start_s, end_s))
        return [
            {
                uuid: hour
                for uuid, record in frame.cards.items()
                if uuid != ALL_CARDS and (hour := dust.steady_hour(record))
            }
            for frame in frames
        ]

    def findings(
        self,
        cards: Sequence[Card],
        sightings: Sequence[Sighting],
        prices: EnergySettings,
        moved_unix_s: Callable[[str | None], float | None],
    ) -> list[Finding]:
        """`moved_unix_s` gives the time of a card's last move, after which it has had other air."""
        sensors = {seen.bus_id: seen.sensors for seen in sightings if seen.answers}
        answering = [(card, sensors[card.bus_id]) for card in cards if card.bus_id in sensors]
        found = list(self._rest_watch.findings(answering, self._rested_w, prices, time.monotonic()))
        for card, _ in answering:
            rise = self._rises.get(card.uuid or "")
            if rise and time.time() - (moved_unix_s(card.uuid) or 0) > dust.EARLIER_AGES_S[0]:
                found.append(dust.finding(card, rise))
        return found
