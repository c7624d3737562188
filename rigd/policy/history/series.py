"""Turns a row of frames into the API's lists of values. A missing frame or card gives None."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import astuple

from rigd.model.history import BudgetRecord, CardRecord, Gauges

_GAUGES = Gauges.__struct_fields__
_NO_READINGS = CardRecord()


def of_card(records: Sequence[CardRecord | None]) -> dict[str, Any]:
    filled = [record or _NO_READINGS for record in records]
    means = peaks = list(zip(*[astuple(record.mean) for record in filled], strict=True))
    if any(record.own_peak for record in filled):
        peaks = list(zip(*[astuple(record.own_peak or record.mean) for record in filled], strict=True))
    return {
        **dict(zip(_GAUGES, means, strict=True)),
        **{f"peak_{name}": values for name, values in zip(_GAUGES, peaks, strict=True)},
        "link_errors": [record.link_errors for record in filled],
        "throttled_s": [record.throttled_s if record.seconds else None for record in filled],
        "faults": [record and record.faults for record in records],
        "job_id": [record.job_id for record in filled],
    }


def of_budget(records: Sequence[BudgetRecord | None]) -> dict[str, Any]:
    return {name: [getattr(each, name, None) for each in records] for name in BudgetRecord.__struct_fields__}
