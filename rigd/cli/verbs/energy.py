import argparse
import csv
import re
import sys
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import label_simulated, note, print_json, print_table, say, verb_parser, whole_number
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = "Energy at the price of its time: that of the cards as measured, and an estimate for the wall."
EXAMPLES = """examples:
  rigctl energy --days 30
  rigctl energy --by user --month 2026-12
  rigctl energy --by job --csv > jobs.csv
  sudo rigctl energy --days 3 --reprice 0.30
  rigctl power energy    # the same as `rigctl energy`"""
_FIGURES = ("energy_kwh", "cost", "wall_kwh", "wall_cost")


def _month(value: str) -> str:
    if not (match := re.fullmatch(r"([0-9]{4})[-/](0?[1-9]|1[0-2])", value.strip())):
        raise argparse.ArgumentTypeError(f"{value!r} is no month; write it like 2026-12")
    return f"{match[1]}-{int(match[2]):02}"


def _price(value: str) -> float:
    if not re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}|0,[0-9]{1,9}", value.strip()):
        raise argparse.ArgumentTypeError(f"{value!r} must be the price of one kWh, like 0.30")
    return float(value.replace(",", "."))


def build_parser() -> Parser:
    parser = verb_parser("energy", DESCRIPTION, EXAMPLES)
    add = parser.add_argument
    add("--by", choices=("day", "month", "user", "job"), default="day", help="default: day")
    add(
        "--days",
        metavar="N",
        type=whole_number,
        help="the latest with readings (default: 14 by day, else all)",
    )
    add("--month", metavar="YYYY-MM", type=_month, help="only this one")
    add(
        "--reprice",
        metavar="PRICE",
        type=_price,
        help="for an admin: give the period this price for each kWh",
    )
    add("--csv", action="store_true", help="print the rows for a spreadsheet")
    return parser


def main(arguments: list[str]) -> int:
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.csv and options.json:
        parser.error("give --csv or --json, and not both")
    query = {"by": options.by, "days": options.days, "month": options.month}
    client = Client(options.socket)
    answer: records.Energy = (
        client.call("GET", "energy", **query)
        if options.reprice is None
        else client.call("POST", "energy/reprice", {**query, "price_per_kwh": options.reprice})
    )
    if options.json:
        print_json(answer)
    elif options.csv:
        _print_csv(answer)
    else:
        _print_table(answer)
    return 0


def _names(row: "records.BillRow", by: str) -> list[str]:
    return [str(row["job_id"] or ""), row["label"], row["user"] or ""] if by == "job" else [row["label"]]


def _name_columns(by: str) -> list[str]:
    return ["job", "name", "user"] if by == "job" else [by]


def _print_table(answer: "records.Energy") -> None:
    by, days = answer["by"], answer["days"]

    def cells(kwh: float | None, cost: float | None) -> tuple[str, str]:
        return text.UNKNOWN if kwh is None else f"{kwh:,.3f} kWh", text.money(cost, answer["currency"])

    label_simulated(answer)
    if days and by in ("user", "job"):
        say(f"From {days[0]['day']} to {days[-1]['day']}")
    print_table(
        (*map(str.upper, _name_columns(by)), "CARDS", "COST", "AT THE WALL (ESTIMATE)", "COST"),
        (
            (
                *_names(row, by),
                *cells(row["energy_kwh"], row["cost"]),
                *cells(row["wall_kwh"], row["wall_cost"]),
            )
            for row in (*answer["rows"], answer["total"])
        ),
    )
    say("", *answer["notes"])


def _as_text(name: str) -> str:
    """Keeps a spreadsheet from taking a name for a formula or a number, as it does even within quotes.

    Where the comma is the decimal mark, spreadsheets also begin a new cell at each semicolon.
    """
    return re.sub(r'(^|;)(?=[\s"]*[-=+@.0-9])', r"\1'", name)


def _print_csv(answer: "records.Energy") -> None:
    if answer["simulated"]:
        note("these figures are from a SIMULATED rig")
    by, writer = answer["by"], csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow((*_name_columns(by), *_FIGURES, "currency", "unpriced_kwh"))
    for row in answer["rows"]:
        names = [text.printable(name) for name in _names(row, by)]
        if by in ("user", "job"):
            own = 1 if by == "job" else 0
            names[own:] = map(_as_text, names[own:])
        figures = (row["energy_kwh"], row["cost"], row["wall_kwh"], row["wall_cost"])
        cells = ("" if each is None else f"{each:.6f}" for each in figures)
        currency = _as_text(text.printable(answer["currency"]))
        writer.writerow((*names, *cells, currency, f"{row['unpriced_kwh']:.6f}"))
    for line in answer["notes"]:
        note(line)
