from rigd.base.options import Parser
from rigd.cli.jobs import several
from rigd.client import Client

DESCRIPTION = "Returns held jobs to their place in the queue."
EXAMPLES = """examples:
  rigctl release 12-15
  rigctl release 12 --now"""


def build_parser() -> Parser:
    parser = several.parser("release", DESCRIPTION, EXAMPLES)
    parser.add_argument(
        "--now", action="store_true", help="let them start although the schedule or their --at says later"
    )
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    return several.change(
        Client(options.socket), several.ids(options.ids), "release", {"now": options.now}, options.json
    )
