"""The readings that led up to a power cut or to the loss of a card, in words."""

from collections.abc import Sequence

from rigd.base import text
from rigd.model.history import ALL_CARDS, CardRecord, Frame, Gauges
from rigd.policy.history.merging import merge

SPAN_S = 300
MOMENTS_S = (60, 10, 0)  # The readings are shown for this long before the last one.


def describe(samples: Sequence[tuple[float, Frame]], uuid: str) -> tuple[str, ...]:
    """Takes the latest samples with their Unix times. ALL_CARDS stands for the rig, and adds its budgets."""
    answered = [(second, frame) for second, frame in samples if frame.cards.get(uuid, CardRecord()).seconds]
    if not answered:
        return ("no readings are stored from just before it",)
    last_s, shown = answered[-1][0], dict[float, Frame]()
    for before_s in MOMENTS_S:
        shown.update([each for each in answered if round(last_s - each[0]) >= before_s][-1:])
    last = f"last reading, at {text.timestamp(last_s)}"
    lines = [
        (f"{text.period(last_s - second)} earlier" if second < last_s else last)
        + f": {_describe_frame(frame, frame.cards[uuid].mean, uuid)}"
        for second, frame in shown.items()
    ]
    whole = merge([frame for _, frame in samples])
    card = whole.cards[uuid]
    peaks = [_describe_frame(whole, card.peak, uuid)]
    if card.link_errors:
        peaks.append(text.counted(card.link_errors, "link error"))
    if card.throttled_s:
        peaks.append(f"throttled for {text.period(card.throttled_s)}")
    return *lines, f"peaks in the last {text.period(whole.seconds)}: {', '.join(peaks)}"


def _describe_frame(frame: Frame, gauges: Gauges, uuid: str) -> str:
    watts = f"{text.figure(gauges.power_w)} of {text.figure(gauges.limit_w, ' W')}"
    heat, load = text.figure(gauges.temperature_c, " C"), text.figure(gauges.utilization_percent, "%")
    if uuid != ALL_CARDS:
        fan, clock = text.figure(gauges.fan_percent, "%"), text.figure(gauges.sm_clock_mhz, " MHz")
        return f"{watts}, {heat}, fan {fan}, load {load}, {clock}"
    budgets = (
        f"{kind} {name} {text.figure(record.peak_draw_w)} of {text.figure(record.budget_w, ' W')}"
        for kind, records in (("circuit", frame.circuits), ("supply", frame.psus))
        for name, record in records.items()
    )
    return ", ".join((*budgets, f"all cards {watts}", f"load {load}", f"hottest card {heat}"))
