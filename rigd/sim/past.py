"""Makes up a rig's past: jobs that come and go, a lower cap for some days, a few faults and a power cut.

A card that has the fault `dust` now was clean three weeks ago.
"""

import bisect
import math
import os
import pwd
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rigd.base import text
from rigd.errors import EXIT_NOT_RUN
from rigd.model.cards import Card
from rigd.model.config import DEFAULT_EFFICIENCY, J_PER_KWH, Config, Group
from rigd.model.energy import Used
from rigd.model.events import Event, EventKind
from rigd.model.history import ALL_CARDS, BudgetRecord, CardRecord, Frame, Gauges, Past, PastBoot, Shutdown
from rigd.model.jobs import Caller, Job, Order, Request, Want
from rigd.policy.history import sampling
from rigd.policy.history.merging import RATE_STEP, WATT_STEP, rounded
from rigd.policy.history.tiers import DAY_S, HOUR_S
from rigd.policy.jobs import records
from rigd.policy.jobs.ending import Ending
from rigd.sim.hardware import BUSY_CLOCK_MHZ, RESTING_CLOCK_MHZ, Hardware

NAMES = ("llama-8b-sft", "sdxl-lora", "whisper-distil", "vit-pretrain", "eval-suite", "qwen-dpo")
CARDS_PER_JOB = 8
# Each tier is filled for the latest stretch of this length, as far as its usual graph reaches.
DETAIL = ((HOUR_S, math.inf), (600, DAY_S), (60, 6 * HOUR_S), (10, HOUR_S), (1, 600))
# The rest are ages, in seconds before the end of the past.
POWER_CUT_S = 9 * DAY_S + 5 * HOUR_S, 9 * DAY_S
LOWER_CAP_S = 16 * DAY_S, 12 * DAY_S
THROTTLING_S = 5 * HOUR_S + 1200, 5 * HOUR_S
LINK_ERRORS_S = 3 * HOUR_S + 600, 3 * HOUR_S
CLEAN_UNTIL_S, DUSTY_FROM_S = 21 * DAY_S, 3 * DAY_S


class _Run(NamedTuple):
    start_unix_s: float
    end_unix_s: float
    job_id: int
    memory_share: float


