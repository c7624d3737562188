"""The energy of a period, as the rows of a bill."""

import datetime
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from rigd.model.config import DEFAULT_EFFICIENCY, J_PER_KWH, Config
from rigd.model.energy import Bill, BillRow, Day, Grouping, Used
from rigd.model.history import Frame, Repricing, Repricings

Days = Mapping[str, tuple[Used, Used]]  # Each has the energy at the cards and at the wall.
Part = tuple[str, int | None, str, Used]  # It has a label, a job's id, a user and the energy.


def _kwh(energy_j: float) -> float:
    return round(energy_j / J_PER_KWH, 6)


def _row(label: str, days: Iterable[tuple[Used, Used]]) -> BillRow:
    cards, wall = (sum(column, Used()) for column in zip((Used(), Used()), *days, strict=True))
    return BillRow(
        label,
        _kwh(cards.energy_j),
        cards.known_cost,
        _kwh(wall.energy_j),
        wall.known_cost,
        unpriced_kwh=_kwh(cards.unpriced_j),
    )


def within(days: Days, most: int | None, month: str | None) -> Days:
    chosen = sorted(day for day in days if day.startswith(month or ""))
    return {day: days[day] for day in chosen[-most if most else 0 :]}


def with_repricing(
    earlier: Repricings, first_day: str, last_day: str, price_per_kwh: float, now_unix_s: float
) -> Repricings:
    first, last = (datetime.datetime.fromisoformat(day) for day in (first_day, last_day))
    until_unix_s = min(now_unix_s, (last + datetime.timedelta(days=1)).timestamp())
    return Repricings((*earlier.periods, Repricing(first.timestamp(), until_unix_s, price_per_kwh)))


def repriced(frame: Frame, start_unix_s: float, corrections: Repricings) -> Frame:
    """Returns the frame at the latest price that was set for its start."""
    for period in reversed(corrections.periods):
        if period.since_unix_s <= start_unix_s < period.until_unix_s:
            cards, wall = (
                Used(used.energy_j, used.energy_j / J_PER_KWH * period.price_per_kwh)
                for used in (frame.cards_used, frame.wall_used)
            )
            return replace(frame, cards_used=cards, wall_used=wall)
    return frame


def bill(
    config: Config, days: Days, by: Grouping, parts: Sequence[Part], unstored: tuple[float, str] | None
) -> Bill:
    """`parts` has the users or the jobs, where the bill goes by those.

    `unstored` has the joules that cannot be stored, and the reason.
    """
    notes, price = _notes(config, days, unstored), config.energy.price_per_kwh
    days = {day: (cards.priced_at(price), wall.priced_at(price)) for day, (cards, wall) in days.items()}
    parts = [(label, job_id, user, used.priced_at(price)) for label, job_id, user, used in parts]
    daily = [_row(day, [both]) for day, both in days.items()]
    total = _row("total", days.values())
    if by == "day":
        rows = daily
    elif by == "month":
        months = dict.fromkeys(day[:7] for day in days)
        rows = [_row(month, within(days, None, month).values()) for month in months]
    else:
        rows = [
            BillRow(
                label,
                _kwh(used.energy_j),
                used.known_cost,
                job_id=job_id,
                user=user,
                unpriced_kwh=_kwh(used.unpriced_j),
            )
            for label, job_id, user, used in parts
        ]
        rest_kwh = max(0, round(total.energy_kwh - sum(row.energy_kwh for row in rows), 6))
        rest_cost = total.cost and max(0, round(total.cost - sum(row.cost or 0 for row in rows), 6))
        unpriced_kwh = max(0, round(total.unpriced_kwh - sum(row.unpriced_kwh for row in rows), 6))
        rows.append(BillRow("idle, and all else", rest_kwh, rest_cost, unpriced_kwh=unpriced_kwh))
    listed = [Day(row.label, row.energy_kwh, row.wall_kwh or 0, row.cost, row.wall_cost) for row in daily]
    prices = config.energy
    total = total if days else replace(total, cost=None, wall_cost=None)
    return Bill(prices.price_per_kwh, prices.currency, listed, by, rows, total, notes)


def _notes(config: Config, days: Days, unstored: tuple[float, str] | None) -> list[str]:
    if other_w := sum(circuit.other_watts for circuit in config.circuits):
        host = f"It counts a steady {other_w:,.0f} W of other_watts for the host, and not its real draw"
    else:
        host = "It leaves out the host's processors, disks and fans, until a [[circuit]] has other_watts"
    efficiency = "each circuit's efficiency" if config.circuits else f"an efficiency of {DEFAULT_EFFICIENCY}"
    notes = [
        f"The figure at the wall is the cards' energy over {efficiency}. {host}. Nothing counts cooling the "
        "room, a card without a power reading, or the time from a boot until rigd starts."
    ]
    if unpriced_kwh := sum(cards.unpriced_j for cards, _ in days.values()) / J_PER_KWH:
        notes.append(
            f"{unpriced_kwh:,.3f} kWh have no price, so the costs leave them out. Set price_per_kwh under "
            "[energy] in the configuration to include them."
            if config.energy.price_per_kwh is None
            else f"{unpriced_kwh:,.3f} kWh were used before a price was set, and count at today's price. "
            "`rigctl energy --reprice` gives them one of their own."
        )
    if unstored:
        notes.append(
            f"The latest {unstored[0] / J_PER_KWH:,.3f} kWh cannot be stored ({unstored[1]}). They are "
            "included here, and will be missing from the bill if the machine goes down first."
        )
    return notes
