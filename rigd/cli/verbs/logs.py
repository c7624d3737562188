import io
import sys
from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli.common import ending, job_parser, note, note_missing_output, print_json, whole_number
from rigd.cli.jobs.attach import Relay, retry_if_cut_off
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records

EXAMPLES = """examples:
  rigctl logs 12 -f
  rigctl logs 12 --rank 3 --attempt 1"""


def build_parser() -> Parser:
    parser = job_parser(
        "logs", "A job's output: that of all its ranks, or everything that one rank wrote.", EXAMPLES
    )
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    parser.add_argument("--rank", metavar="N", type=whole_number)
    parser.add_argument(
        "--attempt", metavar="N", type=whole_number, help="of a job that was retried (default: the latest)"
    )
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    client = Client(options.socket)
    job: records.JobAnswer = client.call("GET", f"jobs/{options.id}")
    attempt = job["attempt"] if options.attempt is None else options.attempt
    if job["started_unix_s"] is None and attempt == job["attempt"]:
        if job["kind"] == "service" and job["earlier"] and options.attempt is None and not options.follow:
            attempt -= 1
            note(f"this is attempt {attempt}; {ending(job)}")
        else:
            note(f"job {job['id']} has no output: {job['reason']}")
    collected = io.StringIO()
    relay = Relay(client, options.id, collected if options.json else sys.stdout, attempt, options.rank)
    if options.follow and attempt == job["attempt"]:
        note_missing_output(relay.follow())
    else:
        retry_if_cut_off(relay.copy)
        relay.finish()
    if options.json:
        print_json({"id": options.id, "rank": options.rank, "text": collected.getvalue()})
    return 0
