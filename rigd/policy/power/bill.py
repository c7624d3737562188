"""The energy of a period, as the rows of a bill."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from rigd.model.config import DEFAULT_EFFICIENCY, J_PER_KWH, Config
from rigd.model.energy import Bill, BillRow, Day, Grouping, Used

Days = Mapping[str, tuple[Used, Used]]  # Each has the energy at the cards and at the wall.
Part = tuple[str, int | None, str, Used]  # It has a label, a job's id, a user and the energy.


def _kwh(used: Used) -> float:
    return round(used.energy_j / J_PER_KWH, 6)


def _row(label: str, days: Iterable[tuple[Used, Used]]) -> BillRow:
    cards, wall = (sum(column, Used()) for column in zip((Used(), Used()), *days, strict=True))
    return BillRow(label, _kwh(cards), cards.known_cost, _kwh(wall), wall.known_cost)


def within(days: Days, most: int | None, month: str | None) -> Days:
    chosen = sorted(day for day in days if day.startswith(month or ""))
    return {day: days[day] for day in chosen[-most if most else 0 :]}


def bill(config: Config, days: Days, by: Grouping, parts: Sequence[Part]) -> Bill:
    """`parts` has the users or the jobs, where the bill goes by those."""
    daily = [_row(day, [both]) for day, both in days.items()]
    total = _row("total", days.values())
    if by == "day":
        rows = daily
    elif by == "month":
        months = dict.fromkeys(day[:7] for day in days)
        rows = [_row(month, within(days, None, month).values()) for month in months]
    else:
        rows = [
            BillRow(label, _kwh(used), used.known_cost, job_id=job_id, user=user)
            for label, job_id, user, used in parts
        ]
        rest_kwh = max(0, round(total.energy_kwh - sum(row.energy_kwh for row in rows), 6))
        rest_cost = total.cost and max(0, round(total.cost - sum(row.cost or 0 for row in rows), 6))
        rows.append(BillRow("idle, and all else", rest_kwh, rest_cost))
    listed = [Day(row.label, row.energy_kwh, row.wall_kwh or 0, row.cost, row.wall_cost) for row in daily]
    prices = config.energy
    total = total if days else replace(total, cost=None, wall_cost=None)
    return Bill(prices.price_per_kwh, prices.currency, listed, by, rows, total, _notes(config, days))


def _notes(config: Config, days: Days) -> list[str]:
    if other_w := sum(circuit.other_watts for circuit in config.circuits):
        host = f"It counts a steady {other_w:,.0f} W of other_watts for the host, and not its real draw"
    else:
        host = "It leaves out the host's processors, disks and fans, until a [[circuit]] has other_watts"
    efficiency = "each circuit's efficiency" if config.circuits else f"an efficiency of {DEFAULT_EFFICIENCY}"
    notes = [
        f"The figure at the wall is the cards' energy over {efficiency}. {host}. Nothing counts cooling the "
        "room, a card without a power reading, or the time from a boot until rigd starts."
    ]
    if unpriced_j := sum(cards.unpriced_j for cards, _ in days.values()):
        notes.append(
            f"{unpriced_j / J_PER_KWH:,.3f} kWh have no price. They get the first price_per_kwh that you set "
            "under [energy] in the configuration."
        )
    return notes
