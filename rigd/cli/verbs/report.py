from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli import moments
from rigd.cli.common import print_json, say, verb_parser
from rigd.client import Client, reporttext

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """What happened in a period: the jobs that ended, faults, reboots, each card's peak temperature
and throttling, each circuit's peak draw, and the energy with its cost."""
EXAMPLES = """examples:
  rigctl report
  rigctl report --since 12h
  rigctl report --since 'fri 18:00'"""


def build_parser() -> Parser:
    parser = verb_parser("report", DESCRIPTION, EXAMPLES)
    parser.add_argument(
        "--since",
        metavar="WHEN",
        type=moments.age_s,
        default="24h",
        help=f"{moments.SINCE_HELP} (default: 24h)",
    )
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    report: records.ReportAnswer = Client(options.socket).call(
        "GET", "report", seconds=max(1, int(options.since))
    )
    if options.json:
        print_json(report)
    else:
        say(*reporttext.lines(report))
    return 0
