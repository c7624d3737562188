import os
import pwd

from rigd.base.options import Parser
from rigd.cli.common import add_power_options, ending, note, socket_parser
from rigd.cli.jobs import attach, jobargs, queueargs, submit, terminal
from rigd.client import Client

DESCRIPTION = """Waits for cards, and starts your shell with them. The exit code is the shell's.
Leaving it, or losing the terminal, frees the cards."""
EXAMPLES = """examples:
  rigctl shell --gpus 2
  rigctl shell --share 6G --time-limit 2h"""


def build_parser() -> Parser:
    parser = socket_parser("shell", DESCRIPTION, EXAMPLES)
    jobargs.add_gpus(parser)
    parser.add_argument(
        "--log", action="store_true", help="store the screen in the job's log, with what you type"
    )
    add_power_options(parser)
    queueargs.add(parser, for_batches=False)
    parser.set_defaults(python=None, launcher="none", after=None, hold=False, retries=0, sweep=None)
    parser.set_defaults(at=None, on_stall="keep")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    asked = jobargs.JobArguments(options, queueargs.request(options), None)
    asked.request.update(
        {
            "kind": "shell",
            "command": [os.environ.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell],
            "gpus": options.gpus,
            "launcher": "none",
            "script": None,
            "power": options.power,
            "clock_mhz": options.clock,
            "interactive": True,
            "logs_screen": options.log,
            "may_start_containers": True,
        }
    )
    client = Client(options.socket)
    job = terminal.follow(client, submit.submit(client, asked, terminal.INTERRUPTS))
    if job["state"] != "succeeded":
        note(ending(job))
    return attach.exit_code(job)
