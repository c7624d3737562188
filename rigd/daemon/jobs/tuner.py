"""Steps the cap of a running job, and measures it at each."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from rigd.host.jobfolder import JobFolder
from rigd.model.cards import Card
from rigd.model.tuning import Setpoint, Tuning
from rigd.policy.power.energy import Span
from rigd.policy.power.tune import picks, sweep, window
from rigd.runtime import jobfiles

SETTLE_S = 2  # a card reports its draw as the mean of a second
WARM_UP_STEPS = 3
READ_BYTES = 2**16


class Tuner:
    def __init__(self, job_id: int, tuning: Tuning, folder: JobFolder) -> None:
        self.tuning = tuning
        self._job_id = job_id
        self._folder = folder
        self._lead: Card | None = None  # the card whose model the caps are given for
        self._offset = 0
        self._steps = 0
        self._limits_w: list[float | None] = []
        self._from = math.inf  # when the measurement at these limits starts
        self._ticks: list[window.Tick] = []
        self._spans: dict[str, list[Span]] = {}

    def setpoint(self, limit_w: float | None) -> Setpoint | None:
        lead = self._lead
        if not (limit_w and lead and lead.default_limit_w):
            return None
        return Setpoint(limit_w, lead.model, lead.default_limit_w, self._job_id)

    def advance(self, cards: Sequence[Card], spans: Mapping[str, Span]) -> None:
        self._lead = lead = cards[0]
        if refused := next((card for card in cards if card.cap.state == "unenforced"), None):
            self.tuning = replace(
                self.tuning, refusal=f"{refused.label} cannot be capped: {refused.cap.reason}"
            )
        ticks, limits_w = self._read_ticks(), [card.limit_w for card in cards]
        steady = all(card.cap.state == "held" and card.state == "busy" for card in cards)
        # A budget or the heat may move a cap too, and then the measurement starts again.
        if not steady or limits_w != self._limits_w or self._steps <= WARM_UP_STEPS:
            self._limits_w = limits_w if steady else []
            self._from = time.monotonic() + min(SETTLE_S, self.tuning.settings.window_s / 2)
            self._ticks, self._spans = [], {card.bus_id: [] for card in cards}
            return
        self._ticks += (tick for tick in ticks if tick[1] >= self._from)
        for bus_id, own in self._spans.items():
            if bus_id in spans and spans[bus_id].start >= self._from:
                own.append(spans[bus_id])
        like = [card for card in cards if card.model == lead.model]
        limit_w, settings = max(card.limit_w or 0 for card in like), self.tuning.settings
        if point := window.measure(limit_w, self._ticks, list(self._spans.values()), settings.window_s):
            points, self._limits_w = (*self.tuning.points, point), []
            caps_w = sweep.caps_w(points, max(card.min_limit_w or 0 for card in like), settings.max_slowdown)
            trying_w = caps_w[len(points)] if len(points) < len(caps_w) else None
            self.tuning = replace(
                self.tuning,
                points=points,
                points_expected=max(len(caps_w), len(points)),
                trying_w=trying_w,
                complete=trying_w is None,
            )

    def conclude(self) -> Tuning:
        tuning = replace(self.tuning, trying_w=None)
        if not (found := picks.choose(tuning.points, tuning.settings.max_slowdown)):
            return tuning
        best, lowest = found
        # The least energy that the slowdown allows.
        auto_w = max(best.limit_w, lowest.limit_w)
        return replace(tuning, least_energy=best, lowest_within_slowdown=lowest, auto_w=auto_w)

    def _read_ticks(self) -> list[window.Tick]:
        if not (file := self._folder.open_file(jobfiles.STEPS)):
            return []
        with file:
            file.seek(self._offset)
            whole, newline, _ = file.read(READ_BYTES).rpartition(b"\n")
        self._offset += len(whole) + len(newline)
        ticks = []
        for line in whole.splitlines():
            with suppress(ValueError):  # the file is the user's, and may hold anything
                count, at = line.split()
                if 0 < int(count) < 2**53 and 0 < float(at) <= time.monotonic():
                    self._steps = int(count)
                    ticks.append((self._steps, float(at)))
        return ticks
