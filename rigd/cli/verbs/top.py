import gc
import os
import sys

from rigd.base.options import Parser
from rigd.cli.common import socket_parser
from rigd.client import Client
from rigd.errors import BadInput

EXAMPLES = """examples:
  rigctl top
  rigctl -H rig2 top --theme light"""


def build_parser() -> Parser:
    parser = socket_parser(
        "top", "The dashboard: cards, links, power, jobs and health. ? shows its keys.", EXAMPLES
    )
    parser.add_argument("--theme", choices=("dark", "light"), default="dark")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    client = Client(options.socket)
    client.call("GET", "status")  # Without a daemon, this fails as the other verbs do.
    check_terminal()
    from rigd_tui.app import Dashboard  # It is slow to import, so that waits until it is needed.

    # Painting makes many small objects, and the full collections that they set off would hold up a key.
    gc.freeze()
    gc.set_threshold(10_000)
    dashboard = Dashboard(
        client, options.theme, os.uname().nodename if "SSH_CONNECTION" in os.environ else None
    )
    dashboard.run()
    return dashboard.return_code or 0


def check_terminal() -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("the dashboard needs a terminal.", "In a pipe, use `rigctl status`.")
