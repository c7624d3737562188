from rigd.base.options import Parser, split_at_dashes
from rigd.cli.common import add_power_options
from rigd.cli.jobs import queueargs, several, submit
from rigd.client import Client

DESCRIPTION = """Runs a job again under the same id, with the command, folder and environment that it had.
It avoids cards that have gone bad and keeps its global batch, or says that it cannot.
Arguments after -- are added to its command, and stay for later retries.
If its load may have taken the machine down, give it a lower --power or --clock."""
EXAMPLES = """examples:
  rigctl retry 12
  rigctl retry 12 -- --resume last.pt
  rigctl retry 12 --power 200 --gpus all"""


def build_parser() -> Parser:
    parser = several.parser("retry", DESCRIPTION, EXAMPLES)
    parser.add_argument("--gpus", metavar="CARDS", help="other cards, with whatever batch they give")
    add_power_options(parser)
    queueargs.add_limits(parser)
    return parser


def main(arguments: list[str]) -> int:
    own, added = split_at_dashes(arguments)
    options = build_parser().parse_args(own)
    changes = {
        "arguments": added,
        "gpus": options.gpus,
        "power": options.power,
        "clock_mhz": options.clock,
        "time_limit_s": options.time_limit,
        "memory_bytes": options.mem,
    }
    client, job_ids = Client(options.socket), several.ids(options.ids)
    jobs, code = several.post(client, job_ids, "retry", changes, is_repeatable=False)
    if len(job_ids) == 1:
        return submit.detach(jobs[0], job_ids, options.json)
    several.report(jobs, len(job_ids), options.json)
    return code
