import shlex
from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli.common import note, print_json, verb_parser
from rigd.client import Client
from rigd.errors import BadInput

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """Writes this rig, with its links and faults, as a file that `rigd --sim` replays. It holds
no UUID, and no name of a user, process or host."""
EXAMPLES = """examples:
  rigctl capture myrig.toml"""


def build_parser() -> Parser:
    parser = verb_parser("capture", DESCRIPTION, EXAMPLES)
    parser.add_argument("file", metavar="FILE", nargs="?", help="a new file (default: standard output)")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    answer: records.Capture = Client(options.socket).call("GET", "capture")
    if options.file:
        try:
            with open(options.file, "x") as file:
                file.write(answer["rig_file"])
        except OSError as error:
            raise BadInput(
                f"cannot create {options.file}: {error.strerror}.", "Choose another name."
            ) from None
        note(f"replay it with: rigd --sim {shlex.quote(options.file)}")
    if options.json:
        print_json(answer)
    elif not options.file:
        print(answer["rig_file"], end="")
    return 0
