from rigd.cli.jobs import several
from rigd.client import Client

DESCRIPTION = "Returns held jobs to their place in the queue."
EXAMPLES = """examples:
  rigctl release 12-15"""


def main(arguments: list[str]) -> int:
    options = several.parser("release", DESCRIPTION, EXAMPLES).parse_args(arguments)
    return several.change(Client(options.socket), several.ids(options.ids), "release", None, options.json)
