import signal
import sys
import time
from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli.common import print_json, say, verb_parser, whole_number
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """drain     takes cards out of use; a running job goes on
undrain   returns drained or quarantined cards, and forgets their past errors
accept    accepts the current link as normal, forgets a card that you removed, or confirms that the
          configuration has the right circuit and supply for a card that you moved
identify  makes one card findable on the frame: by its fans, or else by a pulsed load"""
EXAMPLES = """examples:
  sudo rigctl gpu drain 3 --reason 'new riser on order'
  sudo rigctl gpu accept all
  sudo rigctl gpu identify shelf1-left"""


def build_parser() -> Parser:
    parser = verb_parser("gpu", DESCRIPTION, EXAMPLES)
    parser.add_argument("action", choices=("drain", "undrain", "accept", "identify"))
    parser.add_argument(
        "cards", metavar="CARDS", nargs="*", help="all, or indices, ranges, names, addresses or UUIDs"
    )
    parser.add_argument("--gpus", metavar="CARDS", help="the same")
    parser.add_argument("--reason", help="for drain")
    parser.add_argument("--seconds", type=whole_number, help="for identify (default: 30)")
    return parser


def main(arguments: list[str]) -> int:
    parser = build_parser()
    options = parser.parse_intermixed_args(arguments)
    if not (gpus := ",".join(filter(None, (*options.cards, options.gpus)))):
        parser.error(f"name the cards, as in `rigctl gpu {options.action} 3`")
    for option, action in (("reason", "drain"), ("seconds", "identify")):
        if getattr(options, option) is not None and options.action != action:
            parser.error(f"--{option} goes with {action}")
    seconds = 30 if options.seconds is None else options.seconds
    extra = {"drain": {"reason": options.reason}, "identify": {"seconds": seconds}}.get(options.action, {})
    client = Client(options.socket)
    answer: records.Identified = client.call("POST", f"gpus/{options.action}", {"gpus": gpus, **extra})
    if options.json:
        print_json(answer)
    else:
        say(*answer["messages"])
    sys.stdout.flush()
    if options.action == "identify" and answer["probe"]:  # The other actions answer with messages alone.
        from rigd.cli.probing import follow_probe  # rich is slow to import

        return int(follow_probe(client, answer["probe"])["state"] != "done")
    if options.action == "identify":
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            time.sleep(seconds)
        finally:
            client.call("POST", "gpus/identify", {"gpus": gpus, "seconds": 0})
    return 0
