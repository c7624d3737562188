from rigd.base.options import Parser
from rigd.cli.common import print_json, verb_parser
from rigd.cli.quick import LATEST_ENDED
from rigd.client import Client

EXAMPLES = """examples:
  rigctl jobs
  rigctl jobs --all | grep failed"""


def build_parser() -> Parser:
    parser = verb_parser("jobs", f"The queue, running jobs and the last {LATEST_ENDED} that ended.", EXAMPLES)
    parser.add_argument("-a", "--all", action="store_true", help="every job, as --json always gives")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    client = Client(options.socket)
    if options.json:
        print_json(client.call("GET", "jobs"))
    else:
        table = b"".join(client.stream("jobs/table", ended=None if options.all else LATEST_ENDED))
        print(table.decode(errors="replace"), end="")
    return 0
