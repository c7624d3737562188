import sys

from rigd.cli.common import socket_parser
from rigd.client import Client
from rigd.errors import BadInput


def main(arguments: list[str]) -> int:
    parser = socket_parser("top", "The cards and running jobs, live. q quits.")
    client = Client(parser.parse_args(arguments).socket)
    client.call("GET", "status")  # without a daemon, fail as the other verbs do
    if not sys.stdout.isatty():
        raise BadInput("top needs a terminal.", "In a pipe, use `rigctl status`.")
    from rigd_tui.app import Dashboard  # slow to import, so only once it is sure to be needed

    Dashboard(client).run()
    return 0
