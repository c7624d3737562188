from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import label_simulated, print_json, print_table, say, verb_parser, whole_number
from rigd.client import Client, rows

if TYPE_CHECKING:
    from rigd.client import records

EXAMPLES = """examples:
  rigctl power energy --days 30"""


def build_parser() -> Parser:
    description = "Energy by day: that of the cards as measured, and an estimate for the wall."
    parser = verb_parser("power energy", description, EXAMPLES)
    parser.add_argument(
        "--days", metavar="N", type=whole_number, help="the latest days with readings (default: 14)"
    )
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    answer: records.Energy = Client(options.socket).call("GET", "energy", days=options.days)
    if options.json:
        print_json(answer)
        return 0
    days, priced = answer["days"], answer["price_per_kwh"] is not None
    if len(days) > 1:
        days.append(rows.total_of(days))

    def cells(kwh: float, cost: float | None) -> tuple[str, str]:
        return f"{kwh:,.3f} kWh", text.money(cost if priced else None, answer["currency"])

    label_simulated(answer)
    print_table(
        ("DAY", "CARDS", "COST", "AT THE WALL (ESTIMATE)", "COST"),
        (
            (day["day"], *cells(day["energy_kwh"], day["cost"]), *cells(day["wall_kwh"], day["wall_cost"]))
            for day in days
        ),
    )
    if not priced:
        say("", "For the cost, set price_per_kwh under [energy] in the configuration.")
    return 0
