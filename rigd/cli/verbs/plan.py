import signal
import sys
from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli.common import label_simulated, print_json, say
from rigd.cli.jobs import attach, jobargs, measure, submit
from rigd.cli.verbs import _layouts
from rigd.client import Client
from rigd.costmodel.batchplan import Sizing
from rigd.errors import EXIT_CANCELLED, BadInput

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """Shows the cards and the accumulation that `run` would choose, and why.
It starts nothing, except that --measure first runs a few steps of the script as an ordinary job.
With --layouts, it compares machines that you do not have."""
EXAMPLES = """examples:
  rigctl plan train.py --gpus all
  rigctl plan finetune.py --gpus all --measure -- --gradient_accumulation_steps {accum}
  rigctl plan --gpus 8 --params 350M --step-ms 120
  rigctl plan --hosts rig1,rig2 --gpus all --params 350M --step-ms 120
  rigctl plan --layouts 1x4,4x1,128x8 --links x4,x8 --networks 10GbE,100Gb --params 350M --step-ms 120"""


def build_parser() -> Parser:
    parser = jobargs.parser_for("plan", DESCRIPTION, EXAMPLES)
    parser.add_argument(
        "--measure",
        action="store_true",
        help="first run a few steps of the script, to size later runs; files that it writes stay",
    )
    _layouts.add_options(parser)
    return parser


def main(arguments: list[str]) -> int:
    job = jobargs.parse(build_parser(), arguments)
    options = job.options
    if options.layouts or options.links or options.networks:
        return _layouts.compare(options, Sizing(**job.request["sizing"]))
    if job.request["script"] is None and (options.params is None) != (options.step_ms is None):
        raise BadInput("without a script, --params and --step-ms are needed together.", "Give both.")
    more: dict[str, object] = {}
    if options.hosts is not None:
        forecast, more = _across(options.hosts, options.interface, arguments)
    else:
        client = Client(options.socket)
        if options.measure:
            measure.check(options, job.request)
            if not (ran := _measure(client, job)):
                return EXIT_CANCELLED
            if code := attach.exit_code(ran):
                return code
            measure.require_figures(ran)
            more = {"job": ran}
        forecast = client.call("POST", "plan", job.request)
    if options.json:
        print_json({**forecast, **more})
    else:
        label_simulated(forecast)
        say(*forecast["reasons"])
    return 0


def _measure(client: Client, asked: jobargs.JobArguments) -> "records.JobAnswer | None":
    request: records.Request = {**asked.request, "measure": True, "observe": True, "attached": True}
    job = submit.submit(client, asked._replace(request=request), {signal.SIGINT})
    measure.announce()
    if not (watched := submit.watch(client, job, sys.stderr if asked.options.json else sys.stdout)):
        return None
    submit.note_ending(watched[0])
    return watched[0]


def _across(
    hosts: str, interface: str | None, arguments: list[str]
) -> "tuple[records.Forecast, dict[str, object]]":
    """Returns the first rig's forecast, and the key that --json adds for the cards of each rig."""
    from rigd.cli.hosts import riggroup

    with riggroup.assemble(hosts, interface, arguments) as group:
        offers = [rig.ask("offer") for rig in group.rigs]
        plans: list[records.Forecast] = [
            rig.ask("plan", seat=group.seat(n, offers)) for n, rig in enumerate(group.rigs)
        ]
    parts = [{"host": rig.name, "gpus": plan["gpus"]} for rig, plan in zip(group.rigs, plans, strict=True)]
    return plans[0], {"parts": parts}
