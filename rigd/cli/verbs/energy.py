from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import label_simulated, print_json, print_table, say, verb_parser, whole_number
from rigd.client import Client

KEYS = ("energy_kwh", "cost", "wall_kwh", "wall_cost")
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
    answer = Client(options.socket).call("GET", "energy", days=options.days)
    if options.json:
        print_json(answer)
        return 0
    days, priced = answer["days"], answer["price_per_kwh"] is not None
    if len(days) > 1:
        days.append({"day": "total", **{key: sum(day[key] or 0 for day in days) for key in KEYS}})

    def cell(key: str, value: float) -> str:
        return (
            f"{value:,.3f} kWh"
            if key.endswith("kwh")
            else text.money(value if priced else None, answer["currency"])
        )

    label_simulated(answer)
    rows = ((day["day"], *(cell(key, day[key]) for key in KEYS)) for day in days)
    print_table(("DAY", "CARDS", "COST", "AT THE WALL (ESTIMATE)", "COST"), rows)
    if not priced:
        say("", "For the cost, set price_per_kwh under [energy] in the configuration.")
    return 0
