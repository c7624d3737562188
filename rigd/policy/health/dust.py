"""Finds a card that runs hotter than it did a month ago, while the other cards do not.

Each of a card's latest hours under steady load is compared with the hours of a month ago in which it drew
the same watts. The other cards, in those same hours, serve as thermometers for the room.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rigd.model.cards import Card
from rigd.model.health import Finding
from rigd.model.history import CardRecord
from rigd.policy.history.tiers import DAY_S, HOUR_S

RECENT_S = 7 * DAY_S
EARLIER_AGES_S = 35 * DAY_S, 21 * DAY_S  # "A month ago" is the time between these ages.
LATEST_HOURS, LEAST_HOURS = 5, 3
MOST_MATCHES = 12
CLEAR_RISE_C = 6  # Beyond the rise of the other cards.
LEAST_OWN_RISE_C = 4  # It is less, since a cooler room hides part of a rise.
LOADED_PERCENT = 50
SAME_WATTS_SHARE, SAME_WATTS_W = 0.03, 5  # Whichever is larger applies.
SAME_FAN_PERCENT = 3
STEADY_SHARE, STEADY_W = 0.25, 15  # How far an hour's peak draw may be above its mean.


class Hour(NamedTuple):
    power_w: float
    fan_percent: float  # 0 for a card without a fan.
    temperature_c: float
    is_loaded: bool


class Rise(NamedTuple):
    now: Hour
    own_c: float
    others_c: float


Hours = Sequence[Mapping[str, Hour]]  # The steady cards of each hour, by UUID. The oldest comes first.


def steady_hour(record: CardRecord) -> Hour | None:
    mean, peak_w = record.mean, record.peak.power_w
    if record.seconds < HOUR_S * 0.75 or not (mean.power_w and peak_w and mean.temperature_c):
        return None
    if peak_w - mean.power_w > max(STEADY_W, STEADY_SHARE * mean.power_w):
        return None
    is_loaded = (mean.utilization_percent or 0) >= LOADED_PERCENT
    return Hour(mean.power_w, mean.fan_percent or 0, mean.temperature_c, is_loaded)


def find_rise(uuid: str, recent: Hours, earlier: Hours) -> Rise | None:
    loaded = [hour for hour in recent if uuid in hour and hour[uuid].is_loaded][-LATEST_HOURS:]
    rises = [rise for hour in loaded if (rise := _compare(uuid, hour, earlier))]
    if len(rises) < LEAST_HOURS:
        return None
    usual = sorted(rises, key=lambda rise: rise.own_c - rise.others_c)[(len(rises) - 1) // 2]
    return usual if usual.own_c - usual.others_c >= CLEAR_RISE_C else None


def _has_same_watts(now: Hour, then: Hour) -> bool:
    return abs(now.power_w - then.power_w) <= max(SAME_WATTS_W, SAME_WATTS_SHARE * now.power_w)


def _compare(uuid: str, hour: Mapping[str, Hour], earlier: Hours) -> Rise | None:
    now = hour[uuid]
    # A faster fan counts too: automatic control speeds it up on a dusty card, which hides part of the rise.
    matches = [
        each
        for each in earlier
        if (then := each.get(uuid))
        and _has_same_watts(now, then)
        and then.fan_percent <= now.fan_percent + SAME_FAN_PERCENT
    ]
    if len(matches) < LEAST_HOURS:
        return None
    own_c = now.temperature_c - statistics.median(each[uuid].temperature_c for each in matches)
    if own_c < LEAST_OWN_RISE_C:
        return Rise(now, own_c, own_c)
    beyond_others_c = [
        now.temperature_c - each[uuid].temperature_c - statistics.median(others_c)
        for each in matches[:: max(1, len(matches) // MOST_MATCHES)]
        if (others_c := _rises_of_others_c(uuid, hour, each))
    ]
    if len(beyond_others_c) < LEAST_HOURS:
        return None
    return Rise(now, own_c, own_c - statistics.median(beyond_others_c))


def _rises_of_others_c(uuid: str, hour: Mapping[str, Hour], earlier: Mapping[str, Hour]) -> list[float]:
    """Returns nothing if the other cards draw much more now, since their exhaust then explains a rise."""
    both = [(now, then) for other, now in hour.items() if other != uuid and (then := earlier.get(other))]
    if sum(now.power_w - then.power_w for now, then in both) > STEADY_SHARE * sum(t.power_w for _, t in both):
        return []
    return [
        now.temperature_c - then.temperature_c
        for now, then in both
        if _has_same_watts(now, then) and abs(now.fan_percent - then.fan_percent) <= SAME_FAN_PERCENT
    ]


def finding(card: Card, rise: Rise) -> Finding:
    now, then_c = rise.now, round(rise.now.temperature_c) - round(rise.own_c)
    return Finding(
        "dust",
        "info",
        (card.bus_id,),
        f"{card.where} runs {rise.own_c:.0f} C hotter than a month ago, and the other cards do not.",
        "Power off, and clean the dust out of its cooler. If it stays hot, renew its thermal paste.",
        "It is louder, and reaches its temperature limit sooner.",
        (
            f"{now.temperature_c:.0f} C at {now.power_w:.0f} W with its fan at {now.fan_percent:.0f}%",
            f"a month ago {then_c} C, at the same watts and without a faster fan",
            f"the other cards have changed by {round(rise.others_c):+d} C",
        ),
    )
