from collections.abc import Callable
from typing import TYPE_CHECKING

from rigd.base.options import Parser, split_at_dashes
from rigd.cli.common import label_simulated, print_json, say
from rigd.cli.jobs import jobargs
from rigd.cli.verbs import _layouts, _measure
from rigd.client import Client
from rigd.costmodel.batchplan import Sizing
from rigd.errors import BadInput

if TYPE_CHECKING:
    from rigd.cli.hosts.riggroup import RigGroup
    from rigd.client import records

    Planned = tuple[records.Forecast, dict[str, object]]  # A forecast, and the keys that --json adds to it.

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
    if options.measure:
        _measure.check(job)
    if options.layouts or options.links or options.networks:
        return _layouts.compare(options, Sizing(**job.request["sizing"]))
    if job.request["script"] is None and (options.params is None) != (options.step_ms is None):
        raise BadInput("without a script, --params and --step-ms are needed together.", "Give both.")
    if options.hosts is None:
        client = Client(options.socket)
        measured = _measure.on_this_rig(client, job, arguments) if options.measure else None
        return _show(measured, lambda: (client.call("POST", "plan", job.request), {}), options.json)
    from rigd.cli.hosts import riggroup

    own = split_at_dashes(arguments)[0]
    as_for_run = [*(word for word in own if word != "--measure"), *arguments[len(own) :]]
    with riggroup.assemble(options.hosts, options.interface, as_for_run) as group:
        measured = _measure.on_several_rigs(group, options) if options.measure else None
        return _show(measured, lambda: _across(group), options.json)


def _show(measured: _measure.Result | None, plan: "Callable[[], Planned]", as_json: bool) -> int:
    """Prints the plan, unless the script was to be measured and that has failed."""
    ran = {"job": measured.job} if measured else {}
    if measured and measured.exit_code:
        if as_json:
            print_json({"simulated": measured.job["simulated"], **ran})
        return measured.exit_code
    forecast, more = plan()
    if as_json:
        print_json({**forecast, **more, **ran})
    else:
        label_simulated(forecast)
        say(*forecast["reasons"])
    return 0


def _across(group: "RigGroup") -> "Planned":
    """Returns the first rig's forecast, with the cards of each rig."""
    offers = [rig.ask("offer", hosts=[each.name for each in group.rigs]) for rig in group.rigs]
    plans: list[records.Forecast] = [
        rig.ask("plan", seat=group.seat(n, offers)) for n, rig in enumerate(group.rigs)
    ]
    parts = [{"host": rig.name, "gpus": plan["gpus"]} for rig, plan in zip(group.rigs, plans, strict=True)]
    return plans[0], {"parts": parts}
