from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli.common import print_json, say, verb_parser
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = "Has the daemon send a test through each [[notify]] command, just as it sends an event."
EXAMPLES = """examples:
  rigctl notify test"""


def build_parser() -> Parser:
    parser = verb_parser("notify", DESCRIPTION, EXAMPLES)
    parser.add_argument("action", choices=["test"])
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    answer: records.Deliveries = Client(options.socket).call("POST", "notify/test")
    if options.json:
        print_json(answer)
    else:
        for each in answer["deliveries"]:
            say(
                f"{each['program']} failed: {each['trouble']}"
                if each["trouble"]
                else f"Test notification sent ({each['program']})."
            )
    return 1 if any(each["trouble"] for each in answer["deliveries"]) else 0
