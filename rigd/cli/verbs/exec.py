import sys
from typing import TYPE_CHECKING, cast

from rigd.base import cudafit
from rigd.base.options import Parser
from rigd.cli import amounts
from rigd.cli.common import ending, not_run, note, print_json
from rigd.cli.jobs import commands, jobargs, submit
from rigd.cli.jobs.attach import Screen, exit_code
from rigd.errors import RigError
from rigd.standalone.node import Node

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """Starts one rank for each card that Slurm, HTCondor or Metaflow has given to this node,
joins the other nodes, and sizes accumulation as `run` does. It needs no daemon. Start it once a node."""
EXAMPLES = """examples:
  srun --nodes 2 --ntasks-per-node 1 --gres gpu:4 rigctl exec train.py --accum auto
  rigctl exec finetune.py -- --gradient_accumulation_steps {accum}"""


def build_parser() -> Parser:
    parser = jobargs.launch_parser("exec", DESCRIPTION, EXAMPLES)
    add = parser.add_argument
    add("--gpus", metavar="N", default="all", help="use only so many of the cards that it was given")
    add("--interface", metavar="NAME", help="the network between the nodes (default: as NCCL chooses)")
    add(
        "--wait",
        metavar="TIME",
        type=amounts.duration_s,
        default=600,
        help="for the other nodes (default: 10m)",
    )
    return parser


def main(arguments: list[str]) -> int:
    asked = jobargs.parse(build_parser(), arguments)
    options = asked.options
    for warning in submit.check(asked, lambda: (cudafit.read_driver_version(), [])):
        note(f"warning: {warning}")
    screen = Screen(sys.stderr if options.json else sys.stdout)
    try:
        request = {**submit.in_context(asked), "python": commands.find_python(options.python)}
        node = Node(request, options.interface, options.wait, screen, note)
        record = node.record(node.run())
    except RigError as error:
        raise not_run(error) from None
    screen.finish()
    job = cast("records.Job", record)
    for line in job["advice"] if record["node"] == 0 else ():
        note(line)
    if job["reason"]:
        note(ending(job))
    submit.note_next_command(job, "exec", arguments)
    if options.json:
        print_json(record)
    return exit_code(job)
