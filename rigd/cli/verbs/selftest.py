import platform
import sys
from collections import Counter
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import print_json, say, verb_parser
from rigd.cli.verbs._checks import Checks, Result
from rigd.client import Client, rows
from rigd.errors import NoDaemon, RigError
from rigd.version import VERSION

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """Tries on the idle cards all that rigd asks of NVML, CUDA and NCCL, and prints a report.
For some seconds it changes one card's cap, clocks and fans, and then restores them. As any cap does,
that turns on the card's persistence mode. Run it from the environment that has your torch."""
EXAMPLES = """examples:
  rigctl selftest
  rigctl selftest --read-only > report.txt"""
# Each step has a title, and a flag that says whether it changes a setting.
STEPS = {
    "nvml": ("NVML's readings", False),
    "cap": ("A cap, set and restored", True),
    "clocks": ("A clock lock, set and lifted", True),
    "fans": ("Fans, set and handed back", True),
    "probes": ("The CUDA and NCCL probes", False),
    "syncs": ("Each way to compress, against the exact average", False),
    "helper_job": ("A job with rigd.train", False),
    "unedited_job": ("An unedited DDP job", False),
}


def build_parser() -> Parser:
    parser = verb_parser("selftest", DESCRIPTION, EXAMPLES)
    parser.add_argument("--read-only", action="store_true", help="leave out the steps that change a setting")
    parser.add_argument("--python", metavar="PATH", help="for the jobs (default: python on your PATH)")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    client = Client(options.socket)
    status: records.Status = client.call("GET", "status")
    idle = [card for card in status["gpus"] if card["state"] == "idle" and card["schedulable"]]
    checks, about, steps = Checks(client, idle, options.python), _about(status), []
    if not options.json:
        say(*about, "")
    for name, (title, changes) in STEPS.items():
        outcome, lines = ("skipped", ["--read-only"]) if changes and options.read_only else _run(checks, name)
        steps.append({"step": name, "outcome": outcome, "lines": lines})
        if not options.json:
            say(f"{outcome.upper():9}{title}", *(f"{'':9}  {line}" for line in lines))
            sys.stdout.flush()
    if options.json:
        print_json({"simulated": status["simulated"], "about": about, "steps": steps})
    return int(any(step["outcome"] == "failed" for step in steps))


def _run(checks: Checks, name: str) -> Result:
    if name != "nvml" and not checks.cards:
        return "skipped", ["No card is idle."]
    try:
        result: Result = getattr(checks, name)()
    except NoDaemon:
        raise
    except RigError as error:
        return "failed", [str(error)]
    return result


def _about(status: "records.Status") -> list[str]:
    """Describes the rig without UUIDs or the host's name, since the report is meant to be posted."""
    kinds = Counter(
        (text.model(card["model"]), rows.expected_link(card), card["state"]) for card in status["gpus"]
    )
    return [
        f"rigd {VERSION}{', on a SIMULATED rig' if status['simulated'] else ''}, {status['supervision']}",
        f"Linux {platform.release()}, Python {platform.python_version()}, driver {status['driver_version']}",
        *(
            f"{count} x {model}, {state}; expected link: {link}"
            for (model, link, state), count in kinds.items()
        ),
        f"Health: {status['health']}",
    ]
