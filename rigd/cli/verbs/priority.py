from rigd.base.options import Parser
from rigd.cli import amounts
from rigd.cli.jobs import several
from rigd.client import Client

EXAMPLES = """examples:
  rigctl priority 12 10
  rigctl priority 12-15 -5"""


def build_parser() -> Parser:
    parser = several.parser(
        "priority", "Sets the priority of waiting jobs. Higher starts sooner; 0 is the default.", EXAMPLES
    )
    parser.add_argument("priority", metavar="PRIORITY", type=amounts.priority)
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    body = {"priority": options.priority}
    return several.change(Client(options.socket), several.ids(options.ids), "priority", body, options.json)
