import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rigd.base import cudafit, text
from rigd.base.options import Parser
from rigd.cli.install import service
from rigd.cli.jobs import preflight
from rigd.errors import Forbidden, RigError

DESCRIPTION = """Sets rigd up as a systemd service and starts it. Run it again to upgrade; jobs run on.
Unless this installation belongs to root and every user can read it, it is copied to /opt/rigd.
Whoever runs it through sudo joins the groups rigd and rigd-admin."""
EXAMPLES = """examples:
  sudo rigctl install
  sudo rigctl install --without-torch"""


def build_parser() -> Parser:
    parser = parser_for("install", DESCRIPTION, EXAMPLES)
    parser.add_argument("--without-torch", action="store_true", help="probes then need [bench] python")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    with changing(options.root, "install"):
        service.install(options.root.resolve(), not options.without_torch, say)
    if not options.without_torch:
        _check_torch(options.root)
    return 0


def _check_torch(root: Path) -> None:
    """Warns if the driver is too old for this installation's torch, which the service's probes use too."""
    driver_version = cudafit.read_driver_version(root) or cudafit.read_driver_version()
    if found := preflight.too_old(sys.executable, "/", driver_version):
        cause, mend = found
        say(f"Warning: {cause}, so rigd cannot measure links. {mend} Then run this again.")


def parser_for(verb: str, description: str, examples: str) -> Parser:
    parser = Parser(f"rigctl {verb}", description, examples)
    parser.add_argument(
        "--root", metavar="DIR", type=Path, default=Path("/"), help="only change files, and under this folder"
    )
    return parser


def say(line: str) -> None:
    print(text.printable(line), flush=True)


@contextmanager
def changing(root: Path, verb: str) -> Iterator[None]:
    if root.resolve() == Path("/"):
        if os.geteuid() != 0:
            raise Forbidden(f"only root can {verb} the service.", f'Run: sudo "$(command -v rigctl)" {verb}')
        if not os.path.isdir("/run/systemd/system"):
            raise RigError(
                "this machine does not run systemd.", "Start `rigd` in whatever way it starts services."
            )
    os.umask(0o022)
    try:
        yield
    except OSError as error:
        raise RigError(f"cannot {verb}: {error}.", "Mend that, and run this again.") from None
