"""Keeps what the schedules ask for up to date."""

import time

from rigd.daemon.events import Events
from rigd.model.config import Config
from rigd.model.power import InForce
from rigd.policy import schedule


class Scheduled:
    def __init__(self, events: Events) -> None:
        self.now = InForce()
        self._events = events
        self._made_from: object = None
        self._made_unix_s = 0.0

    def advance(self, config: Config) -> None:
        if not config.schedules:
            self.now, self._made_from = InForce(), None
            return
        time.tzset()  # The owner may have changed the time zone.
        now_unix_s, made_from = time.time(), (config.schedules, config.energy, time.tzname, time.timezone)
        is_current = self._made_unix_s <= now_unix_s < (self.now.until_unix_s or float("inf"))
        if is_current and made_from == self._made_from:
            return
        before = self.now
        self.now = schedule.with_outlook(config.schedules, now_unix_s, config.energy.currency)
        self._made_from, self._made_unix_s = made_from, now_unix_s
        if self.now.summary != before.summary:
            self._events.record("schedule", self.now.summary)
