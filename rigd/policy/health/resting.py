"""Finds cards that stay in a working power state although nothing runs on them."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from rigd.base import text
from rigd.model.cards import Card
from rigd.model.config import J_PER_KWH, EnergySettings
from rigd.model.health import Finding
from rigd.model.readings import LARGE_BYTES, Sensors
from rigd.policy.health.clocks import RESTING_PSTATE

SETTLES_WITHIN_S = 60  # A healthy card stays in a working state for a while after its last load.
LEAST_WASTE_W = 20
SMALLEST_CONTEXT_BYTES = 2**26  # Any program that uses CUDA holds more.
MONTH_S = 730 * 3600
# Without another card or a past to compare with, these shares of the default limit are the draw that is too
# high for any resting card, and the usual resting draw of a GeForce card.
TOO_HIGH_SHARE, USUAL_SHARE = 0.2, 0.06
ADVICE = (
    "Lift any clock lock with `sudo nvidia-smi -rgc` and `-rmc`, and any 'maximum performance' setting in "
    "nvidia-settings or LACT. Unplug any monitor from it. If it stays, reboot or try another driver version."
)


def is_awake(sensors: Sensors) -> bool:
    return sensors.pstate is not None and sensors.pstate < RESTING_PSTATE


def _is_unused(card: Card, sensors: Sensors) -> bool:
    """A program in another container is not listed, and shows only by its memory and its load."""
    is_free = card.state in ("idle", "drained", "quarantined") and not card.probe and not sensors.processes
    used_bytes = sensors.memory_used_bytes
    if sensors.utilization_percent:
        return is_free and used_bytes is not None and used_bytes < SMALLEST_CONTEXT_BYTES
    return is_free and (used_bytes or 0) < LARGE_BYTES


class RestWatch:
    def __init__(self) -> None:
        self._awake_since: dict[str, float] = {}

    def findings(
        self,
        cards: Sequence[tuple[Card, Sensors]],
        rested_w: Mapping[str, float],
        prices: EnergySettings,
        now: float,
    ) -> Iterator[Finding]:
        """Call it in each pass. `rested_w` has the lowest draw in the history of each card, by UUID."""
        unused = [(card, sensors) for card, sensors in cards if sensors.power_w and _is_unused(card, sensors)]
        awake = [(card, sensors) for card, sensors in unused if is_awake(sensors)]
        self._awake_since = {card.bus_id: self._awake_since.get(card.bus_id, now) for card, _ in awake}
        for card, sensors in awake:
            if now - self._awake_since[card.bus_id] < SETTLES_WITHIN_S:
                continue
            alike_w = [
                other.power_w or 0
                for other, theirs in unused
                if other.model == card.model and (theirs.pstate or 0) >= RESTING_PSTATE
            ]
            if usual := _usual_draw(card, alike_w, rested_w.get(card.uuid or "")):
                yield _finding(card, sensors, *usual, prices)


def _usual_draw(card: Card, alike_w: Sequence[float], rested_w: float | None) -> tuple[float, str] | None:
    """Returns what the card should draw at rest and how that is known, if it draws clearly more."""
    draw_w, default_w = card.power_w or 0, card.default_limit_w or 0
    known = []
    if alike_w:
        known.append((statistics.median(alike_w), "the other cards of this model rest at"))
    else:
        if rested_w:
            known.append((rested_w, "it has rested before at"))
        if default_w and draw_w >= TOO_HIGH_SHARE * default_w and "GeForce" in (card.model or ""):
            known.append((USUAL_SHARE * default_w, "such a card usually rests at about"))
    return next((each for each in known if draw_w >= max(1.5 * each[0], each[0] + LEAST_WASTE_W)), None)


def _finding(card: Card, sensors: Sensors, usual_w: float, source: str, prices: EnergySettings) -> Finding:
    waste_w = (card.power_w or 0) - usual_w
    monthly_kwh, price = waste_w * MONTH_S / J_PER_KWH, prices.price_per_kwh
    money = "" if price is None else f", or {text.money(monthly_kwh * price, prices.currency)}"
    return Finding(
        "idle_power",
        "warn",
        (card.bus_id,),
        f"{card.where} does not come to rest: it stays in P{sensors.pstate} at "
        f"{text.figure(card.power_w, ' W')} with no process on it.",
        ADVICE,
        f"It wastes {waste_w:,.0f} W while idle, which is {monthly_kwh:,.0f} kWh a month{money}.",
        (f"{source} {usual_w:,.0f} W",),
    )
