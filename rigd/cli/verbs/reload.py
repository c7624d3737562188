from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli.common import print_json, say, verb_parser
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = "Has the daemon read its configuration again. If that is bad, the earlier one stays in force."
EXAMPLES = """examples:
  sudo rigctl reload"""


def build_parser() -> Parser:
    return verb_parser("reload", DESCRIPTION, EXAMPLES)


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    answer: records.Reloaded = Client(options.socket).call("POST", "reload")
    if options.json:
        print_json(answer)
    else:
        how = "has been read, but not all its limits hold" if answer["overridden"] else "is in force"
        say(f"{answer['config_file']} {how}.", *answer["overridden"], *answer["warnings"])
    return 0
