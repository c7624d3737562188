"""The report of a period, and its daily notification."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from rigd.client import reporttext
from rigd.daemon.rig import Rig
from rigd.daemon.store import eventtable
from rigd.model.cards import Card
from rigd.model.energy import Used
from rigd.model.events import Event, EventFilter
from rigd.model.history import ALL_CARDS, BudgetRecord, CardRecord, Frame, Repricings
from rigd.model.jobs import Job, JobState
from rigd.model.report import BudgetSummary, CardSummary, Report, ReportSent
from rigd.policy.history import merging
from rigd.policy.history.tiers import DAY_S
from rigd.policy.power import bill

MOST_JOBS = MOST_FAULTS = 100
MOST_BYTES_SENT = 4000  # Push services such as ntfy refuse a longer message.
_OPEN_STATES: tuple[JobState, ...] = ("running", "queued", "held")
_NOTES = ("dust",)  # These findings are shown although they are no warnings.


def make(rig: Rig, seconds: int, view: Callable[[Job], Job]) -> Report:
    """`view` returns a job as the reader may see it."""
    history, store = rig.history, rig.store
    end_s = history.end_s()
    start_s, until_unix_s = end_s - seconds, time.time()
    since_unix_s, corrections = until_unix_s - seconds, store.record(Repricings) or Repricings()
    frames = [
        bill.repriced(stored.decode(), history.unix_s(stored.start_s), corrections)
        for stored in history.covering(start_s, end_s)
    ]
    whole = merging.merge(frames) if frames else Frame()
    is_metered = whole.cards.get(ALL_CARDS, CardRecord()).mean.power_w is not None

    def priced(used: Used) -> tuple[float | None, float | None]:
        cost = used.priced_at(rig.config.energy.price_per_kwh).known_cost if used.energy_j else None
        return (round(used.energy_j, 1), cost) if is_metered else (None, None)

    ended, counts = store.jobs_ended_within(seconds, MOST_JOBS)
    faults = EventFilter(since_unix_s=since_unix_s, only_faults=True)
    return Report(
        since_unix_s,
        until_unix_s,
        min(whole.seconds, seconds),
        history.window(seconds, None, seconds).step_s,
        list(map(view, ended)),
        counts,
        {state: len(rig.jobs.entries(state)) for state in _OPEN_STATES},
        store.run(eventtable.find, None, MOST_FAULTS, faults),
        store.run(eventtable.count_faults, since_unix_s),
        history.reboots(start_s, end_s),
        [found for found in rig.findings() if found.severity != "info" or found.check in _NOTES],
        [_summarise(card, whole.cards.get(card.uuid or "", CardRecord())) for card in rig.cards()],
        _summarise_budgets(whole.circuits),
        _summarise_budgets(whole.psus),
        *priced(whole.cards_used),
        *priced(whole.wall_used),
        rig.config.energy.currency,
    )


def _summarise(card: Card, record: CardRecord) -> CardSummary:
    return CardSummary(
        card.index,
        card.bus_id,
        card.uuid,
        card.name,
        record.peak.temperature_c,
        record.peak.power_w,
        record.mean.power_w,
        record.mean.utilization_percent,
        record.throttled_s if record.seconds else None,
        record.link_errors,
    )


def _summarise_budgets(records: Mapping[str, BudgetRecord]) -> Sequence[BudgetSummary]:
    return [
        BudgetSummary(name, each.budget_w, each.peak_draw_w, each.draw_w) for name, each in records.items()
    ]


class DailyReport:
    """Hands the last day's report to the [[notify]] commands that ask for it."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._sent = rig.store.record(ReportSent) or ReportSent()

    def advance(self) -> None:
        """A report that fell due while the machine was off is sent late, if that is on the same day."""
        rig = self._rig
        if rig.state_error or not any("report" in notify.on for notify in rig.config.notify):
            return
        now_unix_s = time.time()
        today, clock = time.strftime("%F %H:%M", time.localtime(now_unix_s)).split()
        if today != self._sent.day and clock >= rig.config.report.at:
            report: Any = msgspec.to_builtins(make(rig, DAY_S, Job.for_others))
            message = "\n".join(reporttext.lines(report | {"simulated": rig.simulated}))
            message = message.encode()[:MOST_BYTES_SENT].decode(errors="ignore")
            rig.notifier.offer(Event(0, "report", message, (), None, now_unix_s, now_unix_s))
            rig.notifier.save(rig.store)
            self._sent = ReportSent(today)
        with rig.store.attempting("the date of the daily report"):
            rig.store.save_record(self._sent)
