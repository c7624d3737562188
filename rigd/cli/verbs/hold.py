from rigd.base.options import Parser
from rigd.cli.jobs import several
from rigd.client import Client

DESCRIPTION = "Keeps waiting jobs from starting. They keep their place, and hold nobody up."
EXAMPLES = """examples:
  rigctl hold 12-15"""


def build_parser() -> Parser:
    return several.parser("hold", DESCRIPTION, EXAMPLES)


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    return several.change(Client(options.socket), several.ids(options.ids), "hold", {}, options.json)
