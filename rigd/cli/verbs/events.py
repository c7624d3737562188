import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli import moments
from rigd.cli.common import label_simulated, note, print_json, say, verb_parser, whole_number
from rigd.cli.jobs.attach import retry_until_back
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records

USUAL_LINES = 50
PAGE = 1000  # Longer lists are asked for in parts, so that no request holds up the daemon.
EXAMPLES = """examples:
  rigctl events -n 20
  rigctl events --since 12h --gpus 3
  rigctl events --kind health,reboot,outage
  rigctl events -f --job 12"""


def build_parser() -> Parser:
    parser = verb_parser(
        "events", "What happened and why: changed limits, faults, heat, reboots, outages and jobs.", EXAMPLES
    )
    parser.add_argument("-f", "--follow", action="store_true", help="go on; with --json, one event a line")
    parser.add_argument(
        "-n",
        "--lines",
        metavar="N",
        type=whole_number,
        help=f"the latest N (default: {USUAL_LINES}, or all with --since)",
    )
    parser.add_argument("--since", metavar="WHEN", type=moments.age_s, help=moments.SINCE_HELP)
    parser.add_argument("--gpus", metavar="CARDS", action="append", help="only the events of these cards")
    parser.add_argument("--card", metavar="CARDS", dest="gpus", action="append", help="the same")
    parser.add_argument("--job", metavar="ID", type=whole_number, help="only the events of this job")
    parser.add_argument("--kind", metavar="KINDS", action="append", help="only these kinds, like health,job")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    filters = {
        "since_unix_s": options.since and time.time() - options.since,
        "gpus": options.gpus and ",".join(options.gpus),
        "job": options.job,
        "kinds": options.kind and ",".join(options.kind),
    }
    ask: Callable[..., records.Events] = partial(Client(options.socket).call, "GET", "events", **filters)
    lines = USUAL_LINES if options.lines is None and not options.since else options.lines
    # It asks for at least one, whose id is where following starts.
    answer = _ask_for_all(ask) if lines is None else ask(most=max(lines, 1))
    last_id = answer["events"][-1]["id"] if answer["events"] else 0
    answer["events"] = [] if lines == 0 else answer["events"]
    if options.json and not options.follow:
        print_json(answer)
        return 0
    if not options.json:
        label_simulated(answer)
    if not (last_id or options.follow) and any(each is not None for each in filters.values()):
        note("no event matches.")
    while True:
        for event in answer["events"]:
            last_id = event["id"]
            say(json.dumps({"simulated": answer["simulated"], **event}) if options.json else _line(event))
        if not options.follow:
            return 0
        sys.stdout.flush()
        answer = retry_until_back(partial(ask, after=last_id, timeout_s=30))


def _ask_for_all(ask: Callable[..., "records.Events"]) -> "records.Events":
    answer = ask(after=0, most=PAGE)
    page = found = answer["events"]
    while len(page) == PAGE:
        page = ask(after=page[-1]["id"], most=PAGE)["events"]
        found = [*found, *page]
    return {**answer, "events": found}


def _line(event: "records.Event") -> str:
    repeats = f" ({event['count']} times in a minute)" if event["count"] > 1 else ""
    return f"{text.timestamp(event['at_unix_s'])}  {event['kind']:10}  {event['message']}{repeats}"
