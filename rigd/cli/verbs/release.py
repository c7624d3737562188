from rigd.base.options import Parser
from rigd.cli.jobs import several
from rigd.client import Client

DESCRIPTION = "Returns held jobs to their place in the queue."
EXAMPLES = """examples:
  rigctl release 12-15"""


def build_parser() -> Parser:
    return several.parser("release", DESCRIPTION, EXAMPLES)


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    return several.change(Client(options.socket), several.ids(options.ids), "release", {}, options.json)
