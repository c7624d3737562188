import json
import sys
import time
from functools import partial
from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli.common import label_simulated, print_json, say, verb_parser, whole_number
from rigd.cli.jobs.attach import retry_until_back
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records

EXAMPLES = """examples:
  rigctl events -n 20
  rigctl events -f"""


def build_parser() -> Parser:
    parser = verb_parser(
        "events", "What happened and why: changed limits, failed writes, heat, outages, jobs.", EXAMPLES
    )
    parser.add_argument("-f", "--follow", action="store_true", help="go on; with --json, one event a line")
    parser.add_argument(
        "-n", "--lines", metavar="N", type=whole_number, default=50, help="the latest N (default: 50)"
    )
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    client = Client(options.socket)
    # It asks for at least one, whose id is where following starts.
    answer: records.Events = client.call("GET", "events", most=max(options.lines, 1))
    last_id = answer["events"][-1]["id"] if answer["events"] else 0
    answer["events"] = answer["events"] if options.lines else []
    if options.json and not options.follow:
        print_json(answer)
        return 0
    if not options.json:
        label_simulated(answer)
    while True:
        for event in answer["events"]:
            last_id = event["id"]
            say(json.dumps({"simulated": answer["simulated"], **event}) if options.json else _line(event))
        if not options.follow:
            return 0
        sys.stdout.flush()
        answer = retry_until_back(partial(client.call, "GET", "events", after=last_id, timeout_s=30))


def _line(event: "records.Event") -> str:
    repeats = f" ({event['count']} times in a minute)" if event["count"] > 1 else ""
    when = time.strftime("%F %T", time.localtime(event["at_unix_s"]))
    return f"{when}  {event['kind']:10}  {event['message']}{repeats}"
