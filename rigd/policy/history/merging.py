"""Merges frames into longer ones, and stretches a sample over the seconds that it stands for."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeVar

from msgspec.structs import astuple, replace

from rigd.model.energy import Used
from rigd.model.history import BudgetRecord, CardRecord, Frame, Gauges, Number

N = TypeVar("N", bound=Number)
Column = Sequence[Number | None]

# Values are rounded to these. Powers of two keep a float's last bytes zero, and those compress away.
WATT_STEP, RATE_STEP = 1 / 4, 1 / 64
_STEPS = astuple(Gauges(WATT_STEP, WATT_STEP, 1 / 4, 1, 1, 1, 2**20, RATE_STEP, RATE_STEP))


def merge(frames: Sequence[Frame]) -> Frame:
    """Returns one frame for all of these, of which the oldest comes first."""
    if len(frames) == 1:
        return frames[0]
    cards: dict[str, list[CardRecord]] = defaultdict(list)
    for frame in frames:
        for uuid, record in frame.cards.items():
            cards[uuid].append(record)
    return Frame(
        sum(frame.seconds for frame in frames),
        {uuid: _merge_card(records) for uuid, records in cards.items()},
        _merge_budgets((frame.seconds, frame.circuits) for frame in frames),
        _merge_budgets((frame.seconds, frame.psus) for frame in frames),
        sum((frame.cards_used for frame in frames), Used()),
        sum((frame.wall_used for frame in frames), Used()),
    )


def stretch(sample: Frame, seconds: int) -> Frame:
    if seconds == 1:
        return sample
    cards = {
        uuid: replace(card, seconds=card.seconds * seconds, throttled_s=card.throttled_s * seconds)
        for uuid, card in sample.cards.items()
    }
    return replace(sample, seconds=seconds, cards=cards)


def without_counts(sample: Frame) -> Frame:
    """Returns a sample as it shows in its later seconds, since what it has counted belongs to the first."""
    cards = {
        uuid: replace(card, link_errors=card.link_errors and 0, throttled_s=0, faults=0)
        for uuid, card in sample.cards.items()
    }
    return Frame(sample.seconds, cards, sample.circuits, sample.psus)


def rounded(value: Number | None, step: float) -> Number | None:
    """Returns a whole number as an int, which takes less space."""
    if value is None:
        return None
    nearest = round(value / step) * step
    return nearest if nearest % 1 else int(nearest)


def peak_of(values: Column) -> Number | None:
    return max([value for value in values if value is not None], default=None)


def sum_of(values: Iterable[N | None]) -> N | Literal[0] | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _mean_of(values: Column, weights: Sequence[int], step: float) -> Number | None:
    if values.count(values[0]) == len(values):
        return values[0]
    if None in values:
        weights = [weight for value, weight in zip(values, weights, strict=True) if value is not None]
        values = [value for value in values if value is not None]
    return rounded(sum(map(operator.mul, values, weights)) / sum(weights), step)


def _merge_card(records: Sequence[CardRecord]) -> CardRecord:
    weights = [record.seconds for record in records]
    mean, own_peak = records[0].mean, records[0].own_peak
    if any(record.mean != mean or record.own_peak != own_peak for record in records):
        means = zip(*[astuple(record.mean) for record in records], strict=True)
        peaks = zip(*[astuple(record.peak) for record in records], strict=True)
        mean = Gauges(*[_mean_of(each, weights, step) for each, step in zip(means, _STEPS, strict=True)])
        own_peak = Gauges(*map(peak_of, peaks))
    return CardRecord(
        sum(weights),
        mean,
        own_peak,
        sum_of([record.link_errors for record in records]),
        sum([record.throttled_s for record in records]),
        sum([record.faults for record in records]),
        next((record.job_id for record in reversed(records) if record.job_id), None),
    )


def _merge_budgets(frames: Iterable[tuple[int, Mapping[str, BudgetRecord]]]) -> dict[str, BudgetRecord]:
    by_name: dict[str, list[tuple[int, BudgetRecord]]] = defaultdict(list)
    for seconds, budgets in frames:
        for name, record in budgets.items():
            by_name[name].append((seconds, record))
    return {
        name: BudgetRecord(
            _mean_of([record.draw_w for _, record in found], [seconds for seconds, _ in found], WATT_STEP),
            peak_of([record.peak_draw_w for _, record in found]),
            max(record.budget_w for _, record in found),
        )
        for name, found in by_name.items()
    }
