import sys

from rigd.client import Client
from rigd.errors import BadInput
from rigd.options import Parser


def main(arguments: list[str]) -> int:
    parser = Parser("rigctl top", "The cards and running jobs, live. q quits.")
    parser.add_argument("--socket", metavar="PATH", help="the daemon's socket")
    client = Client(parser.parse_args(arguments).socket)
    client.call("GET", "status")  # without a daemon, fail as the other verbs do
    if not sys.stdout.isatty():
        raise BadInput("top needs a terminal.", "In a pipe, use `rigctl status`.")
    from rigd_tui.app import Dashboard  # slow to import, so only once it is sure to be needed

    Dashboard(client).run()
    return 0
