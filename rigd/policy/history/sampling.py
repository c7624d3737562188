"""Makes a frame of one second from the rig as it stands."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rigd.model.cards import Card
from rigd.model.history import ALL_CARDS, BudgetRecord, CardRecord, Frame, Gauges
from rigd.model.power import Budget
from rigd.model.readings import LARGE_BYTES
from rigd.policy.history.merging import RATE_STEP, WATT_STEP, peak_of, rounded, sum_of

SURGE_SAMPLES, SURGE_FACTOR, SURGE_W = 60, 1.1, 50
_SILENT = ("unresponsive", "lost", "missing", "unmanaged")  # An unresponsive card shows its last readings.


@dataclass(frozen=True)
class Incidents:
    """What has happened to the cards since the sample before. Cards go by bus address."""

    link_errors: Mapping[str, int]  # A card whose link has no counters is left out.
    throttled: Collection[str]
    faults: Sequence[Collection[str]]  # The cards of each fault.
    latest_job_id: int | None  # Of the running jobs, the one that started last.


def sample(
    cards: Iterable[Card], circuits: Sequence[Budget], psus: Sequence[Budget], seen: Incidents
) -> Frame:
    records = {card.uuid: _record_card(card, seen) for card in cards if card.uuid}
    records[ALL_CARDS] = total(records.values(), len(seen.faults), seen.latest_job_id)
    return Frame(1, records, _record_budgets(circuits), _record_budgets(psus))


def total(records: Collection[CardRecord], faults: int, job_id: int | None) -> CardRecord:
    """Returns one sample for all cards: their sums, their mean load, and the highest heat, fan and clock."""
    means = [record.mean for record in records]
    loads = [each.utilization_percent for each in means if each.utilization_percent is not None]
    gauges = Gauges(
        sum_of([each.power_w for each in means]),
        sum_of([each.limit_w for each in means]),
        peak_of([each.temperature_c for each in means]),
        peak_of([each.fan_percent for each in means]),
        peak_of([each.sm_clock_mhz for each in means]),
        round(sum(loads) / len(loads)) if loads else None,
        sum_of([each.memory_used_bytes for each in means]),
        sum_of([each.pcie_rx_gb_per_s for each in means]),
        sum_of([each.pcie_tx_gb_per_s for each in means]),
    )
    errors = sum_of([record.link_errors for record in records])
    seconds = max([record.seconds for record in records], default=0)
    throttled_s = max([record.throttled_s for record in records], default=0)
    return CardRecord(seconds, gauges, None, errors, throttled_s, faults, job_id)


def is_eventful(frame: Frame) -> bool:
    """Returns True if a sample shows load or trouble, and so should reach the disk soon."""
    whole = frame.cards[ALL_CARDS]
    is_working = any(_is_working(card.mean) for card in frame.cards.values())
    return bool(is_working or whole.job_id or whole.faults or whole.link_errors)


class SurgeWatch:
    """Picks out the samples that a power cut or a crash is most likely to follow."""

    def __init__(self) -> None:
        self._recent_w: dict[tuple[str, str], deque[float]] = defaultdict(lambda: deque(maxlen=SURGE_SAMPLES))

    def is_alarming(self, frame: Frame) -> bool:
        """Returns True for a fault, and if the rig or a budget draws well above all its recent samples."""
        whole = frame.cards[ALL_CARDS]
        draws_w = {("rig", ""): whole.mean.power_w}
        for kind, budgets in (("circuit", frame.circuits), ("supply", frame.psus)):
            draws_w |= {(kind, name): budget.draw_w for name, budget in budgets.items()}
        is_surge = False
        for key, draw_w in draws_w.items():
            if draw_w is not None:
                is_surge |= draw_w > SURGE_FACTOR * max(self._recent_w[key], default=draw_w) + SURGE_W
                self._recent_w[key].append(draw_w)
        return is_surge or bool(whole.faults)


def _is_working(gauges: Gauges) -> bool:
    if gauges.utilization_percent is None:
        return (gauges.memory_used_bytes or 0) >= LARGE_BYTES
    return gauges.utilization_percent > 0


def _record_card(card: Card, seen: Incidents) -> CardRecord:
    errors, faults = seen.link_errors.get(card.bus_id), sum([card.bus_id in each for each in seen.faults])
    if card.state in _SILENT:
        return CardRecord(link_errors=errors or None, faults=faults, job_id=card.job_id)
    gauges = Gauges(
        rounded(card.power_w, WATT_STEP),
        rounded(card.limit_w, WATT_STEP),
        card.temperature_c,
        card.fan_percent,
        card.sm_clock_mhz,
        card.utilization_percent,
        card.memory_used_bytes,
        rounded(card.pcie_rx_gb_per_s, RATE_STEP),
        rounded(card.pcie_tx_gb_per_s, RATE_STEP),
    )
    return CardRecord(1, gauges, None, errors, int(card.bus_id in seen.throttled), faults, card.job_id)


def _record_budgets(budgets: Sequence[Budget]) -> dict[str, BudgetRecord]:
    return {each.name: BudgetRecord(each.draw_w, each.draw_w, each.budget_w) for each in budgets}