class Story:
    def __init__(
        self,
        hardware: Hardware,
        cards: Sequence[Card],
        config: Config,
        first_job_id: int,
        end_unix_s: float,
        seconds: int,
    ) -> None:
        boards = {board.uuid: board for board in hardware.boards}
        self._cards = [(card, boards[card.uuid]) for card in cards if card.uuid in boards]
        self._dust_c = [hardware.state(board).dust_c for _, board in self._cards]
        self._config = config
        self._end_unix_s, self._seconds = end_unix_s, seconds
        self._random = random.Random(0)
        self._jobs: list[tuple[Job, Order]] = []
        self._events: list[Event] = []
        self._limits_w = [self._limit_under_load_w(card, board.default_w) for card, board in self._cards]
        self._runs: dict[int, list[_Run]] = defaultdict(list)  # By the first position of each group of cards.
        groups = range(0, len(self._cards), CARDS_PER_JOB)
        planned = sorted(((*ages_s, first) for first in groups for ages_s in self._plan_runs()), reverse=True)
        for job_id, (from_age_s, to_age_s, first) in enumerate(planned, first_job_id):
            run = _Run(
                end_unix_s - from_age_s, end_unix_s - to_age_s, job_id, self._random.uniform(0.5, 0.95)
            )
            self._runs[first].append(run)
            group = [card for card, _ in self._cards[first : first + CARDS_PER_JOB]]
            self._add_job(run, group, is_cut_short=to_age_s == POWER_CUT_S[0])
        self._hot, self._noisy = len(self._cards) // 3, len(self._cards) // 2  # The cards that have faults.
        self._add_fault(THROTTLING_S[0], "health", self._hot, " is slowed by heat, at 88 C.")
        self._add_fault(
            LINK_ERRORS_S[0], "health", self._noisy, ": its link has had 120 replays in a minute."
        )
        self._add_fault(POWER_CUT_S[1], "outage", None, "The machine went down without warning.")

    def tell(self) -> Past:
        stretches: list[tuple[int, int, Shutdown | None]] = [(self._seconds, 0, None)]
        if self._seconds > POWER_CUT_S[0]:
            stretches = [(self._seconds, POWER_CUT_S[0], None), (POWER_CUT_S[1], 0, "outage")]
        boots = [
            PastBoot(self._end_unix_s - from_s, from_s - to_s, after, self._frames(from_s, to_s))
            for from_s, to_s, after in stretches
        ]
        return Past(boots, self._jobs, sorted(self._events, key=lambda event: event.at_unix_s))

    def _frames(self, from_age_s: int, to_age_s: int) -> Iterator[tuple[int, int, Frame]]:
        age_s = from_age_s
        while age_s > to_age_s:
            step_s = min(step_s for step_s, reach_s in DETAIL if age_s <= reach_s)
            yield step_s, from_age_s - age_s, self.frame(self._end_unix_s - age_s, step_s)
            age_s -= step_s

    def _limit_under_load_w(self, card: Card, default_w: float) -> float:
        if not card.cap.ceiling_w:
            return card.limit_w or default_w
        groups = (group for group in self._config.groups if card.uuid in group.gpus)
        return min([card.cap.ceiling_w, *(group.room_w // len(group.gpus) for group in groups)])

    def _plan_runs(self) -> Iterator[tuple[float, float]]:
        """Yields the ages at which each job of one group of cards starts and ends."""
        age_s, pick = self._seconds - self._random.uniform(0, HOUR_S), self._random.uniform
        while age_s > HOUR_S:
            end_age_s = max(age_s - pick(5, 19) * HOUR_S, pick(20, 80))
            if age_s > POWER_CUT_S[0] > end_age_s:
                end_age_s = POWER_CUT_S[0]
            yield age_s, end_age_s
            age_s = end_age_s - pick(0.1, 3) * HOUR_S
            if POWER_CUT_S[0] >= age_s > POWER_CUT_S[1]:
                age_s = POWER_CUT_S[1] - pick(0.1, 3) * HOUR_S

    def _add_job(self, run: _Run, group: Sequence[Card], is_cut_short: bool) -> None:
        ending = Ending("succeeded", 0, None)
        if is_cut_short:
            ending = Ending("lost", EXIT_NOT_RUN, "the machine went down")
        elif run.job_id % 7 == 0:
            ending = Ending("failed", 1, "rank 0 exited with code 1")
        owner = Caller(os.geteuid(), os.getegid(), pwd.getpwuid(os.geteuid()).pw_name)
        request = Request(launcher="none", command=("true",), name=self._random.choice(NAMES))
        order = Order(owner, request, Want(count=len(group)), notes=("The simulator has made this job up.",))
        job = replace(
            records.new(run.job_id, order, run.start_unix_s),
            gpus=tuple(card.bus_id for card in group),
            gpu_indices=tuple(card.index or 0 for card in group),
            started_unix_s=run.start_unix_s,
        )
        job = replace(records.ended(job, ending, run.end_unix_s), run_s=run.end_unix_s - run.start_unix_s)
        self._jobs.append((job, order))
        message = f"job {job.id}: {job.state} ({job.name}, ran {text.duration(job.run_s or 0)})"
        event = self._event("job", message, group, run.end_unix_s)
        self._events.append(replace(event, job_id=job.id, is_failure=bool(job.exit_code), is_ending=True))

    def _add_fault(self, age_s: int, kind: EventKind, position: int | None, words: str) -> None:
        if age_s < self._seconds:
            cards = [] if position is None else [self._cards[position][0]]
            message = "".join(card.where for card in cards) + words
            self._events.append(self._event(kind, message, cards, self._end_unix_s - age_s))

    @staticmethod
    def _event(kind: EventKind, message: str, cards: Sequence[Card], at_unix_s: float) -> Event:
        bus_ids, uuids = tuple(card.bus_id for card in cards), tuple(card.uuid or "" for card in cards)
        return Event(0, kind, message, bus_ids, None, at_unix_s, at_unix_s, uuids=uuids)

    def frame(self, start_unix_s: float, seconds: int) -> Frame:
        """Returns a frame whose readings are those at its middle."""
        cards = {
            board.uuid: self._record(position, start_unix_s, seconds)
            for position, (_, board) in enumerate(self._cards)
        }
        peaks = [replace(card, mean=card.peak) for card in cards.values()]
        job_id = max((card.job_id for card in peaks if card.job_id), default=None)
        whole = sampling.total(cards.values(), sum(card.faults for card in peaks), job_id)
        whole = replace(whole, own_peak=sampling.total(peaks, 0, None).mean if seconds > 1 else None)

        def budgets(groups: Sequence[Group]) -> dict[str, BudgetRecord]:
            members = {group: [cards[each] for each in group.gpus if each in cards] for group in groups}
            return {
                group.name: BudgetRecord(
                    round(group.load_w(sum(card.mean.power_w or 0 for card in own)), 1),
                    round(group.load_w(sum(card.peak.power_w or 0 for card in own)), 1),
                    group.budget_w,
                )
                for group, own in members.items()
            }

        config, cards_w = self._config, whole.mean.power_w or 0
        wall_w = cards_w / DEFAULT_EFFICIENCY + sum(circuit.other_watts for circuit in config.circuits)
        used = (self._price(each_w * seconds) for each_w in (cards_w, wall_w))
        return Frame(
            seconds, {**cards, ALL_CARDS: whole}, budgets(config.circuits), budgets(config.psus), *used
        )

    def _price(self, energy_j: float) -> Used:
        price = self._config.energy.price_per_kwh
        return Used(energy_j, 0, energy_j) if price is None else Used(energy_j, energy_j / J_PER_KWH * price)

    def _record(self, position: int, start_unix_s: float, seconds: int) -> CardRecord:
        board, noise = self._cards[position][1], self._random.random
        runs = self._runs[position - position % CARDS_PER_JOB]
        at_unix_s = start_unix_s + seconds / 2
        age_s = self._end_unix_s - at_unix_s
        latest = bisect.bisect(runs, (at_unix_s,)) - 1
        run = runs[latest] if latest >= 0 and at_unix_s < runs[latest].end_unix_s else None

        def overlap_s(ages_s: tuple[int, int]) -> int:
            return round(max(0, min(ages_s[0], age_s + seconds / 2) - max(ages_s[1], age_s - seconds / 2)))

        def begins(ages_s: tuple[int, int]) -> bool:
            return age_s - seconds / 2 < ages_s[0] <= age_s + seconds / 2

        limit_w = max(board.min_w, self._limits_w[position])
        limit_w = max(board.min_w, round(limit_w * 0.8)) if overlap_s(LOWER_CAP_S) else limit_w
        throttled_s = overlap_s(THROTTLING_S) if position == self._hot else 0
        errors = 2 * overlap_s(LINK_ERRORS_S) if position == self._noisy else 0
        is_saving = seconds <= 10 and (at_unix_s + (run.job_id * 37 if run else 0)) % 170 < 12  # a checkpoint
        load = 0 if run is None else round(8 + 8 * noise() if is_saving else 93 + 6 * noise())
        power_w = board.idle_w + noise() + (limit_w * 0.985 - board.idle_w) * load / 99
        dusty = min(1, max(0, (CLEAN_UNTIL_S - age_s) / (CLEAN_UNTIL_S - DUSTY_FROM_S)))
        room_c = 26 + 2 * math.sin(at_unix_s / DAY_S * math.tau)
        heat_c = room_c + board.index % 4 + (limit_w if run else power_w) * 45 / board.default_w + noise()
        heat_c += self._dust_c[position] * dusty
        heat_c += (88 - heat_c) * throttled_s / seconds
        traffic_gb_per_s = board.wires[-1].gb_per_s * load / 300
        mean = Gauges(
            rounded(power_w, WATT_STEP),
            limit_w,
            rounded(heat_c, 1 / 4 if seconds > 1 else 1),
            round(30 + limit_w * 45 / board.default_w + 2 * noise()) if run else 0,
            round(BUSY_CLOCK_MHZ * (0.8 + 0.03 * noise())) if run else RESTING_CLOCK_MHZ,
            load,
            round(board.memory_mib * run.memory_share if run else 2) * 2**20,
            rounded(traffic_gb_per_s * (0.8 + 0.4 * noise()), RATE_STEP),
            rounded(traffic_gb_per_s * (0.8 + 0.4 * noise()), RATE_STEP),
        )
        peak = replace(
            mean,
            power_w=rounded(min(limit_w, power_w * (1.03 + 0.02 * noise())), WATT_STEP),
            temperature_c=88 if throttled_s else math.ceil(heat_c + noise()),
            fan_percent=(mean.fan_percent or 0) + round(2 * noise() * bool(run)),
            sm_clock_mhz=(mean.sm_clock_mhz or 0) + 15 * round(4 * noise() * bool(run)),
            utilization_percent=100 if load > 90 else load,
            pcie_rx_gb_per_s=rounded(traffic_gb_per_s * (1.2 + noise()), RATE_STEP),
            pcie_tx_gb_per_s=rounded(traffic_gb_per_s * (1.2 + noise()), RATE_STEP),
        )
        faults = (position == self._hot and begins(THROTTLING_S)) + (
            position == self._noisy and begins(LINK_ERRORS_S)
        )
        job_id = run.job_id if run else None
        return CardRecord(seconds, mean, peak if seconds > 1 else None, errors, throttled_s, faults, job_id)
