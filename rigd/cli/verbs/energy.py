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
  rigctl power energy    # the same as `rigctl energy`"""
_FIGURES = ("energy_kwh", "cost", "wall_kwh", "wall_cost")


def _month(value: str) -> str:
    if not (match := re.fullmatch(r"([0-9]{4})[-/](0?[1-9]|1[0-2])", value.strip())):
        raise argparse.ArgumentTypeError(f"{value!r} is no month; write it like 2026-12")
    return f"{match[1]}-{int(match[2]):02}"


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
    add("--csv", action="store_true", help="print the rows for a spreadsheet")
    return parser


def main(arguments: list[str]) -> int:
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.csv and options.json:
        parser.error("give --csv or --json, and not both")
    query = {"by": options.by, "days": options.days, "month": options.month}
    answer: records.Energy = Client(options.socket).call("GET", "energy", **query)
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
    """Keeps a spreadsheet from taking a name for a formula or a number, as it does even within quotes."""
    return f"'{name}" if re.match(r"\s*[-=+@.0-9]", name) else name


def _print_csv(answer: "records.Energy") -> None:
    if answer["simulated"]:
        note("these figures are from a SIMULATED rig")
    by, writer = answer["by"], csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow((*_name_columns(by), *_FIGURES, "currency"))
    for row in answer["rows"]:
        names = [text.printable(name) for name in _names(row, by)]
        if by in ("user", "job"):
            own = 1 if by == "job" else 0
            names[own:] = map(_as_text, names[own:])
        figures = (row["energy_kwh"], row["cost"], row["wall_kwh"], row["wall_cost"])
        cells = ("" if each is None else f"{each:.6f}" for each in figures)
        writer.writerow((*names, *cells, _as_text(text.printable(answer["currency"]))))
