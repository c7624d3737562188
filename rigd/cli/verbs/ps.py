from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli.common import label_simulated, print_json, print_table, say, verb_parser
from rigd.client import Client, rows

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """Every process on the cards, whether rigd started it or not. For another user's process, only
the program's name is shown, in brackets."""
EXAMPLES = """examples:
  rigctl ps
  rigctl ps --gpus 3"""


def build_parser() -> Parser:
    parser = verb_parser("ps", DESCRIPTION, EXAMPLES)
    parser.add_argument("--gpus", metavar="CARDS", help="only these cards (default: all)")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    answer: records.Processes = Client(options.socket).call("GET", "ps", gpus=options.gpus)
    if options.json:
        print_json(answer)
        return 0
    label_simulated(answer)
    if answer["processes"]:
        print_table(rows.PROCESS_HEADER, map(rows.process_row, answer["processes"]))
    elif not answer["notes"]:
        say(f"No process is using {'these cards' if options.gpus else 'a card'}.")
    say(*answer["notes"])
    return 0
